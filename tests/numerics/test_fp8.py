"""fp8 as the format of inputs and outputs."""

import math

import numpy as np
import pytest
import torch
from support import faults, output, randn, run_one

import harness
from harness.numerics.formats import Format

FORMATS = {"e4m3fn": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
each_format = pytest.mark.parametrize(("name", "dtype"), FORMATS.items())


def every_value(dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    return values[values.isfinite()].unique()


def cast(op, name, dtype="fp32", **keys):
    keys = {"reference": torch.clone, "inputs": {"x": ["N"]}, "outputs": {"out": {"dtype": name}}, **keys}
    return run_one(dtype, op=op, depth="full", sweep={"N": [130]}, backward=False, **keys)


@each_format
def test_rounding_is_torchs_at_every_value_and_every_tie(name, dtype):
    values = every_value(dtype)
    middles = (values[1:] + values[:-1]) / 2
    points = torch.cat([values, middles, middles * (1 + 2**-20), middles * (1 - 2**-20)])
    assert np.array_equal(Format.of(dtype).round(points.numpy()), points.float().to(dtype).double().numpy())


@each_format
def test_only_the_nearest_value_passes(name, dtype):
    values = every_value(dtype)
    x = (0.7 * values[:-1] + 0.3 * values[1:]).float()
    keys = {"reference": torch.clone, "outputs": {"out": {"dtype": name}}, "backward": False}
    assert harness.check(lambda x: values[:-1].to(dtype), x, **keys).status == "passed"
    for at in range(0, len(x), 5):
        wrong = torch.where(torch.arange(len(x)) == at, values[1:], values[:-1]).to(dtype)
        assert [f.index for f in harness.check(lambda x, y=wrong: y, x, **keys).failures] == [[at]]


@each_format
@pytest.mark.parametrize("tolerance", ["derived", "exact"])
def test_an_overflow_may_saturate_or_not_but_must_not_wrap(name, dtype, tolerance):
    fmt = Format.of(dtype)

    def overflowing_to(value):
        def op(x):
            over = torch.from_numpy(np.isinf(fmt.round(x.double().numpy())))
            limited = torch.where(over, x.sign() * value, x.clamp(-fmt.max, fmt.max))
            return limited.to(dtype)

        return cast(op, name, tolerance=tolerance).status

    assert overflowing_to(fmt.max) == overflowing_to(math.inf if fmt.has_infinity else math.nan) == "passed"
    assert overflowing_to(0) == overflowing_to(-fmt.max) == "failed"
    assert not fmt.has_infinity or overflowing_to(math.nan) == "failed"


@each_format
def test_planted_casts_fail(name, dtype):
    tiny, cut = torch.finfo(dtype).tiny, 20 if name == "e4m3fn" else 21
    assert cast(lambda x: x.to(dtype), name).status == "passed"
    assert cast(lambda x: (x.view(torch.int32) >> cut << cut).view(torch.float32).to(dtype), name).status == "failed"
    assert cast(lambda x: (x * (x.abs() >= tiny)).to(dtype), name).status == "failed"
    assert cast(lambda x: x.bfloat16().to(dtype), name).status == "failed"
    assert cast(lambda x: x.to(torch.float16), name).kind == "dtype"


@each_format
def test_inputs_are_finite_values_of_the_format_in_every_layout(name, dtype):
    seen = []

    def op(x, scale):
        seen.append(x)
        return x.to(scale.dtype) * scale

    inputs = {"x": {"shape": ["B", 9], "dtype": name}, "scale": []}
    result = run_one("bf16", op=op, reference=torch.mul, inputs=inputs, depth="standard")
    assert (result.status, [summary.name for summary in result.outputs]) == ("passed", ["out", "grad.scale"])
    assert all(x.dtype == dtype and x.float().isfinite().all() for x in seen)
    assert not all(x.is_contiguous() for x in seen)


def test_a_cast_to_fp8_in_a_reference_is_a_part_of_the_op():
    def fake_quantise(x, to=torch.float8_e4m3fn):
        return (x * 3).clamp(-448, 448).to(to).to(x.dtype) / 3

    keys = {"reference": fake_quantise, "inputs": {"x": ["N"]}, "depth": "standard"}
    result = run_one(op=fake_quantise, **keys)
    assert (result.status, result.notes) == ("passed", [])
    assert run_one(op=torch.clone, **keys).status == "failed"
    assert run_one(op=lambda x: fake_quantise(x, torch.float8_e5m2), **keys).status == "failed"


def test_a_scaled_matmul_with_a_planted_fault_fails():
    a, b = (randn(16, 64, seed=seed).to(torch.float8_e4m3fn) for seed in (0, 1))

    def check(op):
        keys = {"reference": lambda a, b, s: a @ b.t() * s, "outputs": {"out": {"dtype": "bf16"}}, "backward": False}
        return harness.check(op, a, b, torch.tensor(0.3), **keys)

    result = check(lambda a, b, s: torch._scaled_mm(a, b.t(), s, torch.ones(()), out_dtype=torch.bfloat16))
    assert (result.status, result.dtype, output(result, "out").dtype) == ("passed", "e4m3fn", "bf16")
    scaled_in_fp8 = check(lambda a, b, s: ((a.float() * s).to(a.dtype).float() @ b.float().t()).bfloat16())
    assert faults(scaled_in_fp8) == {("out", "accuracy")}


def test_the_format_must_be_named_and_a_missing_kernel_is_a_skip():
    with pytest.raises(harness.CaseError, match="e4m3fn or e5m2"):
        harness.Case(name="c", op=torch.abs, inputs={"x": {"shape": [3], "dtype": "fp8"}})
    result = run_one("torch.float8_e5m2", op=torch.exp, inputs={"x": [3]})
    assert (result.id, result.status, result.kind) == ("case[e5m2-cpu]", "skipped", "kernel")
