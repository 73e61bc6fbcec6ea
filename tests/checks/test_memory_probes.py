"""Writes past an output, NaN in padding, 32-bit offsets, and outputs that depend on too much."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from accelerator import DEVICE, simulated
from support import invoke, randn, run_one

import harness
from harness.checks.cases import run_case
from harness.plan.execution import Execution, Recorded
from harness.plan.planning import plan
from harness.results.recording import LATEST_PROTOCOL
from harness.results.run import Environment
from harness.spec.load import load
from harness.spec.option_text import parse_options

CASES = Path(__file__).parent / "memory" / "cases.yaml"
CAUSES = {
    "forward": ("canaries", "the forward wrote 1 element past the end of the fp32 tensor [7, 7]"),
    "backward": ("canaries", "that it allocated (the shape of grad.x)"),
    "far": ("far_offsets", "out is wrong once the rows of x reach past 2^31 elements"),
    "padding": ("unused_elements", "reads unused elements of x: when the harness puts NaN in them, out goes wrong"),
    "padded_gradient": ("unused_elements", "NaN in them, grad.w goes wrong"),
    "leak": ("leaks", "changes with elements of x on which the reference's value does not depend"),
}
HOW = {"dtype": "fp32", "device": "cpu", "depth": "full"}


def causes(result):
    return {failure.probe for failure in result.failures}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    found = harness.run(CASES, isolate=False, out=tmp_path_factory.mktemp("memory"), **HOW)
    return {result.case: result for result in found}


@pytest.mark.parametrize("name", CAUSES)
def test_the_check_the_script_and_the_replay_fail_until_the_code_is_mended(results, name, monkeypatch):
    result, (probe, sentence) = results[name], CAUSES[name]
    assert (result.status, causes(result)) == ("failed", {probe}) and sentence in result.reason
    folder = result.replay.removeprefix("harness replay ")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with pytest.raises(AssertionError):
        runpy.run_path(f"{folder}/repro.py")
    assert sentence in " ".join(invoke("replay", folder, "--no-isolate").output.split())

    monkeypatch.setenv("MENDED", "1")
    runpy.run_path(f"{folder}/repro.py")
    assert invoke("replay", folder, "--no-isolate").exit_code == 0


@pytest.mark.parametrize("name", CAUSES)
def test_a_recording_keeps_the_fault(name, tmp_path, monkeypatch):
    (case,) = [case for case in load([CASES], 2**30) if case.name == name]
    check = plan(case, parse_options(**HOW))[0]
    result = run_case(check, Execution(record_to=tmp_path / "log"))
    monkeypatch.setenv("MENDED", "1")
    again = run_case(check, Execution(recorded=Recorded(tmp_path / "log", LATEST_PROTOCOL, Environment(), result)))
    assert (again.status, again.reason) == ("failed", result.reason)
    assert run_case(check, Execution()).status == "passed"


def test_a_kernel_that_grows_its_buffer_wrote_nothing_outside_it():
    result = harness.check(lambda x: torch.empty(1).resize_(x.shape).copy_(x), randn(9), reference=torch.clone)
    assert result.status == "passed" and not any("canaries" in note for note in result.notes)


LENGTHS = torch.tensor([1, 8, 3])
USED = (torch.arange(8) < LENGTHS[:, None])[:, None]
QKV = (randn(3, 2, 4), randn(3, 8, 4, seed=1), randn(3, 8, 4, seed=2))


def sliced(q, k, v, lengths):
    rows = [(q[at] @ k[at, :n].T / 2).softmax(-1) @ v[at, :n] for at, n in enumerate(lengths.tolist())]
    return torch.stack(rows)


def filled(q, k, v, lengths):
    return (q @ k.mT / 2).masked_fill(~USED, -torch.inf).softmax(-1) @ v


def added(q, k, v, lengths):
    return (q @ k.mT / 2 + torch.where(USED, 0.0, -torch.inf)).softmax(-1) @ v


def torchs(q, k, v, lengths):
    return F.scaled_dot_product_attention(q, k, v, USED)


def test_a_case_can_promise_finite_padding():
    result = harness.check(added, *QKV, LENGTHS, reference=sliced, backward=False)
    assert causes(result) == {"unused_elements"} and "padding: finite" in result.reason
    assert harness.check(added, *QKV, LENGTHS, reference=sliced, padding="finite").status == "passed"


@pytest.mark.parametrize(("op", "reference"), [(torchs, sliced), (torchs, filled), (torchs, None), (added, filled)])
def test_masked_attention_may_read_what_torch_or_its_reference_reads(op, reference):
    assert harness.check(op, *QKV, LENGTHS, reference=reference).status == "passed"


@pytest.mark.parametrize(("op", "keys"), [(torchs, {}), (added, {"padding": "finite"})])
def test_the_nonfinite_suite_keeps_those_allowances(op, keys):
    inputs = {"q": [3, 2, 4], "k": [3, 8, 4], "v": [3, 8, 4], "lengths": {"data": [1, 8, 3], "dtype": "int64"}}
    case = {"reference": sliced, "inputs": inputs, "values": ["normal", "nonfinite"], "layouts": "contiguous"}
    assert run_one(op=op, **case, **keys).status == "passed"


def test_a_cache_that_is_appended_to_has_padding_too():
    def append(cache, new, lengths, multiplies=False):
        cache[torch.arange(3), lengths - 1] = new
        return (cache * USED[:, 0] if multiplies else torch.where(USED[:, 0], cache, 0)).sum(1)

    inputs, keys = (randn(3, 8), randn(3), LENGTHS), {"reference": append, "mutates": 0, "backward": False}
    assert harness.check(append, *inputs, **keys).status == "passed"
    result = harness.check(lambda cache, new, lengths: append(cache, new, lengths, True), *inputs, **keys)
    assert causes(result) == {"unused_elements"}


@pytest.mark.parametrize(("masks_first", "wanted"), [(True, {"unused_elements"}), (False, set())])
def test_a_backward_may_read_padding_only_if_that_of_the_reference_does(masks_first, wanted):
    def masked_last(x, w, lengths):
        return torch.where(torch.arange(8) < lengths[:, None], x * w, 0).sum(1)

    def masked_first(x, w, lengths):
        return (torch.where(torch.arange(8) < lengths[:, None], x, 0) * w).sum(1)

    reference = masked_first if masks_first else masked_last
    result = harness.check(masked_last, randn(3, 8), randn(8, seed=1), LENGTHS, reference=reference)
    assert (result.status, causes(result)) == ("failed" if wanted else "passed", wanted)


def routed(x, w):
    return (w[x.argmax(1)] * x).sum(1)


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        (lambda x, w: (x * (x > 0) + w[0]).sum(1), lambda x, w: (torch.where(x > 0, x, 0) + w[0]).sum(1)),
        (lambda x, w: (F.one_hot(x.argmax(1), 8).to(x.dtype) @ w * x).sum(1), routed),
    ],
)
def test_what_the_values_pass_over_is_no_padding(op, reference):
    assert harness.check(op, randn(3, 8), randn(8, 8, seed=1), reference=reference).status == "passed"


def segment_sums(x, starts, carried=0.0):
    parts, before = [], 0
    for part in x.float().tensor_split(starts.tolist()):
        parts.append(part.cumsum(0) + before * carried)
        before = part[-1]
    return torch.cat(parts).to(x.dtype)


def test_a_leak_that_is_below_the_rounding_of_ordinary_values():
    inputs = (randn(40, 4, dtype=torch.bfloat16), torch.tensor([11, 20, 33]))
    keys = {"reference": segment_sums, "backward": False, "tolerance": {"rtol": 0.02, "atol": 0.02}}
    assert causes(harness.check(lambda x, starts: segment_sums(x, starts, 2e-3), *inputs, **keys)) == {"leaks"}
    assert harness.check(segment_sums, *inputs, **keys).status == "passed"


def test_rounding_errors_may_cross_between_positions():
    def by_fft(x, w):
        return torch.fft.irfft(torch.fft.rfft(x.float(), 64) * torch.fft.rfft(w.float(), 64))[:, :32].to(x.dtype)

    def causal(x, w):
        return F.conv1d(F.pad(x, (31, 0)), w.flip(1)[:, None], groups=len(x))

    inputs = (randn(4, 32, dtype=torch.bfloat16), randn(4, 32, dtype=torch.bfloat16, seed=1))
    assert harness.check(by_fft, *inputs, reference=causal, backward=False).status == "passed"


def padded_product(x, w):
    return F.pad(x, (1, 0))[:, :-1] * w[0] + x * w[1]


def skips_padding(x, w, start=0.0):
    return torch.cat([torch.full_like(x[:, :1], start), x[:, :-1] * w[0]], 1) + x * w[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_times_padding_need_not_spread(dtype):
    inputs = (randn(3, 5, dtype=dtype), torch.tensor([torch.nan, 0.5], dtype=dtype))
    keys = {"reference": padded_product, "backward": False}
    assert harness.check(skips_padding, *inputs, **keys).status == "passed"
    assert harness.check(lambda x, w: skips_padding(x, w, 1.0), *inputs, **keys).kind == "nonfinite"
    assert harness.check(lambda x, w: skips_padding(x, w.nan_to_num(0.5)), *inputs, **keys).kind == "nonfinite"


def test_a_nan_behind_an_added_mask_need_not_spread():
    q, k, v = QKV
    k, v = (values.masked_fill(~USED.mT, torch.nan) for values in (k, v))
    assert harness.check(sliced, q, k, v, LENGTHS, reference=added).status == "passed"


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        (lambda x: torch.where(x > 0, x, 0), torch.relu),
        (lambda x: x.nan_to_num(-torch.inf).amax(), torch.amax),
        (lambda x: x.nan_to_num(torch.inf).amin(), torch.amin),
    ],
)
def test_a_nan_that_matters_must_not_be_swallowed(op, reference):
    x = torch.tensor([1e4, torch.nan, -1e4, 3.0])
    assert harness.check(op, x, reference=reference, backward=False).kind == "nonfinite"


@simulated
def test_the_probes_run_on_an_accelerator():
    def kernel(x, lengths, multiplies=False):
        used = torch.arange(8, device=x.device) < lengths[:, None]
        return torch.empty_like(x).copy_(x * used if multiplies else torch.where(used, x, 0)).cumsum(1)

    inputs = (randn(3, 8).to(DEVICE), LENGTHS.to(DEVICE))
    result = harness.check(kernel, *inputs, reference=kernel)
    assert (result.status, result.notes) == ("passed", [])
    assert causes(harness.check(lambda x, n: kernel(x, n, True), *inputs, reference=kernel)) == {"unused_elements"}


@pytest.mark.parametrize(("backward", "status"), [(True, "passed"), (False, "failed")])
def test_a_loss_may_read_padding_that_would_spoil_the_gradients_of_its_reference(backward, status):
    def reference(x, weight, labels):
        return F.cross_entropy(x @ weight.T, labels)

    def op(x, weight, labels):
        losses = F.cross_entropy(x @ weight.T, labels.clamp(min=0), reduction="none")
        return (losses * (labels >= 0)).sum() / (labels >= 0).sum()

    labels = torch.arange(24).masked_fill(torch.arange(24) % 3 == 0, -100)
    result = harness.check(op, randn(24, 8), randn(30, 8, seed=1), labels, reference=reference, backward=backward)
    assert (result.status, "reads unused elements" in result.reason) == (status, not backward), result


@pytest.mark.parametrize(("skips_padding", "status"), [(False, "passed"), (True, "failed")])
def test_a_loss_may_read_ignored_logits_unless_its_reference_could_train_with_nan_there(skips_padding, status):
    def reference(logits, labels):
        rows = labels >= 0 if skips_padding else slice(None)
        return F.cross_entropy(logits[rows], labels[rows])

    def op(logits, labels):
        losses = F.cross_entropy(logits, labels.clamp(min=0), reduction="none")
        return (losses * (labels >= 0)).sum() / (labels >= 0).sum()

    labels = torch.arange(24).masked_fill(torch.arange(24) % 3 == 0, -100)
    result = harness.check(op, randn(24, 30), labels, reference=reference)
    assert (result.status, "reads unused elements" in result.reason) == (status, skips_padding), result


@pytest.mark.parametrize(
    "reduced",
    [lambda losses: losses.sum().view(1), lambda losses: losses.sum(-1), lambda losses: losses, torch.flatten],
    ids=["in_a_vector", "by_sequence", "by_token", "flat"],
)
def test_so_may_a_loss_of_any_shape(reduced):
    def reference(logits, labels):
        return reduced(F.cross_entropy(logits.mT, labels, reduction="none"))

    def op(logits, labels):
        return reduced(F.cross_entropy(logits.mT, labels.clamp(min=0), reduction="none") * (labels >= 0))

    labels = torch.arange(24).masked_fill(torch.arange(24) % 3 == 0, -100).view(4, 6)
    result = harness.check(op, randn(4, 6, 30), labels, reference=reference)
    assert (result.status, any("padding must be finite" in note for note in result.notes)) == ("passed", True), result


def test_an_output_for_each_element_of_a_mask_of_integers_is_no_loss():
    mask = (torch.arange(32) < torch.tensor([[32], [20]])).long()
    result = harness.check(
        lambda x, mask: F.gelu(x) * mask, randn(2, 32), mask, reference=lambda x, mask: F.gelu(x).where(mask != 0, 0)
    )
    assert (result.status, causes(result)) == ("failed", {"unused_elements"}), result
