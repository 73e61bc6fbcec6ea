"""Every 8-bit format of torch, against each of its values."""

import math

import numpy as np
import pytest
import torch
from support import faults, randn

import harness
from harness.numerics.formats import Format, rounded_tensor
from harness.oracle.expectation import Expectation
from harness.spec.parts import Tolerance
from harness.verdict.judge import judge

SIGNED = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
each_format = pytest.mark.parametrize("dtype", [*SIGNED, torch.float8_e8m0fnu], ids=str)


def every_code(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype).double().numpy()


def finite_values(dtype):
    codes = every_code(dtype)
    return np.unique(codes[np.isfinite(codes)])


def check_cast(op, x, **keys):
    return harness.check(op, x, backward=False, **keys)


def test_every_float_dtype_of_torch_has_a_format():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype) and value.is_floating_point}
    assert all(0 < fmt.tiny <= 1 < fmt.max and 0 < fmt.eps <= 1 for fmt in map(Format.of, dtypes))


@each_format
def test_the_constants_are_those_of_the_values(dtype):
    fmt, codes, values = Format.of(dtype), every_code(dtype), finite_values(dtype)
    assert (fmt.eps, fmt.max) == (values[values > 1][0] - 1, values[-1])
    assert values[values > 0][0] == fmt.tiny * fmt.eps
    assert fmt.has_infinity == np.isinf(codes).any()
    assert fmt.has_negative_zero == np.signbit(codes[codes == 0]).any()
    assert fmt.is_scale == (values[0] > 0)


@each_format
def test_an_ulp_is_the_gap_to_the_next_larger_value(dtype):
    values = finite_values(dtype)
    sizes = values[values >= 0]
    for points in (sizes[:-1], -sizes[:-1], (sizes[:-1] + sizes[1:]) / 2):
        assert np.array_equal(Format.of(dtype).ulp(points), np.diff(sizes))


@each_format
def test_rounding_picks_the_nearer_value_and_breaks_ties_as_torch_does(dtype):
    fmt, values = Format.of(dtype), finite_values(dtype)
    middles, hair = (values[:-1] + values[1:]) / 2, np.diff(values) * 2.0**-30
    assert np.array_equal(fmt.round(values), values)
    assert np.array_equal(fmt.round(middles - hair), values[:-1])
    assert np.array_equal(fmt.round(middles + hair), values[1:])
    points = np.concatenate([middles, [0.0, -0.0, -1e-45, -1.0]])
    by_torch = torch.from_numpy(points).to(dtype)
    assert fmt.round(points).tobytes() == by_torch.double().numpy().tobytes()
    assert torch.equal(rounded_tensor(points, dtype).view(torch.uint8), by_torch.view(torch.uint8))
    assert fmt.round(np.array([fmt.top, math.inf])).tolist() == [math.inf] * 2


@each_format
@pytest.mark.parametrize("tolerance", ["derived", "exact"])
def test_a_cast_passes_against_itself_and_not_against_the_identity(dtype, tolerance):
    x = torch.cat([randn(500) * 5, torch.tensor([0.0, -0.0, -1e-20])])
    for reference in (lambda x: x.to(dtype), torch.clone):
        result = check_cast(lambda x: x.to(dtype).float(), x, reference=reference, tolerance=tolerance)
        assert result.status == ("failed" if reference is torch.clone else "passed"), result


@each_format
@pytest.mark.parametrize("tolerance", ["derived", "exact"])
def test_only_the_nearest_value_passes_as_an_output(dtype, tolerance):
    values = torch.from_numpy(finite_values(dtype))
    x = torch.cat([0.7 * values[:-1] + 0.3 * values[1:], torch.tensor([0.0, -0.0, -1e-20])])
    expected = Expectation(lambda inputs: {"out": inputs["x"].clone()}, {"x": x}, torch.float32)

    def misses(y):
        return judge(y, "out", expected, Tolerance.model_validate(tolerance), "fp32").misses

    nearest = rounded_tensor(x.numpy(), dtype)
    assert not misses(nearest)
    for at in range(len(values) - 1):
        wrong = nearest.double()
        wrong[at] = values[at + 1]
        assert [miss.index for miss in misses(wrong.to(dtype))] == [[at]]


@pytest.mark.parametrize("dtype", SIGNED, ids=str)
def test_the_marker_allows_the_rounding_of_its_format(dtype):
    def marked(x):
        return harness.low(x, dtype)

    # A whole ulp, as for every format.
    eps, x = finite_values(dtype)[finite_values(dtype) > 1][0] - 1, randn(130).abs() + 1
    first = torch.arange(130) == 0
    inside = check_cast(lambda x: x * (1 + 0.9 * eps * first), x, reference=marked)
    assert inside.outputs[0].ratio == pytest.approx(0.9, abs=0.05)
    assert faults(check_cast(lambda x: x * (1 + 1.1 * eps * first), x, reference=marked)) == {("out", "accuracy")}
    # No rounding errs by so much in all of its values.
    assert check_cast(lambda x: x * (1 + 0.9 * eps), x, reference=marked).failures[0].pooled == "gain"
