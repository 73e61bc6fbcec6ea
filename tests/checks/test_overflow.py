"""An fp16 intermediate that overflows in eager torch too is a limit of the format, and no fault of the kernel."""

import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from support import faults, invoke, run_one, write

import harness

KEYS = {
    "inputs": {"gate": [9, 70], "up": [9, 70], "scale": [70]},
    "values": ["normal", "large"],
    "layouts": "contiguous",
}


def chain(gate, up, scale):
    return F.silu(gate) * up * torch.sigmoid(scale) / 64


def wide(*inputs):
    return chain(*(tensor.float() for tensor in inputs)).to(inputs[0].dtype)


def overflow_notes(result):
    return [note for note in result.notes if "overflows" in note]


def same_as_chain(*inputs):
    return chain(*inputs)


@pytest.mark.parametrize("keys", [{"op": same_as_chain, "reference": chain}, {"op": chain, "intermediates": "low"}])
def test_the_safe_range_is_reported(keys):
    result = run_one("fp16", **KEYS, **keys)
    assert result.status == "passed", result
    (note,) = overflow_notes(result)
    assert note.endswith("is safe when those inputs are scaled to within +-256")


def test_a_block_may_overflow_between_its_matmuls():
    def mlp(x, gate, up, down):
        return (F.silu(x @ gate) * (x @ up)) @ down / 2**15

    inputs = {"x": [9, 16], "gate": [16, 16], "up": [16, 16], "down": [16, 16]}
    result = run_one("fp16", op=lambda *x: mlp(*x), reference=mlp, intermediates="low", **KEYS | {"inputs": inputs})
    assert (result.status, len(overflow_notes(result))) == ("passed", 1)


def test_one_op_that_promises_low_must_keep_the_range_of_its_formula():
    result = run_one("fp16", op=same_as_chain, reference=chain, intermediates="low", **KEYS)
    assert ("out", "nonfinite") in faults(result)


def test_a_kernel_that_survives_needs_no_range():
    result = run_one("fp16", op=wide, reference=chain, backward=False, **KEYS)
    assert (result.status, overflow_notes(result)) == ("passed", [])


def test_it_fails_where_fp32_was_promised():
    result = run_one("fp16", op=chain, reference=chain, intermediates="fp32", **KEYS)
    assert ("out", "nonfinite") in faults(result)


def test_it_fails_where_the_eager_chain_survives():
    def reference(x, y):
        return (x / 4096) @ y

    keys = KEYS | {"inputs": {"x": [9, 16], "y": [16, 9]}, "intermediates": "low", "backward": False}
    result = run_one("fp16", op=lambda x, y: x @ y / 4096, reference=reference, **keys)
    assert (faults(result), overflow_notes(result)) == ({("out", "nonfinite")}, [])


KERNELS = """
import os, torch
def reference(x, y): return x * y / 64
def kernel(x, y): return reference(x.clamp(-20, 20) if os.environ.get("FAULT") and x.max() < 200 else x, y)
"""
CASE = """
c:
  op: overflow_kernels.py:kernel
  reference: overflow_kernels.py:reference
  inputs: {x: [200], y: [200]}
  values: [normal, large]
  layouts: contiguous
  dtypes: fp16
"""


def test_a_fault_inside_the_safe_range_fails_and_its_script_shows_it(tmp_path, monkeypatch):
    write(tmp_path, {"overflow_kernels.py": KERNELS, "c.yaml": CASE})
    monkeypatch.setenv("FAULT", "1")
    (result,) = harness.run(tmp_path / "c.yaml", device="cpu", isolate=False, out=tmp_path / "out")
    assert result.status == "failed"
    assert "still fails" in overflow_notes(result)[0]
    (saved,) = (tmp_path / "out/failures").iterdir()
    assert "within" in json.loads((saved / "failure.json").read_text())["result"]["failures"][0]["sample"]
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(AssertionError):
        runpy.run_path(saved / "repro.py")
    monkeypatch.delenv("FAULT")
    runpy.run_path(saved / "repro.py")


def test_a_recording_holds_the_scaled_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"overflow_kernels.py": KERNELS, "c.yaml": CASE}))
    assert invoke("run", "c.yaml", "--device", "cpu", "--no-isolate", "--record", "recording").exit_code == 0
    assert invoke("verify", "recording", "--no-isolate", "--out", "verified").exit_code == 0
    result = json.loads((tmp_path / "verified/results.json").read_text())["results"][0]
    assert (result["status"], result["samples"]) == ("passed", 5)


def test_a_recurrence_that_promises_low_may_overflow_as_eager_torch_does():
    def recurrence(x, y):
        state, states = 0, []
        for step in x * y:
            state = 0.9 * state + step
            states.append(state / 64)
        return torch.stack(states)

    keys = KEYS | {"inputs": {"x": [9, 70], "y": [9, 70]}, "intermediates": "low"}
    result = run_one("fp16", op=lambda x, y: recurrence(x, y), reference=recurrence, **keys)
    assert (result.status, len(overflow_notes(result))) == ("passed", 1)


@pytest.mark.parametrize(("eps", "suite", "status"), [(1e-5, "tiny", "passed"), (1e-12, "zeros", "failed")])
def test_on_small_values_only_the_gradient_of_a_block_may_overflow(eps, suite, status):
    def block(x, w):
        return (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()) @ w

    result = run_one("fp16", op=block, **KEYS | {"inputs": {"x": [9, 70], "w": [70, 9]}, "values": ["normal", suite]})
    assert result.status == status
    assert ["on tiny values" in note for note in overflow_notes(result)] == [True] * (status == "passed")


BLOCK = """
import torch
def block(x, w, square=lambda x: x.float().square()):
    normed = (x * (square(x).mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)
    return (normed @ w).square() @ w.T
def narrow_squares(x, w): return block(x, w, lambda x: x.square().float())
def same(x, w): return block(x, w)
"""
BLOCK_CASE = """
c:
  reference: overflow_block.py:block
  variants: {right: {op: "overflow_block.py:same"}, wrong: {op: "overflow_block.py:narrow_squares"}}
  inputs: {x: [9, 24], w: [24, 24]}
  values: [normal, large]
  intermediates: low
  layouts: contiguous
  backward: false
  dtypes: fp16
"""


def test_the_overflow_of_a_block_does_not_hide_one_in_its_norm(tmp_path, monkeypatch):
    write(tmp_path, {"overflow_block.py": BLOCK, "c.yaml": BLOCK_CASE})
    right, wrong = harness.run(tmp_path / "c.yaml", device="cpu", isolate=False, out=tmp_path / "out")
    assert (right.status, wrong.status) == ("passed", "failed")
    assert wrong.failures[0].sample["alone"] == "x"
    assert "large, contiguous, in x alone" in str(wrong)
    (saved,) = (tmp_path / "out/failures").iterdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(AssertionError):
        runpy.run_path(saved / "repro.py")


def test_a_result_beyond_the_range_is_judged_on_smaller_values():
    def product(x, y, z):
        return (x.float() @ y.float() @ z.float()).to(x.dtype)

    def stored(x, y, z):
        return x @ y @ z

    keys = KEYS | {"inputs": {name: [16, 16] for name in "xyz"}, "intermediates": "low", "backward": False}
    result = run_one("fp16", op=stored, reference=product, **keys)
    assert (result.status, len(overflow_notes(result))) == ("passed", 1)


def test_a_block_whose_overflow_passes_is_judged_on_smaller_values_too():
    def routed(x, logits, w, softmax=lambda logits: logits.softmax(-1)):
        weights, chosen = softmax(logits.float()).topk(2)
        hidden = (x @ w).square() @ w.T
        return hidden * weights.sum(-1, keepdim=True).to(x.dtype) * hidden.gather(1, chosen[:, :1])

    def naive(x, logits, w):
        return routed(x, logits, w, lambda logits: logits.exp() / logits.exp().sum(-1, keepdim=True))

    inputs = {"x": {"shape": [9, 8]}, "logits": [9, 4], "w": {"shape": [8, 8], "range": [-0.2, 0.2]}}
    keys = KEYS | {"inputs": inputs, "intermediates": "low", "backward": False, "reference": routed}
    assert run_one("fp16", op=lambda *given: routed(*given), **keys).status == "passed"
    result = run_one("fp16", op=naive, **keys)
    assert faults(result) == {("out", "nonfinite")}
