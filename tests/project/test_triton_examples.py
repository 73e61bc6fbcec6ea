"""A quick part of the examples for Liger and flash-linear-attention, and the how-to page."""

import pytest
from support import ROOT, faults

import harness
from harness.spec.load import load
from harness.spec.options import Options

triton = pytest.importorskip("triton")

CASES = {case.name: case for case in load([ROOT / "examples/liger", ROOT / "examples/fla"], Options.max_memory)}


def run(name, dtype):
    pytest.importorskip(CASES[name].requires[0])
    (result,) = harness.run(CASES[name], dtype=dtype, device="cpu", depth="quick", isolate=False)
    assert result.interpreted == triton.__version__
    return result


@pytest.mark.parametrize(
    "name", ["liger_rms_norm", "liger_swiglu", "liger_dynamic_tanh", "fla_recurrent_hgrn", "fla_chunk_simple_gla"]
)
def test_a_right_kernel_passes_in_bf16(name):
    result = run(name, "bf16")
    assert result.status == "passed", str(result)


@pytest.mark.parametrize(
    ("name", "dtype", "output"),
    [("liger_cross_entropy", "fp32", "grad.logits"), ("liger_total_variation", "bf16", "out")],
)
def test_a_real_fault_is_found_and_nothing_else(name, dtype, output):
    result = run(name, dtype)
    assert (result.status, faults(result)) == ("known", {(output, "accuracy")}), str(result)


def test_the_examples_have_no_tolerance_and_no_wrapper_and_the_manual_lists_them():
    manual, findings = ((ROOT / "docs" / page).read_text() for page in ("libraries.md", "findings.md"))
    for name, case in CASES.items():
        assert case.op.startswith(("liger_kernel.", "fla.")), name
        assert "tolerance" not in case.model_fields_set, name
        assert f"`{name}`" in manual
        assert not case.known or f"`{name}`" in findings
