"""Outputs and gradients that are too small for fp16."""

import pytest
import torch
import torch.nn.functional as F
from support import randn, run_one, with_gradient

import harness
from harness.checks.op.underflow import IF_STORED_EARLY, JUDGED_AGAIN


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def small_loss(x, target):
    return F.mse_loss(widened(x), widened(target)) * 1e-6


def small_product(x, y):
    return (widened(x) * widened(y) * 1e-9).to(x.dtype)


def without_last_row(gradient):
    return torch.cat([gradient[:-1], torch.zeros_like(gradient[-1:])])


class GradientInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, target):
        ctx.gradient = ((widened(x) - widened(target)) * 2e-6 / x.numel()).to(x.dtype)
        return small_loss(x, target)

    @staticmethod
    def backward(ctx, upstream):
        return (widened(ctx.gradient) * upstream).to(ctx.gradient.dtype), None


def check(op, reference=small_loss, shape=(16, 64), dtype=torch.float16, **keys):
    x, other = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype, seed=1)
    return harness.check(op, x, other, reference=reference, grad=0, **keys)


def test_a_correct_loss_passes_with_a_loss_scale():
    result = check(small_loss)
    assert result.status == "passed"
    assert JUDGED_AGAIN in result.notes


@pytest.mark.parametrize("change", [torch.zeros_like, lambda gradient: gradient * 1.1, without_last_row])
def test_a_wrong_gradient_fails_though_the_right_one_underflows(change):
    result = check(lambda x, target: small_loss(with_gradient(x, change), target))
    assert result.status == "failed"
    assert "a loss-scaled upstream gradient" in str(result)


def test_a_gradient_that_is_lost_in_the_forward_fails_with_a_hint():
    result = check(lambda x, target: GradientInForward.apply(x, target))
    assert result.status == "failed"
    assert IF_STORED_EARLY in result.notes


@pytest.mark.parametrize(("change", "status"), [(torch.clone, "passed"), (without_last_row, "failed")])
def test_a_loss_that_is_judged_by_rows_gets_a_loss_scale(change, status):
    def reference(x, target):
        return F.mse_loss(widened(x), widened(target)) * 1e-4

    result = check(
        lambda x, target: reference(with_gradient(x, change), target), reference, (256, 4000), max_memory="64M"
    )
    assert result.status == status
    assert JUDGED_AGAIN in result.notes


def test_bf16_needs_no_loss_scale():
    result = check(small_loss, dtype=torch.bfloat16)
    assert result.status == "passed"
    assert JUDGED_AGAIN not in result.notes


def test_the_users_own_upstream_gradient_is_not_scaled():
    result = check(small_loss, upstream=torch.tensor(1.0))
    assert result.status == "inconclusive"
    assert "wrong values in grad.x would have passed too: the right ones underflow in fp16" in result.reason


def test_an_output_that_underflows_is_no_pass():
    result = check(lambda x, y: torch.zeros_like(x), small_product, backward=False)
    assert result.status == "inconclusive"
    assert "wrong values in out would have passed too: the right ones underflow in fp16" in result.reason


def test_a_case_gets_a_loss_scale_too():
    def zeroed(x, target):
        return small_loss(with_gradient(x, torch.zeros_like), target)

    keys = {"reference": small_loss, "inputs": {"x": {"shape": [16, 64]}, "target": {"shape": [16, 64]}}}
    assert run_one("fp16", op=small_loss, **keys).status == "passed"
    assert run_one("fp16", op=zeroed, **keys).status == "failed"
