"""Statuses, kinds of failure, tolerances, examples and known failures of an op's check."""

import math
import re

import pytest
import torch
from support import faults, output, run_all, run_one

import harness

X = {"x": ["B", "D"]}


def backward_by(gradient):
    """Doubles its input, with `gradient` as its backward."""

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, upstream):
            return gradient(upstream)

    return Double.apply


def writes_past_its_view(x):
    if x.stride(-1) == 2:
        x.detach().as_strided((1,), (1,), 1).zero_()
    return 2 * x


@pytest.mark.parametrize(
    ("op", "fault"),
    [
        (lambda x: (2 * x).float(), ("out", "dtype")),
        (lambda x: (2 * x)[None], ("out", "shape")),
        (lambda x: 2 * x.as_strided(x.shape, (x.shape[1], 1)) if x.stride(0) == 1 else 2 * x, ("out", "accuracy")),
        (lambda x: 2 * x.detach(), ("grad.x", "accuracy")),
        (backward_by(lambda upstream: None), ("grad.x", "accuracy")),
        (backward_by(lambda upstream: 2 * upstream.flip(0)), ("grad.x", "accuracy")),
        (backward_by(lambda g: 2 * (g.t().reshape(g.shape) if g.stride(0) == 1 else g)), ("grad.x", "accuracy")),
        (lambda x: (2 * x, x.data.zero_())[0], ("x", "mutation")),
        (lambda x: x.mul_(2), (None, "mutation")),
        (writes_past_its_view, ("x", "overwrite")),
        (lambda x: 2 * x + 0 / x.detach(), ("out", "nonfinite")),
    ],
)
def test_each_kind_of_fault_is_named(op, fault):
    result = run_one("bf16", depth="standard", op=op, reference=lambda x: 2 * x, inputs={"x": [7, 16]})
    assert result.status == "failed", result
    assert fault in faults(result)


def test_the_failure_message():
    def tail_lost(x):
        return (x[:128].float() if x.element_size() == 2 else x).sum(0).to(x.dtype)

    keys = {"inputs": X, "values": "positive", "backward": False}
    lines = str(run_one("bf16", op=tail_lost, reference=lambda x: x.sum(0), **keys)).splitlines()
    title, compared, how_far, catches, advice, worst, pattern = lines
    times = re.fullmatch(r"FAILED case\[bf16-cpu\]: out is off by (.+) times its tolerance in 1 of 5 samples", title)
    assert compared == "  It ran in bf16 on cpu, and was compared with its reference in float64 on 5 samples."
    assert worst.startswith("  worst   B=130 D=7, positive, contiguous, at [")
    got, want, allowed = map(float, re.search(r"got (.+), want (.+), allowed \+-(.+)", worst).groups())
    assert float(times[1]) == pytest.approx(abs(got - want) / allowed, rel=0.01)
    assert f"out is off by {abs(got - want):.3g}, where a correct kernel is off by at most {allowed} (" in how_far
    assert re.fullmatch(r"  This check catches a systematic error of 0\.\d+% in out\.", catches)
    assert advice.endswith("so the formula is right. Look for a value that is rounded or accumulated in bf16.")
    assert pattern == "  pattern fails only where B >= 130; always too small in magnitude"


def test_the_control_informs_and_never_decides():
    def wrong_in_fp32(x):
        return x.exp() * (1.5 if x.dtype == torch.float32 else 1)

    def absent_in_fp32(x):
        assert x.dtype != torch.float32
        return x.exp()

    result = run_one("fp16", op=wrong_in_fp32, inputs=X, values="positive", backward=False)
    out = output(result, "out")
    assert result.status == "passed"
    assert out.max_abs < 2e-3
    assert (out.control.max_abs, out.control.distance) == pytest.approx((math.e / 2, math.e / 2), abs=0.02)
    result = run_one("fp16", op=absent_in_fp32, inputs=X)
    assert result.status == "passed"
    assert result.notes[-1].startswith("it could not be run in fp32 too: AssertionError")
    assert "fails in fp32 too" in str(run_one("fp16", op=torch.sin, reference=torch.tanh, inputs=X))


@pytest.mark.parametrize(
    ("tolerance", "status"),
    [
        ("derived", "failed"),
        ("exact", "failed"),
        ({"rtol": 2e-3}, "passed"),
        ({"rtol": 5e-4, "atol": 1e-6}, "failed"),
        ({"atol": 0.05}, "passed"),
        ({"ulp": 2**15}, "passed"),
        ({"ulp": 100}, "failed"),
        ({"float32": {"rtol": 2e-3}, "bf16": "exact"}, "passed"),
        ({"bf16": {"rtol": 2e-3}}, "failed"),
        ({"rtol": 1}, "inconclusive"),
        ({"atol": 100}, "inconclusive"),
    ],
)
def test_explicit_tolerances(tolerance, status):
    assert run_one(op=lambda x: x * 1.001, reference=torch.clone, inputs=X, tolerance=tolerance).status == status


def test_exact_data_movement_keeps_the_sign_of_zero():
    keys = {"reference": torch.clone, "inputs": X, "values": "zeros", "tolerance": "exact"}
    assert run_one(op=torch.clone, **keys).status == "passed"
    assert faults(run_one(op=lambda x: x + 0, **keys)) == {("out", "accuracy")}


def test_outputs_may_be_named_nested_and_of_their_own_dtype():
    def op(x):
        return {"parts": [x * 2, x.argmax(-1)], "total": x.float().sum()}

    def reference(x):
        return {"parts": [x * 2, x.argmax(-1)], "total": x.sum()}

    result = run_one("bf16", op=op, reference=reference, inputs=X, outputs={"total": {"dtype": "fp32"}})
    assert result.status == "passed", result
    assert [(o.name, o.dtype) for o in result.outputs] == [
        *(("parts.0", "bf16"), ("parts.1", "int64"), ("total", "fp32"), ("grad.x", "bf16"))
    ]
    assert ("out.1", "shape") in faults(run_one(op=lambda x: (x,), reference=lambda x: (x, x), inputs=X))
    assert faults(run_one(op=lambda x: x.argmin(-1), reference=lambda x: x.argmax(-1), inputs=X)) == {
        ("out", "accuracy")
    }
    assert "did you mean 'total'" in run_one(op=reference, inputs=X, outputs={"totl": {}}).reason


def test_tied_indices_may_not_repeat():
    def first_twice(x):
        return x.argmax(-1, keepdim=True).expand(-1, 2)

    keys = {"reference": lambda x: x.topk(2).indices, "inputs": X, "values": "constant"}
    assert run_one(op=first_twice, outputs={"out": {"indexes": "x"}}, **keys).status == "failed"


def test_an_in_place_op_may_have_a_pure_reference():
    def op(x, y):
        x.mul_(y)

    keys = {"inputs": {"x": ["N"], "y": ["N"]}, "mutates": "x"}
    result = run_one(op=op, reference=torch.mul, **keys)
    assert (result.status, [o.name for o in result.outputs]) == ("passed", ["x", "grad.x", "grad.y"])
    assert run_one(op=torch.Tensor.mul_, reference=torch.mul, **keys).status == "passed"
    assert ("x", "accuracy") in faults(run_one(op=op, reference=torch.add, **keys))


def test_the_reference_gets_the_cases_arguments_and_the_tested_dtype():
    def reference(x, scale, dtype):
        return x * scale + torch.finfo(dtype).eps

    def op(x, scale, fast=False):
        return (x.float() * scale + torch.finfo(x.dtype).eps).to(x.dtype)

    variants = {"same": {"fast": True}, "other": {"scale": 3}}
    results = run_all("bf16", op=op, reference=reference, inputs=X, args={"scale": 2}, variants=variants)
    assert [result.status for result in results] == ["passed", "failed"]


@pytest.mark.parametrize(
    ("op", "example", "status"),
    [
        (torch.exp, {"expect": [1.10517, 2.71828], "rtol": 1e-5}, "passed"),
        (torch.exp, {"expect": [1.10517, 2.71828], "rtol": 1e-8}, "failed"),
        (torch.exp, {"expect": [1.10517], "rtol": 1e-5}, "failed"),
        (torch.exp, {"expect": {"grad.x": [1.10517, 2.71828]}, "rtol": 1e-5}, "passed"),
        (torch.exp, {"expect": {"grad.x": [1.10517, 2.71828]}, "upstream": [1, 2], "rtol": 1e-5}, "failed"),
        (torch.exp2, {"expect": [1.10517, 2.71828], "rtol": 1e-5}, "failed"),
        (torch.exp, {"raises": "ValueError"}, "failed"),
        (lambda x: x[2], {"raises": "LookupError", "match": "out of bounds"}, "passed"),
        (lambda x: x[2], {"raises": "ValueError"}, "failed"),
    ],
)
def test_examples_bind_the_subject_and_the_reference(op, example, status):
    result = run_one("bf16", op=op, reference=torch.exp, examples=[{"inputs": {"x": [0.1, 1]}, **example}])
    assert result.status == status, result
    assert {failure.kind for failure in result.failures} <= {"example"}


def wrong_when_long(x):
    return x * (1.001 if len(x) > 100 else 1)


@pytest.mark.parametrize(
    ("narrowing", "status"),
    [
        ({}, "known"),
        (
            {"dtype": "fp32", "device": "cpu", "backend": "eager", "comparison": "precision", "kind": "accuracy"},
            "known",
        ),
        ({"where": "N >= 130", "output": "out", "max_ratio": 1e6, "torch": ">=2.11", "layout": "contiguous"}, "known"),
        ({"cpu_capability": torch.backends.cpu.get_cpu_capability().lower()}, "known"),
        ({"dtype": "bf16"}, "failed"),
        ({"device": "cuda"}, "failed"),
        ({"comparison": "device"}, "failed"),
        ({"kind": "nonfinite"}, "failed"),
        ({"where": "N < 130"}, "failed"),
        ({"values": "normal"}, "failed"),
        ({"layout": "transposed"}, "failed"),
        ({"output": "grad"}, "failed"),
        ({"max_ratio": 2}, "failed"),
        ({"torch": "<2.11"}, "failed"),
        ({"cpu_capability": "z vector"}, "failed"),
    ],
)
def test_a_known_entry_accepts_only_what_it_names(narrowing, status):
    keys = {"inputs": {"x": ["N"]}, "backward": False, "known": [{"reason": "why", **narrowing}]}
    assert run_one(op=wrong_when_long, reference=lambda x: x * 1, **keys).status == status


def test_an_entry_is_stale_when_all_samples_in_its_scope_pass():
    def statuses(strict, depth="standard", **narrowing):
        case = harness.Case(
            name="c",
            op=torch.clone,
            inputs={"x": ["N"]},
            values="normal",
            layouts="contiguous",
            variants={"right": {}, "wrong": {"op": wrong_when_long}},
            known=[{"reason": "real", "variant": "wrong"}, {"reason": "old", **narrowing}],
        )
        results = harness.run(case, dtype="fp32", device="cpu", depth=depth, strict=strict)
        return [(result.status, "stale" in str(result)) for result in results]

    assert statuses(False, variant="right") == [("passed", True), ("known", False)]
    assert statuses(True, variant="right") == [("failed", True), ("known", False)]
    assert statuses(True, variant="right", intermittent=True) == [("passed", False), ("known", False)]
    assert statuses(True) == statuses(True, where="N > 10000") == [("passed", False), ("known", False)]
    # A quick run lacks most triggers.
    assert statuses(True, "quick", variant="right") == [("passed", False), ("known", False)]


def test_errors_say_who_failed():
    def broken(x):
        raise ValueError("no luck")

    subject = run_one(op=broken, inputs=X, known=[{"reason": "names no kind"}])
    assert (subject.status, subject.kind) == ("error", "exception")
    assert subject.reason == "the subject raised ValueError: no luck (on B=7 D=7, normal, contiguous)"
    assert "in broken" in subject.traceback
    assert run_one(op=torch.abs, reference=broken, inputs=X).reason.startswith("the reference raised ValueError")
    assert "did you mean 'gelu'" in run_one(op="torch.nn.functional.gleu", inputs=X).reason
    assert "has no gradient" in run_one(op=torch.exp, reference=lambda x: x.detach().exp(), inputs=X).reason
    assert run_one(op=lambda x: exit(0), inputs=X).status == "error"
    assert run_one(op=broken, inputs=X, known=[{"reason": "why", "kind": "exception"}]).status == "known"


def test_what_is_missing_is_skipped_with_its_reason():
    def lacks_kernel(x):
        raise RuntimeError("\"some_op\" not implemented for 'Half'")

    def unfinished(x):
        raise NotImplementedError("to do")

    assert run_one("fp16", op=lacks_kernel, inputs=X).status == "skipped"
    assert run_one("fp32", op=lacks_kernel, inputs=X).status == "error"
    assert run_one("fp16", op=lambda x: lacks_kernel(x) if len(x) > 7 else x, inputs=X).status == "inconclusive"
    assert run_one("fp16", op=unfinished, inputs=X).status == "error"
    assert "no_such_module" in run_one(op="no_such_module.f", requires="no_such_module", inputs=X).reason
    assert {(r.status, r.reason) for r in run_all(device="ipu", op=torch.abs, inputs=X)} == {
        ("skipped", "device ipu is not available")
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"op": torch.exp, "inputs": {"x": [0, 3]}},
        {"op": lambda x: None, "inputs": X},
        {"op": torch.exp, "inputs": X, "dtype": "fp64"},
    ],
)
def test_a_check_that_could_not_fail_does_not_pass(keys):
    assert run_one(**keys).status == "inconclusive"


def test_a_module_in_training_mode_with_a_module_as_its_reference():
    class UnbiasedBatchNorm(torch.nn.BatchNorm1d):
        def forward(self, x):
            return (x - x.mean(0)) / (x.var(0) + self.eps).sqrt() * self.weight + self.bias

    keys = {"init": ["$D"], "train": True, "inputs": X, "reference": torch.nn.BatchNorm1d}
    assert run_one(module=torch.nn.BatchNorm1d, **keys).status == "passed"
    assert ("grad.weight", "accuracy") in faults(run_one(module=UnbiasedBatchNorm, **keys))


def test_an_op_that_is_its_own_reference_says_what_that_cannot_see():
    result = run_one(op=backward_by(lambda upstream: 3 * upstream), inputs=X)
    assert "cannot see a wrong formula or backward" in str(result)
    assert harness.check(torch.exp, torch.ones(9).double()).status == "inconclusive"


def test_mistakes_that_show_only_at_run_time_are_the_cases():
    outer = run_one(op=torch.mul, inputs={"x": [100_000, 1], "y": [1, 100_000]})
    assert (outer.status, outer.kind, outer.samples) == ("error", "case", 0)
    assert "--max-memory raises the limit" in outer.reason
    assert run_one(op="torch.epx", inputs=X).reason == "case.op: torch: unknown name 'epx'; did you mean 'exp'?"
    assert "nothing uses the sweep's scale" in str(run_one(op=torch.abs, inputs=X, sweep={"scale": [1, 2]}))


def test_a_nonfinite_failure_has_no_finite_figures():
    out = output(run_one(op=lambda x: x / 0, reference=lambda x: x * 1, inputs=X), "out")
    assert {out.ratio, out.max_abs, out.max_ulp, out.rtol} == {math.inf}


def test_one_subjects_settings_do_not_reach_the_next_check():
    def flushes(x):
        torch.set_flush_denormal(True)
        return x * 2

    run_one(op=flushes, reference=lambda x: x * 2, inputs=X)
    assert torch.tensor(1e-40).mul(2).item() > 0


def test_a_kernel_without_a_backward_is_told_so():
    x = torch.linspace(-2, 2, 64).bfloat16()
    result = harness.check(lambda x: x.detach().tanh(), x, reference=torch.tanh)
    assert (result.status, result.reason) == ("failed", "grad.x is missing, since the subject has no backward")
    assert "backward=False" in str(result)
    assert "wrong formula" not in str(result)
