"""FlashAttention's backward takes each row's sum from the rounded output, and so errs where its reference does not."""

import pytest
import torch
from support import faults, output, randn

import harness
from harness.oracle import row_sums


def scores(q, k):
    is_later = torch.ones(len(q), len(k), dtype=torch.bool).triu(1)
    return (q @ k.mT / 2).masked_fill(is_later, -torch.inf)


def by_softmax(q, k, v):
    return scores(q, k).softmax(-1) @ v


def by_a_quotient(q, k, v):
    powers = (scores(q, k) - scores(q, k).amax(-1, keepdim=True).detach()).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


def by_logsumexp(q, k, v):
    logits = scores(q, k)
    return (logits - logits.logsumexp(-1, keepdim=True)).exp() @ v


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, factor):
        weights = scores(q.float(), k.float()).softmax(-1)
        out = (weights @ v.float()).to(q.dtype)
        ctx.save_for_backward(q, k, v, weights, out)
        ctx.factor = factor
        return out

    @staticmethod
    def backward(ctx, upstream):
        q, k, v, weights, out = (tensor.float() for tensor in ctx.saved_tensors)
        row_sum = (upstream.float() * out).sum(-1, keepdim=True) * ctx.factor
        for_scores = weights * (upstream.float() @ v.mT - row_sum) / 2
        grads = for_scores @ k, for_scores.mT @ q, weights.mT @ upstream.float()
        return *(grad.to(upstream.dtype) for grad in grads), None


def one_head(reference, seed, factor=1.0):
    """Most rows of its softmax have one large weight."""
    inputs = [randn(96, 64, dtype=torch.bfloat16, seed=3 * seed + position) for position in range(3)]
    return harness.check(lambda q, k, v: Flash.apply(q, k, v, factor), *inputs, reference=reference, name="flash")


each_spelling = pytest.mark.parametrize("reference", [by_softmax, by_a_quotient, by_logsumexp])


@each_spelling
def test_one_head_with_a_peaked_softmax_passes(reference):
    assert [one_head(reference, seed).status for seed in range(12)] == ["passed"] * 12


@each_spelling
def test_without_that_noise_some_of_those_would_fail(reference, monkeypatch):
    monkeypatch.setattr(row_sums, "_OF_A_ROUNDING", 0.0)
    assert any(one_head(reference, seed).status == "failed" for seed in range(12))


# The emulated kernels round a log-sum-exp too, which hides more.
@pytest.mark.parametrize(("reference", "factor"), [(by_softmax, 1.03), (by_a_quotient, 1.03), (by_logsumexp, 1.15)])
def test_a_row_sum_that_is_a_little_off_still_fails(reference, factor):
    assert ("grad.q", "accuracy") in faults(one_head(reference, 0, factor))


def test_the_pass_of_a_long_attention_is_not_called_weak():
    def flash(q, k, v):
        return (scores(q.float(), k.float()).softmax(-1).to(q.dtype).float() @ v.float()).to(q.dtype)

    inputs = [randn(512, 64, dtype=torch.bfloat16, seed=seed) / 2 for seed in range(3)]
    result = harness.check(flash, *inputs, reference=by_softmax, backward=False)
    assert (result.status, "weak" in str(result)) == ("passed", False)
    assert output(result, "out").unverified < 0.3
