"""The rules of ops that few references use. Each passes torch's own op, and fails a slightly wrong one."""

import pytest
import torch
import torch.nn.functional as F
from support import faults, randn

import harness

INDEX = torch.arange(40).reshape(10, 4) * 7 % 3
LABELS = torch.tensor([[1, 2, 2], [3, 1, 4]])
WINDOWS = torch.full((1, 2, 2), 0.3125)


def scattered(how):
    return lambda x: x[:3].scatter_reduce(0, INDEX, x * 1.25, how)


OPS = {
    **{f"scatter {how}": (scattered(how), (10, 4)) for how in ("sum", "mean", "prod")},
    "scatter amax": (lambda x: x[:3].scatter_reduce(0, INDEX[3:], x[3:], "amax"), (10, 4)),
    "index amin": (lambda x: x[:3].index_reduce(0, INDEX[3:, 0], x[3:], "amin", include_self=False), (10, 4)),
    "ctc": (lambda x: F.ctc_loss(x.log_softmax(-1), LABELS, (12, 9), (3, 2), reduction="none"), (12, 2, 5)),
    "mode": (lambda x: x.mode(1).values, (10, 4)),
    "margins": (lambda x: F.multilabel_margin_loss(x, torch.tensor([[3, 0, -1, 1]] * 5), reduction="none"), (5, 4)),
    "fractional pool": (lambda x: F.fractional_max_pool2d(x, 2, 4, _random_samples=WINDOWS.to(x)), (1, 2, 9, 9)),
}


def with_gradient_times(factor, op):
    def subject(x):
        return op(x * factor - (x * factor - x).detach())

    return subject


@pytest.mark.parametrize("name", OPS)
def test_it_passes_and_a_small_gain_fails(name):
    op, shape = OPS[name]
    x = randn(*shape)
    assert harness.check(op, x).status == "passed"
    assert ("out", "accuracy") in faults(harness.check(lambda x: op(x) * 1.0001, x, reference=op))
    assert ("grad.x", "accuracy") in faults(harness.check(with_gradient_times(1.01, op), x, reference=op))


def test_a_pool_whose_windows_are_random_is_not_judged():
    result = harness.check(lambda x: F.fractional_max_pool2d(x, 2, 4), randn(1, 2, 9, 9))
    assert result.status == "inconclusive"


def test_an_average_pool_is_bounded_by_its_own_divisor():
    def pool(x):
        return F.avg_pool2d(x, 3, 1, 1, divisor_override=1)

    def in_steps(x):
        rows = F.pad(x, (1, 1, 1, 1)).unfold(2, 3, 1).sum(-1)
        return rows.unfold(3, 3, 1).sum(-1)

    x = randn(4, 4, 32, 32, dtype=torch.bfloat16)
    assert harness.check(in_steps, x, reference=pool, intermediates="low", backward=False).status == "passed"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_nextafter_takes_a_step_of_the_tested_dtype(dtype):
    x, towards = randn(50, dtype=dtype), randn(50, dtype=dtype, seed=1)
    assert harness.check(torch.nextafter, x, towards, backward=False).status == "passed"
    staying = harness.check(lambda x, towards: x.clone(), x, towards, reference=torch.nextafter, backward=False)
    assert faults(staying) == {("out", "accuracy")}


def test_a_progression_may_round_its_steps_only_if_that_is_promised():
    def in_steps(*, dtype):
        return -2 + torch.tensor(3 / 49, dtype=dtype) * torch.arange(50, dtype=dtype)

    def exact(*, dtype):
        return torch.linspace(-2, 1, 50, dtype=dtype)

    keys = {"reference": exact, "args": {"dtype": torch.bfloat16}}
    assert harness.check(in_steps, intermediates="low", **keys).status == "passed"
    strict = harness.check(in_steps, intermediates="fp32", **keys)
    assert [(failure.kind, failure.control) for failure in strict.failures] == [("accuracy", None)]


def test_tied_indices_pass_in_any_order_and_others_fail():
    x = randn(3, 200).round()

    def last_first(x):
        return x.shape[1] - 1 - x.abs().flip(1).argsort(dim=1, stable=True)

    def reference(x):
        return x.abs().argsort(1)

    assert harness.check(last_first, x, reference=reference).status == "passed"
    for wrong in (lambda x: x.argsort(1), lambda x: last_first(x)[:, [0, *range(199)]]):
        assert faults(harness.check(wrong, x, reference=reference)) == {("out", "accuracy")}
    stable = harness.check(last_first, x, reference=lambda x: x.abs().argsort(dim=1, stable=True))
    assert faults(stable) == {("out", "accuracy")}


def test_a_product_that_underflows_is_no_stale_cache():
    result = harness.check(torch.prod, randn(125) / 4)
    assert (result.status, result.failures) == ("inconclusive", [])
