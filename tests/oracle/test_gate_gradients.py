"""Kernels take the gradient of a closed gate from terms that cancel, where these references have no such terms."""

import pytest
import torch
from support import faults, randn
from torch.nn import functional as F

import harness
from harness.oracle import segment_sums

STEPS = 32
IS_PAST = torch.ones(STEPS, STEPS, dtype=torch.bool).tril()
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def by_segment_sums(q, k, v, gate):
    spans = gate[:, None].expand(STEPS, STEPS).masked_fill(~IS_PAST.tril(-1), 0).cumsum(0)
    return (q @ k.T * spans.masked_fill(~IS_PAST, -torch.inf).exp()) @ v


class RunningSums(torch.autograd.Function):
    """As in a chunked kernel, the gate's gradient comes from the rounded gradients of `q` and `k`."""

    @staticmethod
    def forward(ctx, q, k, v, gate, gain):
        summed = gate.float().cumsum(0)
        decays = (summed[:, None] - summed).masked_fill(~IS_PAST, -torch.inf).exp()
        ctx.save_for_backward(q, k, v, decays)
        ctx.gain = gain
        return ((q.float() @ k.float().T * decays) @ v.float()).to(q.dtype)

    @staticmethod
    def backward(ctx, upstream):
        dtype, upstream = upstream.dtype, upstream.float()
        q, k, v, decays = (tensor.float() for tensor in ctx.saved_tensors)
        for_scores = upstream @ v.T * decays
        for_q, for_k = (for_scores @ k).to(dtype), (for_scores.T @ q).to(dtype)
        for_gate = (q * for_q - k * for_k).sum(1).flip(0).cumsum(0).flip(0) * ctx.gain
        return for_q, for_k, ((q @ k.T * decays).T @ upstream).to(dtype), for_gate.to(dtype), None


def against_segment_sums(dtype, seed, gain=1.0):
    q, k, v = (randn(STEPS, 16, dtype=dtype, seed=4 * seed + position) for position in range(3))
    gate = F.logsigmoid(6 * randn(STEPS, seed=4 * seed + 3)).to(dtype)
    return harness.check(lambda *all_four: RunningSums.apply(*all_four, gain), q, k, v, gate, reference=by_segment_sums)


@each_dtype
def test_running_sums_pass_against_segment_sums(dtype):
    assert [against_segment_sums(dtype, seed).status for seed in range(6)] == ["passed"] * 6


@each_dtype
def test_they_would_fail_without_the_noise_of_their_terms(dtype, monkeypatch):
    monkeypatch.setattr(segment_sums.SegmentSums, "follow", lambda self, op, out: None)
    assert against_segment_sums(dtype, 0).status == "failed"


@pytest.mark.parametrize(("dtype", "gain"), [(torch.bfloat16, 1.15), (torch.float32, 1.002)], ids=str)
def test_a_wrong_gradient_of_the_gates_still_fails(dtype, gain):
    assert {name for name, _ in faults(against_segment_sums(dtype, 0, gain))} == {"grad.input3"}


def scan(terms, steps, rates):
    state, states = 0, []
    for term, step in zip(terms, steps, strict=True):
        state = (step * rates).exp() * state + term
        states.append(state)
    return torch.stack(states)


class ScanBySubtraction(torch.autograd.Function):
    """What a gate has let through is the new state less the new term."""

    @staticmethod
    def forward(ctx, terms, steps, rates, gain):
        states = scan(terms, steps, rates)
        ctx.save_for_backward(states - terms, steps, rates)
        ctx.gain = gain
        return states

    @staticmethod
    def backward(ctx, upstream):
        kept, steps, rates = ctx.saved_tensors
        carried, for_rates = 0, 0
        for t in reversed(range(len(steps))):
            carried = carried + upstream[t]
            for_rates = for_rates + carried * kept[t] * steps[t]
            carried = carried * (steps[t] * rates).exp()
        return None, None, for_rates * ctx.gain, None


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.001, "failed")])
def test_a_scan_in_fp32_may_subtract_its_new_term(gain, status):
    def op(terms, steps, rates):
        return ScanBySubtraction.apply(terms, steps, rates, gain)

    inputs = randn(STEPS, 16), 2 + randn(STEPS, 1, seed=1).abs(), -torch.arange(1.0, 17) / 2
    assert harness.check(op, *inputs, reference=scan, grad="rates").status == status
