"""The case format on real ops, and planted faults beside their correct twins. Both run from YAML alone."""

from pathlib import Path

import pytest

from harness.checks.cases import run_case
from harness.checks.op.cache import ReferenceCache
from harness.plan.execution import Execution
from harness.plan.planning import plan
from harness.results.result import Result
from harness.spec.load import load
from harness.spec.options import Options

HERE = Path(__file__).parent
CACHE = ReferenceCache()


def checks(folder, depth):
    options = Options(device=("cpu",), depth=depth)
    found = [check for case in load([HERE / folder], options.max_memory) for check in plan(case, options)]
    return pytest.mark.parametrize("check", found, ids=[check.id for check in found])


def run(check):
    return run_case(check, Execution(threads=1), CACHE)


class Caught(KeyboardInterrupt):
    """Nothing in a check catches this."""


def run_to_first_failure(check):
    def listener(news):
        if isinstance(news, Result) and news.status == "failed":
            raise Caught(news)

    try:
        return run_case(check, Execution(threads=1, listener=listener), CACHE)
    except Caught as caught:
        return caught.args[0]


OUTPUTS = {
    "grouped_conv2d": ["out", "grad.x", "grad.w", "grad.b"],
    "layer_norm": ["out", "grad.x", "grad.w", "grad.b"],
    "cross_entropy": ["out", "grad.logits"],
    "masked_attention": ["out", "grad.q", "grad.k", "grad.v"],
    "embedding": ["out", "grad.weight"],
    "topk": ["values", "indices", "grad.x"],
    "in_place": ["out", "x", "grad.x", "grad.a", "grad.b"],
    "linear_module": ["out", "grad.x", "grad.weight", "grad.bias"],
}


@checks("formats", "quick")
def test_the_format_expresses_real_ops(check):
    result = run(check)
    if check.variant == "wrong":
        assert result.status == "failed", result
    else:
        assert result.status in (("passed",) if check.dtype == "fp32" else ("passed", "known")), result
    assert [output.name for output in result.outputs] == OUTPUTS[check.case.name]


@checks("planted_optimizers", "standard")
def test_a_planted_optimizer_fault_fails_and_its_twin_passes(check):
    """Model-written and model-labelled, without sight of the harness's source."""
    result = run_to_first_failure(check)
    assert result.status == ("passed" if check.variant.startswith("ok_") else "failed"), result


@checks("planted", "standard")
def test_a_planted_fault_fails_and_its_twin_passes(check):
    """The subjects and their labels are model-written, without sight of the harness's source."""
    suffix = check.variant.rpartition("_")[2]
    only_in = {"16bit": ("fp16", "bf16"), "fp16": ("fp16",), "bf16": ("bf16",), "fp32": ("fp32",)}.get(suffix)
    if only_in and check.dtype not in only_in:
        pytest.skip("the fault is not labelled for this dtype")
    result = run(check) if check.variant.startswith("ok_") else run_to_first_failure(check)
    if check.id == "planted_weight_norm[ok_low-fp16-cpu]" and result.status == "failed":
        assert [(f.output, f.sample["values"], f.ratio < 1.5) for f in result.failures] == [("grad.v", "tiny", True)]
        pytest.xfail(
            "a false alarm: it divides a subnormal gradient by a small norm, in another order than the reference"
        )
    assert result.status == ("passed" if check.variant.startswith("ok_") else "failed"), result
