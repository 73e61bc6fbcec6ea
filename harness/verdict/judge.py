"""One output of one sample against its expectation: the grade that it earns, and where it misses its promise."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from ..numerics.formats import Array, Format, flat_array
from ..oracle.expectation import Expectation, Key
from ..oracle.roundoff import OPERANDS
from ..spec.parts import Tolerance
from . import means
from .blockwise import BlockwiseJudge
from .records import Miss, Verdict
from .statistics import GAIN, Statistic, statistics
from .whole import WholeArrayJudge

# A bound of this share of the values would hide a gain of 2%.
_LOOSE = 0.012
_RESOLUTION_ELEMENTS = 2**12


def judge(
    got: Tensor,
    key: Key,
    expected: Expectation[Key],
    tolerance: Tolerance,
    promise: str,
    *,
    other: Tensor | None = None,
    gradient: bool = False,
    bias: bool = False,
    graded: bool = True,
    stochastic: bool = False,
) -> Verdict:
    """Judges `got` against the reference or, given `other`, against that second implementation.

    Unless `graded`, the `low` bound is never tried, and only the ratio, the misses and `max_abs` are certain.
    """
    is_narrow = got.is_floating_point() and got.element_size() <= 2
    stochastic = stochastic and got.element_size() <= 2
    levels = ["fp32", "tf32"] if expected.tf32 else ["fp32"]
    if graded and expected.dtype.itemsize <= 2:
        levels.append(OPERANDS if promise == OPERANDS else "low")
    promised = levels[-1] if promise == "low" else promise if promise in levels else "fp32"
    found = None
    with np.errstate(all="ignore"):
        if tolerance.derived and other is None and BlockwiseJudge.applies(got, key, expected):
            found = BlockwiseJudge(got, key, expected, stochastic).judge(levels[: levels.index(promised) + 1], graded)
        if found is None:
            whole = WholeArrayJudge(got, key, expected, other, gradient=gradient, stochastic=stochastic)
            found = whole.judge(tolerance, levels, promised, graded)
        if found.level == OPERANDS:
            # Results know only the three promises. The limits on mean errors are those of the wider bound.
            found.level, found.shares = "low", None
            found.grade = "low" if found.grade == OPERANDS else found.grade
        if tolerance.derived and found.level == "low" and not found.misses and got.is_floating_point():
            if _is_loose(found, key, expected):
                _add_statistics(found, got, other, key, expected)
            if not found.is_statistical and other is None:
                found.resolution = _resolution_of_bound(found.allowed, expected.values[key], Format.of(got.dtype))
        bias = bias and not (found.is_statistical and _is_noisy(key, expected))
        if bias and is_narrow and other is None and not (findings := expected.findings).has_fixed_weights:
            fewest = findings.fewest_with_backward if gradient else findings.fewest_roundings
            # Only under `low` can outputs share the rounding of a step before the last.
            is_independent = stochastic and promise != "low"
            bound = expected.bound(key, "fp32")
            found.bias = means.bias_of(got, expected.values[key], bound, np.inf if is_independent else fewest)
    return found


def _is_loose(found: Verdict, key: Key, expected: Expectation[Key]) -> bool:
    """Whether the bound leaves room for a fault that is worth the ensemble's runs."""
    sizes = np.abs(expected.values[key])
    is_loose = (found.allowed > _LOOSE * sizes)[sizes > 0]
    return bool(is_loose.size and is_loose.mean() > 0.9)


def _is_noisy(key: Key, expected: Expectation[Key]) -> bool:
    """Half an ulp of bias cannot show among errors of many ulps."""
    ulps = expected.spreads[key].sigma.reshape(-1) / Format.of(expected.dtype).ulp(expected.values[key])
    return bool(np.median(ulps) > 4)


def _resolution_of_bound(bound: Array, reference: Array, fmt: Format) -> float | None:
    """A gain fails as soon as it takes one element out of its bound."""
    stride = reference.size // _RESOLUTION_ELEMENTS + 1
    sizes = np.abs(reference[::stride])
    shares = (bound[::stride] + fmt.ulp(sizes)) / sizes
    least = float(shares.min(initial=np.inf, where=(sizes > 0) & (sizes <= fmt.max / 2)))
    return least if least < 1 else None


def _add_statistics(found: Verdict, got: Tensor, other: Tensor | None, key: Key, expected: Expectation[Key]) -> None:
    # The emulated kernels round their outputs to the tested dtype, so they say nothing of a narrower one.
    if (got.dtype != expected.dtype and got.element_size() <= 2) or (spread := expected.spreads.get(key)) is None:
        return
    reference = expected.values[key]
    # Two correct kernels are further from each other than either is from the reference.
    target, scale = (reference, 1.0) if other is None else (flat_array(other), math.sqrt(2))
    error = flat_array(got) - target
    # The bound has already judged whatever is not finite.
    error = np.where(np.isfinite(error), error / scale, 0.0)
    tests = statistics(error.reshape(got.shape), reference.reshape(got.shape), spread, Format.of(expected.dtype).eps)
    gain = tests[GAIN] = Statistic(GAIN, scale * tests[GAIN].value, scale * tests[GAIN].limit)
    found.is_statistical, found.resolution = True, gain.limit
    # A gain explains the other two, and is the plainest to act on.
    worst = gain if gain.ratio > 1 else max(tests.values(), key=lambda test: test.ratio)
    if worst.ratio > 1:
        found.grade, found.ratio = "outside", worst.ratio
        miss = Miss("accuracy", None, None, None, worst.limit, worst.ratio)
        found.misses = [replace(miss, pooled=worst.name, detail=worst.describe(key))]
