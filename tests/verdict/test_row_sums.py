"""FlashAttention's backward takes each row's sum from the rounded output, and so errs where its reference does not."""

import pytest
import torch
from support import faults, output, randn

import harness
from harness.oracle import cancelling, row_sums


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


def by_log_softmax(q, k, v):
    return scores(q, k).log_softmax(-1).exp() @ v


def with_keys_first(q, k, v):
    logits = scores(q, k).mT
    powers = (logits - logits.amax(0, keepdim=True)).exp()
    return (powers / powers.sum(0, keepdim=True)).mT @ v


def normalised_twice(q, k, v):
    weights = scores(q, k).softmax(-1)
    return weights / weights.sum(-1, keepdim=True) @ v


def less_the_maximum(q, k, v):
    logits = scores(q, k)
    return (logits - logits.max(-1, keepdim=True).values).softmax(-1) @ v


def less_the_logsumexp(q, k, v):
    logits = scores(q, k)
    return (logits - logits.logsumexp(-1, keepdim=True)).softmax(-1) @ v


def with_a_running_maximum(q, k, v):
    top, total, out = q.new_full((len(q), 1), -torch.inf), 0, 0
    for logits, values in zip(scores(q, k).split(32, -1), v.split(32), strict=True):
        earlier, top = top, torch.maximum(top, logits.amax(-1, keepdim=True))
        powers, carried = (logits - top).exp(), (earlier - top).exp()
        total = total * carried + powers.sum(-1, keepdim=True)
        out = out * carried + powers @ values
    return out / total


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


def one_head(reference, seed, factor=1.0, dtype=torch.bfloat16):
    """Most rows of its softmax have one large weight."""
    inputs = [randn(96, 64, dtype=dtype, seed=3 * seed + position) for position in range(3)]
    return harness.check(lambda q, k, v: Flash.apply(q, k, v, factor), *inputs, reference=reference, name="flash")


each_spelling = pytest.mark.parametrize("reference", [by_softmax, by_a_quotient, by_logsumexp])


@each_spelling
def test_one_head_with_a_peaked_softmax_passes(reference):
    assert [one_head(reference, seed).status for seed in range(12)] == ["passed"] * 12


@each_spelling
def test_without_that_noise_some_of_those_would_fail(reference, monkeypatch):
    monkeypatch.setattr(row_sums, "_OF_A_ROUNDING", 0.0)
    assert any(one_head(reference, seed).status == "failed" for seed in range(12))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "reference",
    [by_log_softmax, with_keys_first, normalised_twice, less_the_maximum, less_the_logsumexp, with_a_running_maximum],
)
def test_it_passes_however_the_reference_spells_its_softmax(reference, dtype):
    assert [one_head(reference, seed, dtype=dtype).status for seed in range(4)] == ["passed"] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_gradient_of_a_maximum_would_take_that_noise_out_again(dtype, monkeypatch):
    monkeypatch.setattr(cancelling, "OPS", frozenset())
    assert any(one_head(less_the_maximum, seed, dtype=dtype).status == "failed" for seed in range(4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_reference_that_differentiates_its_maximum_passes_as_its_own_subject(dtype):
    inputs = [randn(200, 64, dtype=dtype, seed=seed) / 4 for seed in range(3)]
    assert harness.check(less_the_maximum, *inputs, intermediates="low").status == "passed"


@pytest.mark.parametrize(("dtype", "factor"), [(torch.bfloat16, 1.03), (torch.float32, 1.0005)], ids=str)
def test_a_wrong_row_sum_fails_beside_the_gradient_of_a_maximum(dtype, factor):
    assert ("grad.q", "accuracy") in faults(one_head(less_the_maximum, 0, factor, dtype))


def test_a_gradient_that_is_zero_by_mathematics_and_is_a_result_keeps_its_noise(monkeypatch):
    def reference(q, k, v, key_bias):
        return by_softmax(q, k + key_bias, v)

    def ratio():
        inputs = [randn(48, 16, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
        result = harness.check(reference, *inputs, randn(16, dtype=torch.bfloat16), intermediates="low")
        assert result.status == "passed"
        return output(result, "grad.key_bias").ratio

    with_the_search = ratio()
    monkeypatch.setattr(cancelling, "OPS", frozenset())
    assert with_the_search == ratio()


def test_a_maximum_that_has_a_real_gradient_keeps_it():
    def reference(q, k, v):
        logits = scores(q, k)
        return (logits - 0.9 * logits.amax(-1, keepdim=True)).exp() @ v

    def forgets_it(q, k, v):
        logits = scores(q.float(), k.float())
        return ((logits - 0.9 * logits.amax(-1, keepdim=True).detach()).exp() @ v.float()).to(q.dtype)

    inputs = [randn(96, 64, dtype=torch.bfloat16, seed=seed) / 2 for seed in range(3)]
    assert ("grad.q", "accuracy") in faults(harness.check(forgets_it, *inputs, reference=reference))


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


def with_a_mean(kind, dtype):
    q, k, v = (randn(512, 64, seed=seed) for seed in range(3))
    shared = [randn(64, seed=seed) for seed in range(3, 6)]
    inputs = {
        "uniform": [torch.special.ndtr(one) for one in (q, k, v)],
        "a bias in each channel": [0.3 * q, k + shared[1], v + shared[2]],
        "a ramp": [torch.linspace(-1, 1, q.numel()).view_as(q)] * 3,
        "nearly one token": [0.03 * one + token for one, token in zip((q, k, v), shared, strict=True)],
    }
    return [one.to(dtype) for one in inputs[kind]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["uniform", "a bias in each channel", "a ramp", "nearly one token"])
@pytest.mark.parametrize("reference", [by_softmax, by_a_quotient])
def test_it_passes_on_values_with_a_mean(reference, kind, dtype):
    result = harness.check(lambda q, k, v: Flash.apply(q, k, v, 1.0), *with_a_mean(kind, dtype), reference=reference)
    assert result.status == "passed", result


@pytest.mark.parametrize("kind", ["uniform", "a bias in each channel"])
def test_a_wrong_row_sum_still_fails_on_those(kind):
    inputs = with_a_mean(kind, torch.bfloat16)
    result = harness.check(lambda q, k, v: Flash.apply(q, k, v, 1.03), *inputs, reference=by_softmax)
    assert ("grad.q", "accuracy") in faults(result)


def test_a_token_with_a_massive_activation_does_not_loosen_the_gradient_of_a_router():
    def mixture(x, router, experts):
        return ((x @ router).softmax(-1).mT[..., None] * (x @ experts) @ experts[0].mT).sum(0)

    def kernel(x, router, experts):
        return mixture(x.float(), router.float(), experts.float()).to(x.dtype)

    for seed in range(3):
        x = randn(32, 64, seed=seed)
        x[0, 7] = 30_000
        inputs = [one.bfloat16() for one in (x, randn(64, 6, seed=3) / 8, randn(6, 64, 64, seed=4) / 8)]
        result = harness.check(kernel, *inputs, reference=mixture)
        assert result.status == "passed"
        assert output(result, "grad.router").resolution < 0.02
