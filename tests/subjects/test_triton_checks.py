"""Checks of Triton kernels on the CPU, with no environment variable."""

import importlib
import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support import DTYPES, command, randn, run_one, write

import harness

triton = pytest.importorskip("triton")

FILE = Path(__file__).with_name("triton_kernels.py")
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(FILE.parent)
    kernels = importlib.import_module(FILE.stem)

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the harness pretends only where there is no GPU")


def check_rows(op, dtype=torch.float32, **keys):
    return harness.check(op, randn(3, 13, dtype=dtype), reference=kernels.row_sum_reference, backward=False, **keys)


def check_product(precision=None, dtype=torch.float32, **keys):
    a, b = randn(16, 16, dtype=dtype), randn(16, 16, dtype=dtype, seed=1)
    return harness.check(
        lambda a, b: kernels.product(a, b, precision), a, b, reference=torch.mm, backward=False, **keys
    )


def line_of(text):
    (line,) = (number for number, line in enumerate(FILE.read_text().split("\n"), 1) if text in line)
    return f"{FILE.name}:{line}"


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_a_kernel_that_was_imported_before_passes_and_says_that_it_was_interpreted(dtype):
    result = check_rows(kernels.row_sum, dtype)
    assert (result.status, result.interpreted) == ("passed", triton.__version__), str(result)
    assert f"interpreted on the CPU (Triton {triton.__version__})" in str(result)


def test_a_check_without_a_kernel_does_not_say_so():
    result = check_rows(kernels.row_sum_reference)
    assert (result.status, result.interpreted, result.notes) == ("passed", "", [])


def test_a_kernel_that_casts_to_fp32_cannot_be_its_own_reference_in_fp32():
    result = harness.check(kernels.row_sum, randn(3, 13), backward=False)
    assert result.status == "inconclusive"
    assert "rounds float64 to 32 bits" in result.reason


def test_triton_may_be_imported_in_the_middle_of_a_call():
    script = f"""
import sys, torch, harness
sys.path.append({str(FILE.parent)!r})
def op(x):
    import triton_kernels
    return triton_kernels.row_sum(x)
assert "triton" not in sys.modules
result = harness.check(op, torch.arange(15.0).view(3, 5).bfloat16(), reference=lambda x: x.sum(1), backward=False)
print(result.status, result.interpreted)
"""
    done = command(FILE.parent, sys.executable, "-c", script, TRITON_INTERPRET="0")
    assert done.stdout == f"passed {triton.__version__}\n", done.output


def test_an_untested_release_is_named_and_an_old_one_is_refused(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.2.0+git1")
    newer = check_rows(kernels.row_sum)
    assert newer.status == "passed"
    assert "has not been tested with 4.2.0+git1" in str(newer)
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    older = check_rows(kernels.row_sum)
    assert (older.status, older.interpreted) == ("skipped", "")
    assert "Triton 3.5.1 is too old" in older.reason


def test_a_kernel_that_sums_undefined_lanes_fails_unless_the_case_promises_zeros():
    result = check_rows(kernels.row_sum_without_other)
    assert result.status == "failed"
    assert f"the masked loads at {line_of('lanes < columns, OTHER')} have no `other`" in str(result)
    assert check_rows(kernels.row_sum_without_other, padding="zero").status == "passed"


def test_tf32_fails_in_fp32_unless_it_is_promised():
    result = check_product()
    assert result.status == "failed"
    assert f"TF32 at {line_of('tl.dot(')}" in str(result)
    others = [check_product(intermediates="tf32"), check_product("ieee"), check_product(dtype=torch.bfloat16)]
    assert [other.status for other in others] == ["passed"] * 3


def check_doubled(spoilt):
    return harness.check(lambda x: kernels.doubled(x, spoilt), randn(70), reference=lambda x: 2 * x, backward=False)


def test_every_config_of_an_autotuner_must_be_right_even_at_one_size():
    assert check_doubled(0).status == "passed"
    results = {block: check_doubled(block) for block in (16, 32, 64)}
    for block, result in results.items():
        assert result.status == "failed"
        assert f"tuned_doubling(BLOCK={block})" in str(result)
    assert sum("is wrong if the autotuner picks" in result.reason for result in results.values()) == 2
    assert kernels.tuned_doubling.cache == {}


@pytest.mark.parametrize("block", [16, 32, 64])
def test_only_a_static_assertion_excuses_a_config(block):
    result = check_doubled(-block)
    assert result.status == "error"
    assert f"tuned_doubling(BLOCK={block})" in str(result)


def test_the_failure_of_another_config_has_a_script_that_shows_it(tmp_path):
    block = next(block for block in (16, 32, 64) if "autotuner picks" in check_doubled(block).reason)
    case = (
        f"c: {{op: k.py:doubled, reference: k.py:twice, inputs: {{x: [70]}}, args: {{spoilt: {block}}}, backward: no}}"
    )
    write(tmp_path, {"c.yaml": case, "k.py": FILE.read_text() + "\ndef twice(x, spoilt): return 2 * x"})
    (result,) = harness.run(tmp_path, dtype="fp32", device="cpu", depth="quick", isolate=False, out=tmp_path / "out")
    assert (result.status, result.failures[0].probe) == ("failed", "other_configs")
    done = command(tmp_path, sys.executable, next(tmp_path.glob("out/failures/*/repro.py")))
    assert done.stderr.splitlines()[-1].startswith("AssertionError: got"), done.output


@without_gpu
def test_a_wrapper_that_insists_on_cuda_is_told_that_it_has_it():
    before = dict(vars(torch.Tensor)), torch.zeros, torch.cuda.device
    result = check_rows(kernels.row_sum_for_cuda, torch.bfloat16)
    assert result.status == "passed", str(result)
    assert "pretended to have it for is_cuda, Triton's driver, torch.cuda.device" in str(result)
    assert (dict(vars(torch.Tensor)), torch.zeros, torch.cuda.device) == before


def test_pretending_never_passes_a_subject_that_launches_no_kernel():
    result = check_rows(kernels.no_kernel_for_cuda)
    assert (result.status, result.kind) == ("error", "exception")
    assert "needs a GPU" in result.reason


@without_gpu
def test_a_mistake_behind_the_demand_for_cuda_is_the_one_shown():
    result = check_rows(kernels.mistake_for_cuda)
    assert result.status == "error"
    assert "its own mistake" in result.reason


@without_gpu
def test_a_fallback_to_torch_does_not_hide_the_kernel():
    right = check_rows(kernels.row_sum_with_fallback)
    assert (right.status, right.interpreted) == ("passed", triton.__version__)
    assert check_rows(lambda x: kernels.row_sum_with_fallback(x, 0.5)).status == "failed"


class Summing(torch.nn.Module):
    def forward(self, x):
        return kernels.row_sum_by_device_type(x)


@pytest.mark.parametrize(
    "op", [kernels.row_sum_by_device_type, partial(kernels.row_sum_by_device_type), torch.nn.Sequential(Summing())]
)
def test_a_kernel_that_cannot_be_reached_is_named(op):
    result = check_rows(op)
    assert (result.status, result.interpreted) == ("passed", "")
    assert "launched no Triton kernel on the CPU, though its code names _row_sum" in str(result)


@without_gpu
def test_a_candidate_may_ask_for_the_gpu_on_import_and_does_not_pass_on_its_fallback(tmp_path):
    model = "\nclass Model(torch.nn.Module):\n    def forward(self, x): return {}\n"
    reference = "import torch\ndef get_inputs(): return [torch.rand(3, 5)]" + model.format("x.sum(1)")
    asking = "DEVICE = triton.runtime.driver.active.get_active_torch_device()"
    write(tmp_path, {"r.py": reference, "c.py": FILE.read_text() + asking + model.format("row_sum_by_device_type(x)")})
    done = command(tmp_path, sys.executable, "-m", "harness", "compare", "r.py", "c.py", "--same-distribution")
    decision = json.loads(done.stdout)
    assert decision["verdict"] == "inconclusive", done.output
    assert "launched no Triton kernel" in decision["reason"]


@without_gpu
def test_a_function_that_was_kept_from_the_pretence_tells_the_truth_afterwards():
    with harness.interpret_triton(pretend_cuda=True):
        is_available = torch.cuda.is_available
        assert is_available()
    assert not is_available()


@without_gpu
def test_cuda_means_the_cpu_wherever_a_tensor_is_made_or_moved():
    with harness.interpret_triton(pretend_cuda=True):
        x = torch.eye(2, device="cuda")
        made = [torch.zeros_like(x, device="cuda"), x.new_ones(1, device="cuda:0"), torch.nn.Linear(1, 1).cuda().bias]
    assert [tensor.device.type for tensor in made] == ["cpu"] * 3


def test_a_default_device_still_works_after_its_first_use_under_the_pretence():
    torch.utils._device._device_constructors.cache_clear()
    with harness.interpret_triton(pretend_cuda=True), torch.device("meta"):
        assert torch.zeros(1).is_meta
    with torch.device("meta"):
        assert torch.zeros(1).is_meta


def test_a_wrapper_that_needs_the_compiled_kernel_is_skipped():
    result = check_rows(kernels.row_sum_after_warmup)
    assert result.status == "skipped"
    assert "a compiled kernel's n_regs" in result.reason


def test_inline_assembly_is_skipped_and_a_mistake_is_an_error_at_its_line():
    keys = {"reference": torch.clone, "backward": False}
    skipped = harness.check(kernels.with_assembly, randn(4), **keys)
    assert (skipped.status, skipped.kind) == ("skipped", "kernel")
    assert "inline assembly cannot be interpreted" in skipped.reason
    mistaken = harness.check(kernels.with_mistake, randn(4), **keys)
    assert mistaken.status == "error"
    assert "power of 2" in mistaken.reason
    assert "tl.arange(0, 3)" in mistaken.traceback


def test_sizes_that_would_take_too_long_are_left_out():
    keys = {"op": kernels.row_sum, "reference": kernels.row_sum_reference, "backward": False, "values": "normal"}
    result = run_one(depth="standard", inputs={"x": ["B", "D"]}, layouts="contiguous", **keys)
    assert result.status == "passed", str(result)
    assert (130 in result.sizes["B"], 4099 in result.sizes["B"], 4099 in result.sizes["D"]) == (True, False, True)
    assert "the longest values of B were left out" in str(result)


@without_gpu
def test_a_failure_of_a_case_file_has_a_script_that_shows_it(tmp_path):
    case = "c: {op: k.py:faulty_row_sum_for_cuda, reference: k.py:row_sum_reference, inputs: {x: [3, 5]}, backward: no}"
    write(tmp_path, {"c.yaml": case, "k.py": FILE.read_text()})
    (result,) = harness.run(tmp_path, dtype="fp32", device="cpu", depth="quick", isolate=False, out=tmp_path / "out")
    assert result.status == "failed"
    done = command(tmp_path, sys.executable, next(tmp_path.glob("out/failures/*/repro.py")))
    assert done.stderr.splitlines()[-1].startswith("AssertionError: got"), done.output
