"""An op that adds into some rows leaves the others with the errors that they had."""

import pytest
import torch
from support import randn

from harness.oracle.expectation import Expectation
from harness.oracle.rules import linear

ROWS = torch.tensor([1, 4, 4, 2])
OTHERS = [0, 3, 5]
ADDS = {
    "index_add": lambda x, terms: x.index_add(0, ROWS, terms),
    "in place": lambda x, terms: x.index_add_(0, ROWS, terms),
    "scatter_add": lambda x, terms: x.scatter_add(0, ROWS[:, None].expand_as(terms), terms),
    "index_put": lambda x, terms: x.index_put((ROWS,), terms, accumulate=True),
}


def expected_of(add):
    inputs = {"x": randn(6, 40, dtype=torch.bfloat16), "terms": randn(4, 40, dtype=torch.bfloat16, seed=1)}

    def program(wide):
        before = wide["x"].tanh()
        return {"before": before, "after": add(before.clone(), wide["terms"].exp())}

    return Expectation(program, inputs, torch.bfloat16, typical=True)


@pytest.mark.parametrize("level", ["fp32", "low"])
@pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
def test_only_the_rows_that_are_added_to_get_a_wider_bound(add, level):
    expected = expected_of(add)
    before, after = (expected.bound(key, level).reshape(6, 40) for key in ("before", "after"))
    torch.testing.assert_close(after[OTHERS], before[OTHERS], rtol=1e-5, atol=0)
    assert (after[ROWS] > before[ROWS]).all()


@pytest.mark.parametrize("level", ["fp32", "low"])
@pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
def test_values_of_any_size_get_the_same_bound_the_long_way(add, level, monkeypatch):
    quick = expected_of(add).bound("after", level)
    monkeypatch.setattr(linear, "_is_ordinary_or_zero", lambda call, operand: False)
    torch.testing.assert_close(quick, expected_of(add).bound("after", level), rtol=1e-4, atol=0)


@pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
def test_an_emulated_kernel_does_not_round_the_other_rows_again(add):
    spreads = expected_of(add).spreads
    before, after = (spreads[key].sigma.reshape(6, 40) for key in ("before", "after"))
    torch.testing.assert_close(after[OTHERS], before[OTHERS], rtol=1e-3, atol=0)
