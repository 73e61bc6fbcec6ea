"""`harness.check` leaves out work that could not change what a result says of any output."""

import pytest
import torch
from support import faults, randn, scaled
from torch.nn import functional as F

import harness
from harness.checks.op.fresh import FreshSamples
from harness.checks.op.judge import OpJudge


def bf16(*shapes):
    return [randn(*shape, dtype=torch.bfloat16, seed=seed) for seed, shape in enumerate(shapes)]


def loss_with(change):
    """A cross entropy whose backward gets `change(upstream)`."""

    class Changed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, loss: loss.clone())
        backward = staticmethod(lambda ctx, upstream: change(upstream))

    return lambda x, targets: Changed.apply(F.cross_entropy(x.float(), targets)).to(x.dtype)


def check_loss(change, rows=256, seed=0):
    (x,) = bf16((rows, 512))
    return harness.check(loss_with(change), x, torch.arange(rows), reference=F.cross_entropy, seed=seed)


def test_a_loss_whose_gradient_scales_exactly_needs_one_run_of_the_reference():
    result = check_loss(lambda upstream: upstream)
    assert (result.status, result.samples) == ("passed", 1), result


def test_such_a_gradient_may_be_in_fp8():
    x, w = bf16((256, 256), (256, 256))

    def loss(x, w):
        return (x.float() * w.float()).square().sum().to(x.dtype)

    assert harness.check(loss, x, w.to(torch.float8_e5m2), grad=["x", "w"]).status == "passed"


def test_a_small_loss_gets_both():
    result = check_loss(lambda upstream: upstream, rows=16)
    assert (result.status, result.samples) == ("passed", 2), result


def test_a_loss_that_scales_only_nearly_gets_both():
    result = check_loss(lambda upstream: upstream * (1 + 2e-4 * upstream.sign()))
    assert (result.status, result.samples) == ("passed", 2), result


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("change", [torch.ones_like, lambda upstream: -upstream.abs()], ids=["ignored", "negative"])
def test_a_loss_that_mistreats_its_upstream_gradient_fails(change, seed):
    assert faults(check_loss(change, seed=seed)) == {("grad.x", "accuracy")}


def attention(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def check_attention(gain=1.0, of_k=1.0, of_v=lambda v: v):
    def kernel(q, k, v):
        return (attention(q.float(), scaled(of_k)(k.float()), of_v(v.float())) * gain).to(q.dtype)

    return harness.check(kernel, *bf16(*[(4, 96, 64)] * 3), reference=attention)


def test_a_block_whose_gradients_have_all_failed_gets_no_second():
    result = check_attention(gain=1.2)
    assert (result.status, result.samples) == ("failed", 1)
    assert {failure.output for failure in result.failures} == {"out", "grad.q", "grad.k", "grad.v"}


def test_a_gradient_that_has_passed_still_gets_the_second():
    class WrongIfAllPositive(torch.autograd.Function):
        forward = staticmethod(lambda ctx, v: v.clone())
        backward = staticmethod(lambda ctx, grad: grad * 1.2 if (grad > 0).all() else grad)

    result = check_attention(of_k=1.2, of_v=WrongIfAllPositive.apply)
    assert {failure.output: failure.samples for failure in result.failures} == {"grad.k": 2, "grad.v": 1}


def test_a_forward_that_fails_with_the_same_bits_is_judged_once_and_counts_twice(monkeypatch):
    def assess(self, found, key, usual=OpJudge._assess):
        assessed.append(str(key))
        return usual(self, found, key)

    assessed = []
    monkeypatch.setattr(OpJudge, "_assess", assess)
    result = harness.check(lambda x: (x.float().tanh() + 0.1).to(x.dtype), *bf16((16, 130)), reference=torch.tanh)
    assert [(failure.output, failure.samples, failure.control) for failure in result.failures] == [("out", 2, "fails")]
    assert assessed == ["out", "grad.x", "grad.x"]


@pytest.fixture
def rounds(monkeypatch):
    """The outputs for which fresh samples have run."""

    def run(self, sample, key, *args, usual=FreshSamples._round):
        found.append(str(key))
        return usual(self, sample, key, *args)

    found = []
    monkeypatch.setattr(FreshSamples, "_round", run)
    return found


def check_marginal(gain, shift):
    """On so few elements that fresh samples see clearly more than one sample does."""

    def kernel(q, k, v):
        return (attention(q.float(), scaled(gain)(k.float()), v.float()) + shift).to(q.dtype)

    return harness.check(kernel, *bf16(*[(1, 12, 16)] * 3), reference=attention)


def test_a_marginal_gradient_is_followed_up_only_if_nothing_else_has_failed(rounds):
    alone = check_marginal(1.0118, 0.0)
    assert (faults(alone), set(rounds)) == ({("grad.k", "accuracy")}, {"grad.k"})
    rounds.clear()
    beside = check_marginal(1.0118, 0.1)
    assert (faults(beside), rounds) == ({("out", "accuracy")}, [])
    assert "grad.k may be a little off too; that is followed up once the rest passes" in beside.notes


def test_a_block_whose_forward_has_failed_gets_no_second():
    def op(q, k, v):
        out = attention(q.float(), k.float(), v.float())
        return (out + 0.1 * out.detach()).to(q.dtype)

    result = harness.check(op, *bf16(*[(4, 96, 64)] * 3), reference=attention)
    assert (result.status, result.samples, [failure.output for failure in result.failures]) == ("failed", 1, ["out"])
