"""A large product in float32 is the one that torch gives, whichever kernel computes it."""

import math

import pytest
import torch
from support import randn

from harness.oracle import large_results, private, products

aten = torch.ops.aten
LEFT, RIGHT = randn(72, 300), randn(300, 260, seed=1)
OPERANDS = {
    "contiguous": (LEFT, RIGHT, True),
    "transposed": (LEFT.T.contiguous().T, RIGHT.T.contiguous().T, True),
    "rows with gaps": (randn(72, 310)[:, 5:305], RIGHT, True),
    "equal rows": (LEFT[:1].expand(72, -1), RIGHT, True),
    "an offset": (LEFT, randn(301, 260)[1:], True),
    "not finite": (LEFT.index_fill(0, torch.tensor(3), math.nan), RIGHT.index_fill(1, torch.tensor(5), math.inf), True),
    "columns with gaps": (LEFT, randn(300, 520)[:, ::2], False),
    "few terms": (randn(300, 72), randn(72, 300), False),
    "float64": (LEFT.double(), RIGHT.double(), False),
    "stacks": (LEFT[None], RIGHT[None], False),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_a_product_is_the_one_that_torch_gives(name, monkeypatch):
    has_onednn = torch.backends.mkldnn.is_available()
    monkeypatch.setattr(products, "_HAS_ONEDNN_KERNELS", has_onednn)
    left, right, suits = OPERANDS[name]
    assert products.suits_onednn(left, right) == (suits and has_onednn)
    result = products.product(left, right)
    torch.testing.assert_close(result, left @ right, rtol=0, atol=2e-4, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("bias", [randn(260), randn(72, 1), randn(72, 260)])
@pytest.mark.parametrize("keywords", [{}, {"beta": 0.5, "alpha": 2}])
def test_a_bias_is_added(bias, keywords):
    result = large_results.run(private.describe(aten.addmm.default), (bias, LEFT, RIGHT), keywords)
    torch.testing.assert_close(result, torch.addmm(bias, LEFT, RIGHT, **keywords), rtol=0, atol=4e-4)


def test_onednn_stays_off_for_a_user_who_has_turned_it_off(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not products.suits_onednn(LEFT, RIGHT)
