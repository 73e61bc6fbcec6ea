"""The vectorised verdict against a slow version in exact arithmetic, over every 16-bit value."""

import bisect
import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from harness.numerics.formats import Format, rounded_tensor
from harness.numerics.spacing import rounded, ulp
from harness.verdict import ratios

HALVES = [torch.float16, torch.bfloat16]


def every_value(dtype):
    """In rising order, from -inf to inf, with one zero and no NaN."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).double().numpy()
    return np.unique(values[~np.isnan(values)])


def exact_line(dtype):
    """The same as fractions, where infinity stands at the next power of two."""
    finite = [Fraction(value) for value in every_value(dtype)[1:-1]]
    top = 2 * finite[-1] - finite[-2]
    return [-top, *finite, top]


def cells(dtype):
    """For each value, the ends of the interval of reals that round to it. None is no end."""
    line = exact_line(dtype)
    middles = [(low + high) / 2 for low, high in itertools.pairwise(line)]
    return list(zip([None, *middles], [*middles, None], strict=True))


def slow_excess(cell, r):
    low, high = cell
    return max(0, 0 if low is None else low - r, 0 if high is None else r - high)


@pytest.mark.parametrize("dtype", HALVES)
def test_excess_is_the_exact_distance_to_the_rounding_interval(dtype):
    y, fmt, intervals = every_value(dtype), Format.of(dtype), cells(dtype)
    line = np.array([float(value) for value in exact_line(dtype)])
    above, below = np.diff(line, append=line[-1] * 2), np.diff(line, prepend=line[0] * 2)
    rng = np.random.RandomState(0)
    # On each tie, a hair beyond each tie, and anywhere within three steps.
    shares = (0.5, 0.5 + 2.0**-20, rng.randint(0, 3 * 2**10, y.shape) / 2**10)
    for r in (line + side * share for share in shares for side in (above, -below)):
        want = [float(slow_excess(cell, Fraction(value))) for cell, value in zip(intervals, r, strict=True)]
        assert ratios.excess(torch.from_numpy(y), torch.from_numpy(r), fmt).tolist() == want


@pytest.mark.parametrize("dtype", HALVES)
def test_float32_gives_the_excess_of_float64_but_for_one_rounding_of_the_error(dtype):
    y, fmt = torch.from_numpy(every_value(dtype)[1:-1]), Format.of(dtype)
    for steps in (-3.3, -0.5, -0.26, -0.25, 0.0, 0.25, 0.26, 0.5, 3.3):
        r = y + steps * ulp(y, fmt)
        narrow = ratios.finite_excess(y.float(), (r - y).float(), fmt).clamp_min(0.0)
        assert ((narrow - ratios.excess(y, r, fmt)).abs() <= (r - y).abs() * 2.0**-23 + 2.0**-149).all()


@pytest.mark.parametrize("dtype", HALVES)
def test_a_value_passes_just_when_a_real_within_the_bound_rounds_to_it(dtype):
    y, fmt, rng = torch.from_numpy(every_value(dtype)), Format.of(dtype), np.random.RandomState(1)
    r = y.clamp(-fmt.top, fmt.top) + ulp(y, fmt) * torch.from_numpy(rng.randint(-16, 17, y.shape)) / 8
    e = ulp(y, fmt) * torch.from_numpy(rng.randint(0, 9, y.shape)) / 8
    passes = ratios.over(ratios.excess(y, r, fmt), e) <= 1
    elements = zip(cells(dtype), r.tolist(), e.tolist(), strict=True)
    want = [slow_excess(cell, Fraction(a)) <= Fraction(b) for cell, a, b in elements]
    assert passes.tolist() == want
    assert 0.3 < passes.double().mean() < 0.7


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_happens_once_and_ties_go_to_even(dtype):
    values, line = every_value(dtype), exact_line(dtype)
    bits = torch.from_numpy(values).to(dtype).view(torch.int16).tolist()

    def slow_round(x):
        at = bisect.bisect_left(line, Fraction(x))
        return values[min(at - 1, at, key=lambda i: (abs(line[i] - Fraction(x)), bits[i] % 2))]

    ties = np.array([float(high) for _, high in cells(dtype)[:-1]])[::7]
    # A cast by way of fp32 would land on the tie first, and then round half of these the wrong way.
    for x in (ties, ties * (1 + 2.0**-40), ties * (1 - 2.0**-40)):
        want = [slow_round(value) for value in x]
        assert rounded_tensor(x, dtype).tolist() == want
        assert rounded(torch.from_numpy(x), Format.of(dtype)).tolist() == want


@pytest.mark.parametrize(
    ("y", "r", "want"),
    [
        (math.nan, math.nan, 0),
        (math.nan, 1.0, math.inf),
        (math.inf, 1e9, 0),
        (math.inf, math.inf, 0),
        (math.inf, 65519.0, 1),
        (65504.0, math.inf, math.inf),
        (65504.0, 1e9, 1e9 - 65520),
        (-math.inf, math.inf, 2 * 65536 - 16),
        (-0.0, 2.0**-25, 0),
    ],
)
def test_special_values(y, r, want):
    y, r = torch.tensor([[y], [r]], dtype=torch.float64)
    assert ratios.excess(y, r, Format.of(torch.float16)).tolist() == [want]
