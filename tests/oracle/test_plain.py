"""A plain run stops before an op that would take it over its limit, and not before one that would fit."""

import pytest
import torch
from torch.nn import functional as F

from harness.oracle.plain import PlainRun, TooLarge

X, W = torch.ones(40, 50, dtype=torch.float64), torch.ones(50, dtype=torch.float64)
TARGETS = torch.zeros(40, dtype=torch.long)
# Each with the elements that it makes.
OPS = {
    "a broadcast": (lambda: X[:, None] * X, 40 * 40 * 50),
    "a matmul": (lambda: X @ X.T, 40 * 40),
    "a batch of them": (lambda: torch.baddbmm(W, X.expand(3, 40, 50), W.expand(3, 50, 50)), 3 * 40 * 50),
    "a layer norm": (lambda: F.layer_norm(X, [50], W), 40 * 52),
    "a weight norm": (lambda: torch._weight_norm(X, X[:, :1], 0), 40 * 51),
    "a loss": (lambda: F.nll_loss(X, TARGETS, reduction="none"), 41),
    "a join": (lambda: torch.cat([X, X, X]), 3 * 40 * 50),
    "a stack": (lambda: torch.stack([X, X]), 2 * 40 * 50),
    "a factory": (lambda: torch.full((30, 70), 1.0), 30 * 70),
    "one like a tensor": (lambda: X.new_zeros(30, 70), 30 * 70),
    "a repeat": (lambda: X.repeat(2, 1, 3), 6 * 40 * 50),
    "a sum into rows": (lambda: X.index_add(0, TARGETS, X), 40 * 50),
    "a gather": (lambda: X.gather(1, TARGETS[:, None]), 40),
}


@pytest.mark.parametrize("name", OPS)
def test_it_foresees_what_an_op_makes(name):
    op, elements = OPS[name]
    with PlainRun(elements + 40) as run:
        op()
    assert elements <= run.made <= elements + 40
    with pytest.raises(TooLarge), PlainRun(elements * 9 // 10) as run:
        op()
    assert run.made <= 40
