"""The statistical verdict on fused 16-bit kernels, and the roundings that they are allowed."""

import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, faults, output, randn, run_all, truncated, write

import harness
from harness.spec.load import load

each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


def attention(q, k, v, scale=0.25):
    return torch.softmax(q @ k.mT * scale, -1) @ v


def flash(q, k, v, scale=0.25):
    """In fp32, but for the weights, which are rounded before their matmul."""
    scores = q.float() @ k.float().mT * scale
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (weights.to(q.dtype).float() @ v.float() / weights.sum(-1, keepdim=True)).to(q.dtype)


def block(x, w_in, w_up, w_down, scale=0.25):
    q, k, v = (F.rms_norm(x, (16,), eps=1e-5) @ w_in).chunk(3, -1)
    x = x + attention(q, k, v, scale)
    return x + F.silu(x @ w_up) @ w_down


def heads(dtype):
    return [randn(2, 40, 16, dtype=dtype, seed=seed) for seed in range(3)]


def weights(dtype):
    shapes = [(16, 48), (16, 32), (32, 16)]
    return [randn(40, 16, dtype=dtype), *((randn(*s, seed=n + 1) / 4).to(dtype) for n, s in enumerate(shapes))]


def times(function, factor):
    return lambda *inputs: (function(*inputs).float() * factor).to(inputs[0].dtype)


@each_half
def test_a_block_passes_against_itself_and_a_wrong_scale_fails(dtype):
    result = harness.check(block, *weights(dtype))
    assert result.status == "passed", result
    assert any("between the steps of a whole block" in note for note in result.notes)
    wrong = harness.check(lambda *inputs: block(*inputs, scale=0.275), *weights(dtype), reference=block, backward=False)
    assert faults(wrong) == {("out", "accuracy")}


@each_half
def test_a_stated_promise_is_not_relaxed(dtype):
    for op, inputs in ((block, weights(dtype)), (flash, heads(dtype))):
        reference = block if op is block else attention
        result = harness.check(op, *inputs, reference=reference, intermediates="fp32", backward=False)
        assert faults(result) == {("out", "accuracy")}


@each_half
@pytest.mark.parametrize("sign", [1, -1])
def test_twice_the_resolution_fails(dtype, sign):
    result = harness.check(block, *weights(dtype), backward=False)
    resolution = output(result, "out").resolution
    assert 0 < resolution < 0.015
    assert f"error of {100 * resolution:.2g}% in out" in str(result)
    planted = harness.check(times(block, 1 + 2 * sign * resolution), *weights(dtype), reference=block, backward=False)
    assert faults(planted) == {("out", "accuracy")}


def test_a_gain_shows_in_an_output_that_is_half_zeros():
    def rectified(*inputs):
        return block(*inputs).relu()

    inputs, keys = weights(torch.bfloat16), {"reference": rectified, "backward": False}
    assert harness.check(rectified, *inputs, **keys).status == "passed"
    assert faults(harness.check(times(rectified, 1.02), *inputs, **keys)) == {("out", "accuracy")}


def test_two_devices_are_compared_by_the_same_statistics():
    def run(gain):
        def kernel(*inputs):
            return times(attention, gain if inputs[0].device.type == "lazy" else 1)(*inputs)

        keys = {"inputs": dict.fromkeys("qkv", (40, 16)), "values": "normal", "layouts": "contiguous"}
        return run_all("bf16", "lazy", op=kernel, reference=attention, intermediates="low", backward=False, **keys)[1]

    assert run(1).status == "passed"
    assert [failure.pooled for failure in run(1.03).failures] == ["gain"]


def test_an_unused_input_of_a_block_is_conclusive():
    result = harness.check(
        lambda unused, *inputs: block(*inputs), randn(4, dtype=torch.bfloat16), *weights(torch.bfloat16)
    )
    assert (result.status, output(result, "grad.unused").grade) == ("passed", "exact")


def test_a_gain_in_one_gradient_is_named():
    def kernel(q, k, v):
        return flash(q, (k.float() * 1.03 - k.float().detach() * 0.03).to(k.dtype), v)

    (failure,) = harness.check(kernel, *heads(torch.bfloat16), reference=attention).failures
    assert (failure.output, failure.pooled) == ("grad.k", "gain")
    assert "too large as a whole" in failure.detail


@pytest.mark.parametrize(("factor", "words"), [(1.05, "too large"), (0.95, "too small")])
def test_a_gain_far_over_the_noise_is_given_at_its_true_size(factor, words):
    def contrastive(a, b):
        logits, labels = F.normalize(a) @ F.normalize(b).T * 14, torch.arange(len(a))
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    def kernel(a, b):
        return (contrastive(a.float(), b.float()) * factor).to(a.dtype)

    inputs = [randn(512, 256, dtype=torch.bfloat16, seed=seed) for seed in range(2)]
    true_gain = float(kernel(*inputs) / contrastive(*(one.double() for one in inputs))) - 1
    (failure,) = harness.check(kernel, *inputs, reference=contrastive, backward=False).failures
    assert f"out is {abs(true_gain):.2%} {words} as a whole" in failure.detail


@each_half
def test_attention_may_round_its_weights_and_not_its_scores(dtype):
    def rounds_scores(q, k, v):
        return (torch.softmax((q @ k.mT).float() * 4, -1) @ v.float()).to(q.dtype)

    result = harness.check(flash, *heads(dtype), reference=attention)
    assert result.status == "passed", result
    assert any("a matmul's operands" in note for note in result.notes)
    sharp = harness.check(rounds_scores, *heads(dtype), reference=lambda *x: attention(*x, 4), backward=False)
    assert faults(sharp) == {("out", "accuracy")}


@each_half
def test_a_kernel_may_round_as_its_reference_does_and_no_more(dtype):
    def swiglu(gate, up):
        return F.silu(gate) * up

    def kernel(gate, up):
        return (F.silu(gate.float()).to(gate.dtype).float() * up.float()).to(gate.dtype)

    def truncating(gate, up):
        return truncated(F.silu(gate.float()) * up.float(), gate.dtype)

    inputs = heads(dtype)[:2]
    assert harness.check(kernel, *inputs, reference=swiglu).status == "passed"
    assert faults(harness.check(truncating, *inputs, reference=swiglu, backward=False)) == {("out", "accuracy")}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_gradient_that_is_zero_by_mathematics_may_hold_noise(dtype):
    def route(logits):
        return logits.topk(2).values.softmax(-1)

    def kernel(logits, leak=0.0):
        chosen = logits.float().softmax(-1).topk(2).values
        ghost = logits.float().sum(-1, keepdim=True)
        return (chosen / chosen.sum(-1, keepdim=True) + leak * (ghost - ghost.detach())).to(logits.dtype)

    # All distinct, so that no tie leaves a choice.
    logits = (torch.rand(24, 8, generator=torch.Generator().manual_seed(0)).argsort() / 4).to(dtype)
    assert harness.check(kernel, logits, reference=route).status == "passed"
    assert faults(harness.check(lambda logits: kernel(logits, 0.1), logits, reference=route)) == {
        ("grad.logits", "accuracy")
    }


KERNELS = """
import os, torch
def reference(x, a, b, c): return ((x @ a / 4).tanh() @ b / 4).tanh() @ c
def kernel(x, a, b, c):
    out = reference(x.float(), a.float(), b.float(), c.float())
    fault = os.environ.get("FAULT")
    signs = torch.ones(16).masked_fill(torch.arange(16) % 2 == 0, -1)
    if fault == "gain":
        out = out * 1.02
    if fault == "rms":
        out = out + 0.025 * signs
    if fault == "slice":
        out = out + 0.04 * signs * (torch.arange(40) == 39)[:, None]
    return out.to(x.dtype)
"""
CASE = """
c:
  op: kernels.py:kernel
  reference: kernels.py:reference
  inputs: {x: [40, 16], a: [16, 16], b: [16, 16], c: [16, 16]}
  values: normal
  layouts: contiguous
  backward: false
"""


@pytest.mark.parametrize("fault", ["gain", "rms", "slice"])
def test_each_statistic_fails_and_its_script_shows_that(fault, tmp_path, monkeypatch):
    write(tmp_path, {"statistics_kernels.py": KERNELS, "c.yaml": CASE.replace("kernels.py", "statistics_kernels.py")})
    monkeypatch.setenv("FAULT", fault)
    harness.run(tmp_path / "c.yaml", dtype="bf16", device="cpu", isolate=False, out=tmp_path / "out")
    (saved,) = (tmp_path / "out/failures").iterdir()
    failure = json.loads((saved / "failure.json").read_text())["result"]["failures"][0]
    assert failure["pooled"] == fault
    assert failure["pattern"] == ("that slice is at index 39 of dimension 0" if fault == "slice" else "")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(AssertionError, match=f"the {fault} of the error"):
        runpy.run_path(saved / "repro.py")
    monkeypatch.delenv("FAULT")
    runpy.run_path(saved / "repro.py")


@pytest.mark.parametrize("seed", range(6))
def test_a_rounding_that_the_first_row_shares_is_no_bias(seed):
    def causal(q, k, v):
        return torch.softmax((q @ k.mT / 8).masked_fill(torch.ones(90, 90).triu(1).bool(), -torch.inf), -1) @ v

    def unshifted(q, k, v):
        weights = (q.float() @ k.float().mT / 8).exp().tril()
        return (weights.to(q.dtype).float() @ v.float() / weights.sum(-1, keepdim=True)).to(q.dtype)

    inputs = [randn(90, 64, dtype=torch.float16, seed=3 * seed + position) for position in range(3)]
    result = harness.check(unshifted, *inputs, reference=causal, backward=False)
    assert result.status == "passed", result


@pytest.mark.parametrize(
    ("name", "variant", "seed"),
    [
        ("linear_jsd", "ok_torch", 328),  # a part of its noise points one way
        ("transformer_block", "ok_torch", 341),  # one sample's bias
        ("transformer_block", "ok_folded_norms", 344),  # one element, whose deviation six kernels underrate
    ],
)
def test_a_correct_kernel_passes_at_an_unlucky_seed(name, variant, seed):
    (case,) = load([ROOT / f"benchmarks/detection/fused/{name}.yaml"], 2**32)
    alone = case.model_copy(update={"variants": {variant: case.variants[variant]}})
    (result,) = harness.run(alone, dtype="fp16", device="cpu", seed=seed, isolate=False)
    assert result.status == "passed", str(result)
