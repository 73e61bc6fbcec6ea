"""One output of one sample against its expectation: the grade that it earns, and where it misses its promise."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ..numerics.formats import Format, flat_array
from ..numerics.pieces import rms
from ..oracle.expectation import Expectation, Key
from ..oracle.roundoff import OPERANDS
from ..spec.parts import Tolerance
from . import means
from .blockwise import BlockwiseJudge
from .ratios import is_loose, is_unbounded
from .records import Miss, Verdict
from .statistics import Fresh, evidence_of, failing_statistic
from .whole import WholeArrayJudge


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
    fresh: Fresh = list,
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
        may_emulate = graded and tolerance.derived and got.is_floating_point() and expected.dtype.itemsize == 2
        if may_emulate and not found.misses and _needs_ensemble(found, got, other, key, expected):
            found.evidence = evidence_of(got, other, key, expected)
        if found.evidence is not None:
            bias = bias and not _is_noisy(key, expected)
            if not expected.is_rough and (worst := failing_statistic(found.evidence, fresh)) is not None:
                found.grade, found.ratio = "outside", worst.ratio
                miss = Miss("accuracy", None, None, None, worst.limit, worst.ratio)
                found.misses = [replace(miss, pooled=worst.name, detail=worst.describe(key))]
        if bias and is_narrow and other is None and not (findings := expected.findings).has_fixed_weights:
            fewest = findings.fewest_with_backward if gradient else findings.fewest_roundings
            # Only under `low` can outputs share the rounding of a step before the last.
            is_independent = stochastic and promise != "low"
            bound = expected.old_bound(key, "fp32")
            fewest = np.inf if is_independent else fewest
            found.bias = means.bias_of(got, expected.old_values[key], bound, fewest, is_deep=expected.is_deep)
    return found


def _needs_ensemble(found: Verdict, got: Tensor, other: Tensor | None, key: Key, expected: Expectation[Key]) -> bool:
    reference = expected.old_values[key]
    if found.level != "low":
        return is_unbounded(found.allowed)
    if not is_loose(found.allowed, reference, expected.dtype):
        return False
    if expected.is_deep or found.verified.mean() < 0.5:
        return True
    # The bound of a shallow op finds a wrong slice, and neither other statistic fails so small an error.
    error = flat_array(got) - (reference if other is None else flat_array(other))
    return rms(error) > Format.of(expected.dtype).eps / 2 * rms(reference)


def _is_noisy(key: Key, expected: Expectation[Key]) -> bool:
    """Half an ulp of bias cannot show among errors of many ulps."""
    ulps = expected.spreads[key].old_sigma.reshape(-1) / Format.of(expected.dtype).ulp(expected.old_values[key])
    return bool(np.median(ulps) > 4)
