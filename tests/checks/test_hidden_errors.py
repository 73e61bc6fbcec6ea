"""A gross error must not pass for a decision that rounding takes the other way, nor for digits that cancel."""

import math

import pytest
import torch
from support import randn, with_gradient
from torch.nn import functional as F

import harness

BF16 = torch.bfloat16


def log_probs(logits, labels):
    return logits.float().log_softmax(-1).gather(-1, labels[:, None])[:, 0]


def clipped_loss(logits, labels, old, advantages, upper):
    ratios = (log_probs(logits, labels) - old).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(0.8, upper) * advantages).mean()


def reference(x, weight, labels, old, advantages):
    return clipped_loss(F.linear(x, weight), labels, old, advantages, 1.2)


def kernel(upper, logits_in=torch.float32):
    def op(x, weight, labels, old, advantages):
        return clipped_loss(F.linear(x.float(), weight.float()).to(logits_in), labels, old, advantages, upper)

    return op


def checked(op, *, has_tie=False):
    x, weight = randn(512, 32, dtype=BF16), (randn(1000, 32, seed=1) / 6).to(BF16)
    labels = torch.randint(1000, (512,), generator=torch.Generator().manual_seed(0))
    old = log_probs(F.linear(x.float(), weight.float()), labels) + 0.2 * randn(512, seed=2)
    if has_tie:
        old[:8] = log_probs(F.linear(x.float(), weight.float()), labels)[:8] - math.log(1.2)
    return harness.check(op, x, weight, labels, old, randn(512, seed=3), reference=reference, grad=["x", "weight"])


@pytest.mark.parametrize("logits_in", [torch.float32, BF16])
def test_the_right_threshold_passes_even_if_the_kernel_rounds_in_every_dtype(logits_in):
    assert checked(kernel(1.2, logits_in)).status == "passed"


def test_a_wrong_one_within_reach_of_rounding_is_no_pass():
    result = checked(kernel(1.24))
    assert result.status == "inconclusive"
    assert "grad.x is off by" in result.reason
    assert "look for a wrong threshold" in result.reason


@pytest.mark.parametrize(("upper", "status"), [(1.2, "passed"), (1.24, "inconclusive")])
def test_tokens_that_lie_on_the_threshold_excuse_only_themselves(upper, status):
    result = checked(kernel(upper), has_tie=True)
    assert (result.status, "look for a wrong threshold" in result.reason) == (status, upper > 1.2), result


def test_one_beyond_that_reach_fails():
    assert checked(kernel(1.6)).status == "failed"


def test_a_kernel_may_round_only_what_it_chooses_by():
    def router(choose_in):
        def op(x, weight):
            logits = F.linear(x.float(), weight.float())
            chosen = logits.to(choose_in).topk(2).indices
            return (logits.softmax(-1) * torch.zeros_like(logits).scatter(1, chosen, 1.0)).to(x.dtype)

        return op

    x, weight = randn(1024, 32, dtype=BF16), (randn(64, 32, seed=1) / 5).to(BF16)
    result = harness.check(router(BF16), x, weight, reference=router(torch.float32))
    assert result.status == "passed", result


def test_a_kernel_may_break_exact_ties_another_way():
    def reference(queries, documents):
        return (queries @ documents.mT).max(-1).values.sum(-1)

    def op(queries, documents):
        return reference(queries.float(), documents.float().flip(1)).to(queries.dtype)

    queries = (2 * randn(16, 32, 16)).round().to(BF16)
    documents = (2 * randn(16, 100, 16, seed=1)).round().to(BF16)
    result = harness.check(op, queries, documents, reference=reference)
    assert result.status == "passed", result


@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (0.5, "inconclusive")])
def test_one_wrong_row_within_reach_of_decisions_is_no_pass(factor, status):
    def op(x, weight, *others):
        factors = torch.ones(len(weight), 1).index_fill(0, torch.tensor(10), factor)
        return kernel(1.2)(x, with_gradient(weight.float(), factors.mul), *others)

    result = checked(op)
    assert (result.status, "% in one row" in result.reason) == (status, factor < 1), result


@pytest.mark.parametrize(("sign", "status"), [(1.0, "passed"), (-1.0, "inconclusive")])
def test_a_wrong_gradient_of_confident_targets_is_no_pass(sign, status):
    labels = torch.arange(32) * 60
    logits = (2 * randn(32, 2000)).scatter(1, labels[:, None], 14.0).to(BF16)

    def op(logits, labels):
        signs = torch.ones(logits.shape).scatter(1, labels[:, None], sign)
        return F.cross_entropy(with_gradient(logits.float(), signs.mul), labels)

    result = harness.check(op, logits, labels, reference=F.cross_entropy)
    assert (result.status, "look for a wrong formula" in result.reason) == (status, sign < 0), result


def rope(x, positions):
    angles = torch.outer(positions.float(), 1 / 5e5 ** (torch.arange(64) / 64))
    first, second = x.float().chunk(2, -1)
    turned = first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()
    return torch.cat(turned, -1).to(x.dtype)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
@pytest.mark.parametrize(("shift", "status"), [(0, "passed"), (1, "inconclusive")])
def test_a_wrong_position_is_no_pass_where_the_angles_are_huge(shift, status, dtype):
    inputs = randn(65, 128, dtype=dtype), torch.arange(65) + 500_000
    result = harness.check(lambda x, positions: rope(x, positions + shift), *inputs, reference=rope)
    assert (result.status, "very large angle" in result.reason) == (status, bool(shift)), result
