"""What a GPU needs of the harness. The lazy device stands in, with a mock of a module such as `torch.cuda`."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch
from support import command, randn, run_all, run_one, write

import harness
from harness.plan.planning import plan
from harness.runner.runner import Runner
from harness.runner.tasks import RunTask
from harness.spec.options import Options
from harness.subjects import devices

X = {"inputs": {"x": [3]}, "values": "normal", "layouts": "contiguous"}


@pytest.fixture
def gpus(monkeypatch):
    """Three devices, and a log of what is done with them."""
    module = SimpleNamespace(log=[], index=0, is_available=lambda: True, device_count=lambda: 3)
    module.current_device = lambda: module.index
    module.set_device = lambda index: setattr(module, "index", index)
    module.synchronize = lambda: module.log.append("synchronize")

    @contextlib.contextmanager
    def nvtx_range(label):
        module.log.append(f"push {label}")
        yield
        module.log.append(f"pop {label}")

    module.nvtx = SimpleNamespace(range=nvtx_range)
    monkeypatch.setattr(torch, "lazy", module, raising=False)
    return module


def test_the_subject_runs_between_two_synchronisations_in_an_nvtx_range(gpus):
    def op(x):
        gpus.log.append("subject")
        return x * 2

    def reference(x):
        gpus.log.append("reference")
        return x * 2

    run_all(device="lazy", op=op, reference=reference, backward=False, **X)
    start = gpus.log.index("subject") - 2
    assert gpus.log[start : start + 8] == [
        *("push case[fp32-lazy] subject", "synchronize", "subject", "synchronize", "pop case[fp32-lazy] subject"),
        *("push case[fp32-lazy] reference", "reference", "pop case[fp32-lazy] reference"),
    ]


@pytest.mark.usefixtures("two_calls_a_sample")
def test_workers_take_the_devices_in_turn(gpus):
    seen = []
    case = harness.Case(name="c", op=lambda x: seen.append(gpus.index) or x * 2, reference=lambda x: x * 2, **X)
    options = Options(device=("lazy",), dtype=("fp32",))
    for worker in range(5):
        assert Runner(options, worker).run(RunTask(plan(case, options)[0])).result.status == "passed"
    assert seen[::2] == [0, 1, 2, 0, 1]
    assert gpus.index == 0
    with devices.selected("lazy:2", worker=1):
        assert gpus.index == 2


def test_a_device_that_is_there_and_does_not_work_is_an_error(gpus):
    def busy():
        raise RuntimeError("CUDA error: all devices are busy")

    gpus.synchronize = busy
    results = run_all(device="lazy", op=torch.abs, **X)
    assert [result.status for result in results] == ["error", "error"]
    assert "all devices are busy" in results[0].reason


ASSERTING = """
    import os, torch

    spent = []

    def double(x):
        return x * 2

    def fine(x):
        if spent:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return x * 2

    def asserts(x):
        spent.append(True)
        return fine(x)

    def asserts_in_fp32(x):
        return asserts(x) if x.dtype == torch.float32 else fine(x)
"""


def test_after_a_device_side_assert_later_checks_run_in_a_fresh_process(tmp_path):
    cases = """
        c:
          reference: k.py:double
          inputs: {x: [3]}
          variants: {asserts: {op: k.py:asserts}, control: {op: k.py:asserts_in_fp32}, fine: {op: k.py:fine}}
          known: [{kind: exception, reason: accepting it must not let the check go on in a spent process}]
    """
    write(tmp_path, {"k.py": ASSERTING, "c.yaml": cases})
    asserts, control, fine = harness.run(tmp_path, dtype="bf16", device="cpu", depth="quick")
    assert (asserts.status, control.status, fine.status) == ("error", "passed", "passed")
    assert control.notes == ["the run in fp32 crashed (it left the device unusable)"]


def test_a_kernel_that_is_only_for_the_device_is_not_compared_with_the_cpu():
    def only_there(x):
        assert x.device.type == "lazy", "x must be on the device"
        return x * 2

    keys = {"name": "c", "op": only_there, "reference": lambda x: x * 2, **X}
    precision, comparison = harness.run(harness.Case(devices="lazy", **keys), dtype="fp32")
    assert (precision.status, comparison.status) == ("passed", "skipped")
    assert "does not run on the CPU" in comparison.reason
    _, comparison = harness.run(harness.Case(**keys), dtype="fp32", device="lazy")
    assert comparison.status == "error"
    assert "write devices: [lazy]" in str(comparison)


def test_a_known_fault_of_the_cpu_covers_the_comparison_and_not_the_device():
    def statuses(faulty):
        keys = {"reference": lambda x: x * 2, "known": [{"device": "cpu", "reason": "the CPU kernel is wrong"}], **X}
        return [r.status for r in run_all(device="lazy", op=lambda x: x * (2 + (x.device.type == faulty)), **keys)]

    assert statuses("cpu") == ["passed", "known"]
    assert statuses("lazy")[0] == "failed"


def switches():
    """Through torch's older interface and its newer one. The older one raises if they disagree."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    (tf32,) = {
        matmul.allow_tf32,
        cudnn.allow_tf32,
        matmul.fp32_precision == "tf32",
        cudnn.conv.fp32_precision == "tf32",
    }
    assert torch.get_float32_matmul_precision() == ("high" if tf32 else "highest")
    (low,) = {matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction}
    return {"tf32"} if tf32 and not low else {"low"} if low and not tf32 else {"tf32", "low"} if low else set()


@pytest.mark.parametrize(
    ("promise", "forward", "backward"),
    [
        ({}, set(), set()),
        ("tf32", {"tf32"}, {"tf32"}),
        ("low", {"low"}, {"low"}),
        ({"backward": "tf32"}, set(), {"tf32"}),
    ],
)
@pytest.mark.usefixtures("two_calls_a_sample")
def test_shortcuts_are_on_only_where_they_are_promised(promise, forward, backward):
    seen = []

    def op(x):
        seen.append(switches())
        x.register_hook(lambda grad: seen.append(switches()))
        return x * 2

    assert run_one(op=op, reference=lambda x: x * 2, intermediates=promise, **X).status == "passed"
    assert seen == [forward, backward] * 2


def test_a_result_records_the_shortcuts_that_it_ran_with():
    assert run_all(device="lazy", op=torch.abs, **X)[0].flags == {}
    result = run_all(device="lazy", op=torch.abs, intermediates="tf32", **X)[0]
    assert result.flags["cuda.matmul.fp32_precision"] == "tf32"


RESTORING = """
import torch, harness
b = torch.backends
reads = '''b.cuda.matmul.allow_tf32 b.cudnn.allow_tf32 torch.get_float32_matmul_precision() b.fp32_precision
b.cuda.matmul.fp32_precision b.cudnn.conv.fp32_precision b.cudnn.rnn.fp32_precision b.mkldnn.matmul.fp32_precision
b.mkldnn.conv.fp32_precision b.cuda.matmul.allow_fp16_reduced_precision_reduction b.cuda.matmul.allow_fp16_accumulation
b.cuda.matmul.allow_fp16_reduced_precision_reduction_split_k'''.split()

def read(text):
    try:
        return eval(text)
    except RuntimeError:
        return "raises"

for change in [
    "pass",
    "b.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)",
    "b.cuda.matmul.allow_fp16_accumulation = True",
    "b.cuda.matmul.fp32_precision = 'tf32'; b.cudnn.conv.fp32_precision = 'ieee'",
    "b.cuda.matmul.allow_tf32 = True; b.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest'); b.fp32_precision = 'tf32'",
    "b.disable_global_flags()",
]:
    exec(change)
    before = list(map(read, reads))
    for promise in ("fp32", "tf32"):
        harness.assert_accurate(torch.mm, torch.randn(64, 64), torch.randn(64, 64), intermediates=promise)
        assert list(map(read, reads)) == before, (change, before, list(map(read, reads)))
"""


def test_the_callers_switches_are_restored_however_they_were_set(tmp_path):
    done = command(tmp_path, sys.executable, "-c", RESTORING)
    assert done.returncode == 0, done.output


def test_a_callers_autocast_does_not_reach_the_subject():
    with torch.autocast("cpu", torch.bfloat16):
        assert harness.check(torch.mm, randn(8, 8), randn(8, 8)).status == "passed"
        assert torch.is_autocast_enabled("cpu")


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@needs_cuda
def test_cuda_work_on_another_stream_is_waited_for():
    def slow(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            return x * 2

    assert harness.check(slow, randn(9).cuda(), reference=lambda x: x * 2, backward=False).status == "passed"


@needs_cuda
def test_cuda_memory_is_poisoned():
    assert harness.check(torch.empty_like, torch.zeros(9).cuda(), reference=torch.zeros_like).kind == "nonfinite"


@needs_cuda
def test_cuda_recovers_from_a_real_assert(tmp_path):
    cases = "a: {op: k.py:op, reference: torch.abs, inputs: {x: [3]}}\nb: {op: torch.abs, inputs: {x: [3]}}"
    write(tmp_path, {"k.py": "import torch\ndef op(x): return x[torch.full((3,), 99).cuda()]", "c.yaml": cases})
    results = harness.run(tmp_path, dtype="fp32", device="cuda")
    assert [result.status for result in results] == ["error", "error", "passed", "passed"]


FIRST_ATTENTION = """
import torch, harness
def op(x):
    # As torch does at its first attention on a Hopper GPU.
    torch._C._set_sdp_priority_order([3, 1, 2, 0, 4])
    return x.tanh()
result = harness.check(op, torch.randn(9), reference=torch.tanh)
assert (result.status, result.notes) == ("passed", []), result
assert torch._C._get_sdp_priority_order() == [3, 1, 2, 0, 4]
"""


def test_the_order_that_torch_chooses_for_its_attention_kernels_outlasts_the_check(tmp_path):
    done = command(tmp_path, sys.executable, "-c", FIRST_ATTENTION)
    assert done.returncode == 0, done.output
