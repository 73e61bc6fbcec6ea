"""The reference runs on the subject's device, gives the CPU's verdicts, and goes back to the CPU where it must."""

import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import accelerator
import dropouts
import kernels_with_decisions as deciding
import pytest
import torch
from accelerator import DEVICE, simulated
from support import ROOT, faults, invoke, randn, run_all, stored, write
from torch.nn import functional as F

import harness
from harness.api import tensors
from harness.audit.measure import measure
from harness.audit.watch import Comparison as Compared
from harness.checks.common import reference_device
from harness.checks.op import audit
from harness.oracle.emulators import Rounder
from harness.spec.option_text import parse_options
from harness.spec.options import Options

FELL_BACK = f"the reference ran on the CPU, since on {DEVICE}"
X = {"inputs": {"x": [7, 16]}, "layouts": "contiguous"}


def fallbacks(result):
    return [note for note in result.notes if note.startswith(FELL_BACK)]


def attention(q, k, v):
    """The CPU has a fused kernel that the device lacks, so this spells one that both run alike."""
    scores = (q.float() @ k.float().mT / q.shape[-1] ** 0.5).softmax(-1)
    return (scores.to(q.dtype).float() @ v.float()).to(q.dtype)


def bf16(*shapes):
    return [randn(*shape, dtype=torch.bfloat16, seed=seed) for seed, shape in enumerate(shapes)]


def small_block():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh()).bfloat16()


def labels(rows, classes):
    return torch.arange(rows) % classes


def linear_loss(x, w, targets, gain=1.0):
    wide = w.float()
    return F.cross_entropy(x.float() @ (gain * wide + (1 - gain) * wide.detach()).T, targets)


def causal_attention(q, k, v):
    is_later = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / 3).masked_fill(is_later, -torch.inf).softmax(-1) @ v


def spoilt_tail(x):
    out = x.tanh().clone()
    out[-1, -1] += 0.5
    return out


def decaying_sums(x):
    state, rows = 0, []
    for term in x.float():
        state = 0.99 * state + term
        rows.append(state)
    return torch.stack(rows).to(x.dtype)


def with_branch(x, first, second, scale=1.0):
    return (x + (x.float() @ first.float() / 8).relu() @ second.float() * scale / 200).to(x.dtype)


def with_decisions(function):
    """Its scale is so far off that it takes the whole ensemble, in which decisions are tipped."""

    def op(*inputs):
        return deciding.as_kernel(function)(*inputs) * 1.04

    return "failed", op, deciding.inputs_of(function, 0, 128), {"reference": function}


# The status, the subject, its inputs and the keywords of `harness.check`.
CHECKS = {
    "softmax": lambda: ("passed", lambda x: x.softmax(-1), bf16((16, 130)), {}),
    "fp32": lambda: ("passed", F.gelu, [randn(16, 130)], {}),
    "fp16": lambda: ("passed", F.linear, [randn(16, 130).half(), randn(8, 130, seed=1).half()], {}),
    "strided": lambda: ("passed", torch.mul, list(bf16((9, 64))[0].chunk(2, -1)), {}),
    "indices": lambda: ("passed", lambda x: x.argmax(-1), bf16((9, 64)), {"outputs": {"out": {"indexes": "x"}}}),
    "attention": lambda: (
        "passed",
        attention,
        bf16(*[(1, 2, 32, 16)] * 3),
        {"reference": F.scaled_dot_product_attention},
    ),
    "marker": lambda: (
        "passed",
        lambda x: x.exp().sum(-1),
        bf16((64, 8)),
        {"reference": lambda x: harness.low(x.exp()).sum(-1)},
    ),
    "recurrence": lambda: (
        "passed",
        lambda x: decaying_sums((x.float() * 1.01).to(x.dtype).float() / 1.01).to(x.dtype),
        bf16((20, 32)),
        {"reference": decaying_sums},
    ),
    "branch": lambda: (
        "failed",
        lambda *inputs: with_branch(*inputs, scale=1.15),
        bf16((96, 64), (64, 64), (64, 64)),
        {"reference": with_branch, "backward": False},
    ),
    "router": partial(with_decisions, deciding.router),
    "sort": partial(with_decisions, deciding.sorting_router),
    "threshold": partial(with_decisions, deciding.jump_relu),
    "experts": partial(with_decisions, deciding.looped_experts),
    "module": lambda: ("passed", small_block(), bf16((16, 32)), {}),
    "scaled": lambda: ("failed", lambda x: x.tanh() * 1.02, bf16((16, 130)), {"reference": torch.tanh}),
    "nan": lambda: ("failed", torch.sqrt, bf16((16, 130)), {"reference": lambda x: x.abs().sqrt(), "backward": False}),
    "mutation": lambda: ("failed", lambda x: x.tanh_(), bf16((9,)), {"reference": torch.tanh, "backward": False}),
    "rows": lambda: ("passed", lambda x: x.softmax(-1), bf16((3000, 130)), {"max_memory": "16MiB"}),
    "wrong rows": lambda: ("failed", spoilt_tail, bf16((3000, 130)), {"reference": torch.tanh, "max_memory": "16MiB"}),
    "loss by rows": lambda: ("passed", F.cross_entropy, [randn(3000, 130), labels(3000, 130)], {"max_memory": "32MiB"}),
    "a row between": lambda: (
        "failed",
        lambda x: x.tanh() + (torch.arange(len(x), device=x.device) == 1501)[:, None],
        bf16((3000, 130)),
        {"reference": torch.tanh, "max_memory": "16MiB"},
    ),
    "heads of a batch": lambda: (
        "passed",
        lambda q, k, v: causal_attention(q.float(), k.float(), v.float()).to(q.dtype),
        bf16(*[(4, 4, 512, 8)] * 3),
        {"reference": causal_attention, "max_memory": "128MiB"},
    ),
    "sum over all rows": lambda: (
        "failed",
        lambda x, w, targets: linear_loss(x, w, targets, gain=1.5 if len(x) == 2048 else 1.0),
        [*bf16((2048, 16), (300, 16)), labels(2048, 300).masked_fill(torch.arange(2048) < 200, -100)],
        {"reference": linear_loss, "max_memory": "24MiB"},
    ),
}


def moved(value):
    """With its strides and the memory that it shares."""
    if not isinstance(value, torch.Tensor):
        return value.to(DEVICE) if isinstance(value, torch.nn.Module) else value
    base = value if value._base is None else value._base
    return base.to(DEVICE).as_strided(value.shape, value.stride(), value.storage_offset())


@pytest.mark.parametrize("name", CHECKS)
@simulated
def test_a_check_on_the_device_has_the_cpus_verdict(name):
    status, op, inputs, keys = CHECKS[name]()
    on_cpu = harness.check(op, *inputs, **keys)
    on_device = harness.check(moved(op), *map(moved, inputs), **keys)
    assert (on_cpu.status, on_device.status) == (status, status), f"{on_cpu}\n{on_device}"
    assert (faults(on_device), on_device.notes) == (faults(on_cpu), on_cpu.notes), f"{on_cpu}\n{on_device}"
    for ours, theirs in zip(on_device.outputs, on_cpu.outputs, strict=True):
        assert ours.ratio == pytest.approx(theirs.ratio, rel=0.01), (ours, theirs)


LARGE = {
    "softmax": lambda: ("passed", lambda x: x.softmax(-1), bf16((1024, 512)), {}),
    "failing": lambda: ("failed", spoilt_tail, bf16((1024, 512)), {"reference": torch.tanh}),
    "loss": lambda: ("passed", F.cross_entropy, [randn(1024, 512), labels(1024, 512)], {}),
    "attention": lambda: (
        "passed",
        attention,
        bf16(*[(64, 2, 32, 64)] * 3),
        {"reference": F.scaled_dot_product_attention},
    ),
    "rows": lambda: ("passed", lambda x: x.softmax(-1), bf16((8192, 128)), {"max_memory": "64MiB"}),
}


@pytest.mark.parametrize("name", LARGE)
@simulated
def test_only_summaries_and_a_few_rows_leave_the_device(name):
    status, op, inputs, keys = LARGE[name]()
    inputs = [tensor.to(DEVICE) for tensor in inputs]
    with accelerator.traffic() as traffic:
        result = harness.check(op, *inputs, **keys)
    assert (result.status, fallbacks(result)) == (status, []), result
    elements = sum(tensor.numel() for tensor in inputs)
    assert max(traffic.to_cpu) < elements / 16
    assert sum(traffic.to_cpu) < elements / 2


SGD = {"optimizer": torch.optim.SGD, "args": {"lr": 0.1}, "intermediates": "low", "steps": 2, "params": [[67]]}
CASES = {
    "op": {"op": torch.softmax, "args": {"dim": -1}, "inputs": {"x": ["B", "D"]}},
    "module": {"module": torch.nn.PReLU, "inputs": {"x": [5, 7]}},
    "example": {"op": torch.exp, "examples": [{"inputs": {"x": [0.0]}, "expect": [1.0]}], **X},
    "nonfinite": {"op": torch.tanh, "values": ["normal", "nonfinite", "extreme"], **X},
    "rule": {"reference": "sgd", **SGD},
    "own rule": SGD,
}


@pytest.mark.parametrize("name", CASES)
@simulated
def test_a_case_passes_on_the_device_and_against_the_cpu(name):
    for result in run_all("bf16", DEVICE, **CASES[name]):
        assert (result.status, fallbacks(result)) == ("passed", []), result


def devices_of_reference(x, **keys):
    seen = []

    def reference(x):
        seen.append(x.device.type)
        return x.tanh()

    result = harness.check(torch.tanh, x, reference=reference, **keys)
    assert (result.status, result.notes) == ("passed", []), result
    return set(seen)


@simulated
def test_the_reference_runs_where_it_is_told_to():
    x = randn(9)
    assert devices_of_reference(x) == {"cpu"}
    assert devices_of_reference(x.to(DEVICE)) == {DEVICE, "cpu"}
    assert devices_of_reference(x.to(DEVICE), reference_device="cpu") == {"cpu"}
    assert devices_of_reference(x, reference_device=DEVICE) == {DEVICE, "cpu"}
    assert devices_of_reference(x.double().to(DEVICE)) == {"cpu"}
    with accelerator.without_float64():
        assert devices_of_reference(x.to(DEVICE)) == {"cpu"}
        result = harness.check(torch.tanh, x.to(DEVICE), reference_device=DEVICE)
    assert (result.status, result.kind) == ("error", "case")
    assert f"cannot run where reference_device says, since {DEVICE} has no float64" in result.reason


def as_shipped():
    """With the size from which users get their reference on the device."""
    return mock.patch.object(reference_device, "LEAST_FOR_DEVICE", accelerator.LEAST_FOR_DEVICE)


@simulated
def test_only_a_large_sample_has_its_reference_on_the_device_unless_that_is_named():
    small, large = randn(64, 1024).to(DEVICE), randn(256, 1024).to(DEVICE)
    with as_shipped():
        assert devices_of_reference(small) == {"cpu"}
        assert devices_of_reference(large) == {DEVICE, "cpu"}
        assert devices_of_reference(small, reference_device=DEVICE) == {DEVICE, "cpu"}


@pytest.mark.parametrize(("rows", "wanted"), [([3], {"cpu"}), ([3, 256], {DEVICE, "cpu"})])
@simulated
def test_a_cases_largest_sample_decides_that(rows, wanted):
    seen = set()

    def reference(x):
        seen.add(x.device.type)
        return x.tanh()

    keys = {"inputs": {"x": ["B", 1024]}, "sweep": {"B": rows}, "values": "normal", "layouts": "contiguous"}
    with as_shipped():
        results = run_all(op=torch.tanh, reference=reference, device=DEVICE, **keys)
    assert ([result.status for result in results], seen - {"meta"}) == (["passed", "passed"], wanted)


@pytest.mark.parametrize(("gain", "status"), [(1.0, "passed"), (1.01, "failed")])
@simulated
def test_a_small_sample_gets_the_device_if_its_reference_needs_it(gain, status):
    def reference(x):
        assert not x.is_cpu
        return x.tanh()

    with as_shipped():
        assert harness.check(lambda x: x.tanh() * gain, randn(130).to(DEVICE), reference=reference).status == status


def one_long_head(op=causal_attention, free=2**32, **keys):
    """Under a usual limit that is too low for it."""
    inputs = [randn(1, 1, 512, 8, seed=seed).to(DEVICE) for seed in range(3)]
    with (
        mock.patch.object(tensors, "parse_arguments", with_a_low_default),
        mock.patch.object(accelerator.module, "free_bytes", free),
    ):
        return harness.check(op, *inputs, **{"reference": causal_attention, **keys})


def assert_within_the_low_limit(result):
    notes = " ".join(result.notes)
    assert (result.status, "judged in a smaller call" in notes, "could take" in notes) == ("passed", True, False), (
        result
    )


def with_a_low_default(max_memory, **keys):
    return parse_options(max_memory=max_memory or "16MiB", **keys)


@simulated
def test_a_sample_that_the_usual_limit_refuses_may_take_half_of_the_devices_free_memory():
    right, wrong = one_long_head(), one_long_head(lambda *qkv: causal_attention(*qkv) * 1.01)
    assert (right.status, wrong.status) == ("passed", "failed"), f"{right}\n{wrong}"
    assert f"could take 2 GiB of {DEVICE}" in right.notes[-1]
    assert "smaller call" not in " ".join(right.notes)


@simulated
def test_the_cpu_does_not_take_such_a_sample_whole_to_compare_with_the_device():
    with mock.patch.object(audit, "shrunk", lambda *arguments: None), mock.patch.object(Options, "max_memory", 2**24):
        result = one_long_head()
    assert_within_the_low_limit(result)


def only_on_the_cpu(q, k, v):
    q.detach().numpy()
    return causal_attention(q, k, v)


@pytest.mark.parametrize(
    "keys", [{"max_memory": "16MiB"}, {"reference_device": "cpu"}, {"free": 2**30}, {"reference": only_on_the_cpu}]
)
@simulated
def test_that_raises_no_limit_that_was_stated_and_none_on_the_host(keys):
    assert_within_the_low_limit(one_long_head(**keys))


@simulated
def test_in_fp64_a_subject_cannot_vouch_for_itself_on_its_device():
    x = randn(9, dtype=torch.float64).to(DEVICE)
    assert harness.check(torch.tanh, x).status == "passed"
    assert harness.check(torch.tanh, x, reference_device=DEVICE).status == "inconclusive"


def test_a_bad_reference_device_is_a_clear_error(tmp_path):
    with pytest.raises(harness.CaseError, match="reference_device: unknown device 'gpu'; did you mean 'cuda'"):
        harness.check(torch.tanh, randn(3), reference_device="gpu")
    with pytest.raises(harness.CaseError, match="reference_device: unknown device"):
        harness.check_optimizer(torch.optim.SGD, reference_device="cpux")
    write(tmp_path, {"c.yaml": "c: {op: torch.abs, inputs: {x: [3]}, devices: cpu, dtypes: fp32}"})
    (missing,) = harness.run(tmp_path, reference_device="cuda:99", isolate=False)
    assert (missing.status, missing.kind) == ("error", "case")
    assert "--reference-device says, since device cuda:99 is not available" in missing.reason
    assert missing.replay.endswith("--reference-device cuda:99")
    assert "no memory of their own" in harness.check(torch.tanh, randn(3), reference_device="lazy").reason


@pytest.mark.parametrize("shape", [(9,), (512, 256)])
@pytest.mark.parametrize(("op", "output"), [("tanh", "out"), ("tanh_backward", "grad.input")])
@simulated
def test_a_device_that_is_wrong_in_float64_too_cannot_vouch_for_itself(shape, op, output):
    with accelerator.wrong(op, 1.0001):
        result = harness.check(torch.tanh, randn(*shape).to(DEVICE))
    assert (output, "accuracy") in faults(result), result
    assert "in float64 disagrees with the CPU's" in fallbacks(result)[0]


@simulated
def test_a_fault_in_the_last_row_of_only_a_large_tensor_is_found():
    def only_when_large(x):
        out = x.tanh()
        is_faulty = x.device.type == DEVICE and len(x) == 512
        return torch.cat([out[:-1], out[-1:] * 2]) if is_faulty else out

    result = harness.check(only_when_large, randn(512, 256).to(DEVICE))
    assert (result.status, len(fallbacks(result))) == ("failed", 1), result


@simulated
def test_a_case_and_an_optimizer_are_held_to_the_cpu_too():
    with accelerator.wrong("tanh", 1.0001):
        precision, comparison = run_all("fp32", DEVICE, op=torch.tanh, **X)
    assert (precision.status, comparison.status, len(fallbacks(precision))) == ("failed", "failed", 1)
    keys = {"reference": "adam", "args": {"lr": 0.1}, "device": DEVICE, "depth": "quick", "steps": 2, "params": [[67]]}
    with accelerator.wrong("sqrt", 1.01):
        result = harness.check_optimizer(torch.optim.Adam, **keys)
    assert (result.status, len(fallbacks(result))) == ("failed", 1), result


class Launched(torch.autograd.Function):
    """Like a kernel that torch cannot see: it writes through a pointer."""

    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        with torch._C._DisableTorchDispatch():
            out.copy_(x * 1.1)
        return out

    backward = staticmethod(lambda ctx, grad: grad * 1.1)


def in_numpy(x):
    return torch.from_numpy(x.numpy() * 1.1)


REFERENCES = {
    "the reference raised TypeError": (in_numpy, False),
    "it computes outside torch": (lambda x: in_numpy(x.cpu()), False),
    "it takes another way": (lambda x: x * 1.1 if x.is_cpu else Launched.apply(x), True),
}


@pytest.mark.parametrize("why", REFERENCES)
@simulated
def test_a_reference_that_needs_the_cpu_gets_it(why):
    reference, backward = REFERENCES[why]
    x, keys = randn(130).to(DEVICE), {"reference": reference, "backward": backward}
    right, wrong = harness.check(lambda x: x * 1.1, x, **keys), harness.check(lambda x: x * 1.11, x, **keys)
    assert (right.status, wrong.status) == ("passed", "failed"), f"{right}\n{wrong}"
    assert why in fallbacks(right)[0], right


@pytest.mark.parametrize("message", ["\"tanh\" not implemented for 'Double'", "CUDA out of memory"])
@simulated
def test_a_device_that_cannot_run_the_reference_leaves_it_to_the_cpu(message):
    with accelerator.raising_in_float64(RuntimeError(message), "tanh"):
        result = harness.check(torch.tanh, randn(9).to(DEVICE))
    assert result.status == "passed", result
    assert message in fallbacks(result)[0]


@simulated
def test_a_check_starts_again_if_a_later_sample_is_too_much_for_the_device():
    def reference(x):
        if not x.is_cpu and not x.is_meta and len(x) > 100:
            raise torch.OutOfMemoryError("out of memory")
        return x.tanh()

    keys = {"op": torch.tanh, "reference": reference, "inputs": {"x": ["N"]}}
    (on_cpu,), (precision, comparison) = run_all(**keys), run_all(device=DEVICE, **keys)
    assert (precision.status, comparison.status, len(fallbacks(precision))) == ("passed", "passed", 1)
    assert (precision.samples, precision.outputs) == (on_cpu.samples, on_cpu.outputs)


@simulated
def test_an_ensemble_that_lacks_memory_does_not_let_a_fault_pass():
    def compute(self, *args, usual=Rounder._compute):
        if self.device.type != "cpu":
            raise torch.OutOfMemoryError("out of memory")
        return usual(self, *args)

    inputs = [tensor.to(DEVICE) for tensor in bf16(*[(1, 2, 32, 16)] * 3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rounder, "_compute", compute)
        result = harness.check(lambda *qkv: attention(*qkv) * 1.02, *inputs, reference=F.scaled_dot_product_attention)
    assert (result.status, len(fallbacks(result))) == ("failed", 1), result


@simulated
def test_a_subject_that_lacks_memory_gets_another_try_without_the_reference():
    errors = [torch.OutOfMemoryError("out of memory")]

    def op(x):
        if errors:
            raise errors.pop()
        return x.tanh()

    result = harness.check(op, randn(9).to(DEVICE), reference=torch.tanh)
    assert (result.status, len(fallbacks(result))) == ("passed", 1), result


@simulated
def test_a_sample_does_not_fill_the_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(accelerator.module, "free_bytes", 2**20)
        small, large = (harness.check(torch.tanh, randn(rows, 130).to(DEVICE)) for rows in (2, 512))
    assert (small.status, large.status, fallbacks(small)) == ("passed", "passed", [])
    assert "to spare" in fallbacks(large)[0]


@simulated
def test_a_large_sample_whose_reference_needs_the_cpu_is_still_judged_by_rows():
    keys = {"reference": in_numpy, "backward": False, "max_memory": "16MiB"}
    result = harness.check(lambda x: x * 1.1, randn(3000, 130).to(DEVICE), **keys)
    assert (result.status, len(fallbacks(result))) == ("passed", 1), result


@simulated
def test_a_reference_that_raises_anywhere_is_an_error():
    result = harness.check(torch.tanh, randn(9).to(DEVICE), reference=lambda x: x.view(2))
    assert (result.status, result.reason.startswith("the reference raised RuntimeError")) == ("error", True), result


@simulated
def test_recordings_and_saved_failures_come_from_the_device():
    cases = """
        right: {op: torch.tanh, inputs: {x: [N]}}
        wrong: {op: torch.tanh, reference: torch.sin, inputs: {x: [N]}}
        sgd: {optimizer: torch.optim.SGD, reference: sgd, args: {lr: 0.1}, steps: 2, params: [[67]]}
    """
    options = ("--no-isolate", "-n", "1")
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := write(Path(name), {"cases/c.yaml": cases}))
        invoke("run", "--device", DEVICE, "--dtype", "fp32", "--depth", "quick", "--record", "tape", *options)
        results = {result["id"]: result for result in stored(folder)["results"]}
        saved = folder / "reports/latest" / results[f"wrong[fp32-{DEVICE}]"]["saved"]
        assert (saved / "repro.py").exists()
        assert invoke("replay", saved).stdout.startswith("FAILED")
        wanted = {key: "failed" if key == f"wrong[fp32-{DEVICE}]" else "passed" for key in results}
        assert {key: result["status"] for key, result in results.items()} == wanted
        for device in ("auto", DEVICE):
            invoke("verify", "tape", "--reference-device", device, "--out", device, *options)
            verified = stored(folder, device)["results"]
            assert {result["id"]: result["status"] for result in verified} == wanted
            assert not any(FELL_BACK in note for result in verified for note in result["notes"])


CRASHING = """
    import os

    def crashes(x):
        return x.tanh() if x.is_cpu or x.is_meta else os._exit(3)

    def asserts(x):
        if not (x.is_cpu or x.is_meta):
            raise RuntimeError("CUDA error: device-side assert triggered")
        return x.tanh()
"""


def test_a_reference_that_ends_its_process_on_the_device_gets_another_on_the_cpu(tmp_path, monkeypatch):
    accelerator.require()
    names = ("crashes", "asserts")
    cases = "\n".join(f"{name}: {{op: torch.tanh, reference: k.py:{name}, inputs: {{x: [3]}}}}" for name in names)
    install = "import accelerator\naccelerator.install()"
    write(tmp_path, {"cases/k.py": CRASHING, "cases/c.yaml": cases, "site/sitecustomize.py": install})
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "site"), str(ROOT / "tests")]))
    keys = {"device": "cpu", "reference_device": DEVICE, "dtype": "fp32", "depth": "quick"}
    results = harness.run(tmp_path / "cases", **keys)
    assert [(result.status, result.notes) for result in results] == [
        ("passed", [f"{FELL_BACK} it crashed (exit code 3)"]),
        ("passed", [f"{FELL_BACK} it crashed (it left the device unusable)"]),
    ]


@simulated
def test_dropout_is_judged_under_its_mask():
    x = randn(9, 40, dtype=torch.bfloat16).to(DEVICE)
    assert harness.check(F.dropout, x).status == "passed"
    assert (
        harness.check(dropouts.kernel("plain", "counter"), x, reference=dropouts.reference("plain")).status == "passed"
    )
    assert (
        harness.check(dropouts.kernel("plain", "seed argument", "scale"), x, reference=dropouts.reference("plain")).kind
        == "mask"
    )
    results = run_all(device=DEVICE, op=F.dropout, inputs={"x": [9, 40]}, values="normal")
    assert {result.comparison: result.status for result in results} == {"precision": "passed", "device": "skipped"}


@simulated
def test_an_audit_measures_large_tensors_on_their_accelerator():
    x = torch.linspace(-2, 2, 40_000)
    on_cpu, on_device = (
        list(measure(Compared("assert_close", (x + 1e-4).to(device), x.to(device), 1e-3, 1e-2, True), None, False))
        for device in ("cpu", DEVICE)
    )
    assert vars(on_device[0][1]) == pytest.approx(vars(on_cpu[0][1]))
