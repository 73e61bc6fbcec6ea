"""The verdict on any output: integers, explicit tolerances, two devices, non-finite values, and every failure."""

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ..numerics.formats import Array, Format, Mask, dtype_name, flat_array
from ..oracle.expectation import Expectation
from ..oracle.roundoff import LOW_WITHOUT_UNDERFLOW
from ..spec.parts import Tolerance
from . import means, ratios
from .profile import distances, profile
from .records import Miss, Verdict, symptoms


class WholeArrayJudge:
    def __init__(
        self,
        got: Tensor,
        key: Hashable,
        expected: Expectation[Any],
        other: Tensor | None,
        *,
        gradient: bool,
        stochastic: bool,
    ) -> None:
        self.key, self.expected, self.gradient, self.stochastic = key, expected, gradient, stochastic
        self.dtype = got.dtype
        self.shape = (*got.shape, 2) if got.is_complex() else tuple(got.shape)
        self.fmt = Format.of(got.dtype) if got.is_floating_point() or got.is_complex() else None
        self.y, self.r = flat_array(got), expected.old_values[key]
        self.other = None if other is None else flat_array(other)
        self.as_given = self.y
        if self.fmt is not None:
            self.r = self.fmt.as_held(self.r)
            self.y = self.fmt.with_one_overflow(self.y, self.r)
            self.other = None if self.other is None else self.fmt.with_one_overflow(self.other, self.r)
        self.target = self.r if self.other is None else self.other
        self.undefined = np.isnan(self.r)
        self.must_be_nan = self.undefined & (bool(self.undefined.any()) and expected.spreads_nan)
        self.unjudged = self.undefined & ~self.must_be_nan
        if self.fmt is None:
            # float64 cannot tell large integers apart.
            self.equal: Mask = (got == (expected.outputs[key] if other is None else other)).numpy().reshape(-1)
        else:
            self.equal = self.y == self.target
            if not self.equal.all():
                rounded = self.fmt.round(self.r) if self.other is None else self.other
                self.equal = ratios.same(self.y, rounded) | self.unjudged

    def judge(self, tolerance: Tolerance, levels: list[str], promised: str, graded: bool) -> Verdict:
        by_level: dict[str, Array] = {}
        grade = "exact"
        if self.equal.all():
            by_level["fp32"] = np.zeros_like(self.y)
        else:
            for grade in levels:
                by_level[grade] = self._derived_ratios(grade)
                if by_level[grade].max() <= 1:
                    break
            else:
                grade = "outside"

        if tolerance.derived:
            level = promised if promised in by_level else list(by_level)[-1]
            ratio, allowed = by_level[level], self.expected.old_bound(self.key, level)
            judged = (np.isfinite(allowed) & ~self.undefined) | (ratio > 1)
            verified = allowed == 0 if self.fmt is None else ratios.verified(self.r, allowed) | self.must_be_nan
        else:
            level, allowed, judged = "explicit", self._allowance(tolerance), ~self.undefined
            ratio = self._explicit_ratios(allowed, signed_zeros=tolerance.exact)
            # A tolerance that an output of zeros would meet tests nothing.
            verified = ((allowed < np.abs(self.r)) | (allowed == 0)) & judged | self.must_be_nan

        worst = float(ratio.max(initial=0.0))
        bound = self.expected.old_bound(self.key, list(by_level)[-1])
        apart = distances(self.y, self.target, self.fmt, judged, bound)
        result = Verdict(dtype_name(self.dtype), grade, worst, level, allowed, verified, apart)
        if graded and self.fmt is not None:
            width = bound if self.other is None else 2 * bound + self.fmt.ulp(self.r) / 2
            result.profile = profile(self.y, self.target, self.fmt, judged, width, with_pair=self.other is None)
        if worst > 1:
            result.misses = self._misses(ratio, allowed, rounds=tolerance.derived)
        elif graded and tolerance.derived and self.other is None and self.fmt is not None:
            shares, usable = means.Shares(self.expected.input_elements), verified & (allowed > 0)
            shares.elements = int(np.count_nonzero(usable))
            shares.add(self.y, self.r, ratio, usable)
            result.shares = shares if shares.elements else None
        return result

    @cached_property
    def _excess(self) -> Array:
        return self._excess_of(self.y)

    def _excess_of(self, y: Array) -> Array:
        return (
            np.abs(y - self.r) if self.fmt is None else ratios.excess(y, self.r, self.fmt, stochastic=self.stochastic)
        )

    def _own_ratios(self, y: Array, excess: Array, level: str) -> Array:
        bound = self.expected.old_bound(self.key, level)
        ratio = ratios.over(excess, bound)
        if level == "low" and not (finite := np.isfinite(y)).all():
            # Underflow may cost accuracy, but it does not excuse a division by zero on ordinary data.
            unexplained = ~finite & np.isinf(bound) & np.isfinite(self.r)
            if unexplained.any() and not self.expected.special:
                strict = ratios.over(excess, self.expected.old_bound(self.key, LOW_WITHOUT_UNDERFLOW))
                ratio[unexplained] = strict[unexplained]
            near_overflow = np.abs(self.r) > Format.of(self.expected.dtype).max / 2
            ratio[near_overflow & (y == np.copysign(np.inf, self.r))] = 0.0
        ratio[(self.must_be_nan & ~np.isnan(y)) | ((ratio > 1) & np.isinf(y))] = np.inf
        return ratio

    def _derived_ratios(self, level: str) -> Array:
        bound = self.expected.old_bound(self.key, level)
        if self.fmt is None:
            apart = np.where(self.equal, 0.0, np.maximum(np.abs(self.y - self.target), 1.0))
            return ratios.over(apart, bound if self.other is None else 2 * bound)
        own = self._own_ratios(self.y, self._excess, level)
        if self.other is None:
            return own
        worse = np.maximum(own, self._own_ratios(self.other, self._excess_of(self.other), level))
        pair = ratios.over(ratios.excess_between(self.y, self.other, self.fmt), 2 * bound)
        # Two values may be as far apart as the lowest and the highest that would pass.
        width = self.fmt.round(self.r + bound) - self.fmt.round(self.r - bound)
        allowed = self.equal | (worse <= 1) | (np.abs(self.y - self.other) <= width)
        return np.where(
            allowed, np.where(np.isinf(pair) | self.equal, 0.0, np.minimum(pair, 1.0)), np.maximum(pair, worse)
        )

    def _allowance(self, tolerance: Tolerance) -> Array:
        if tolerance.exact or self.fmt is None:
            return np.zeros_like(self.r)
        size = np.where(np.isfinite(self.r), np.abs(self.r), 0.0)
        if tolerance.ulp is not None:
            allowed = tolerance.ulp * self.fmt.ulp(size)
        else:
            allowed = (tolerance.atol or 0.0) + (tolerance.rtol or 0.0) * size
        return allowed if self.other is None else 2 * allowed

    def _explicit_ratios(self, allowed: Array, signed_zeros: bool) -> Array:
        if signed_zeros or self.fmt is None:
            equal = self.equal
            keeps_signs = self.expected.findings.only_moves and not self.gradient
            if keeps_signs and self.fmt is not None and self.fmt.has_negative_zero:
                equal = equal & ((np.signbit(self.y) == np.signbit(self.target)) | self.undefined)
            return np.where(equal, 0.0, np.inf)
        distance = np.nan_to_num(np.abs(self.y - self.target), nan=np.inf, posinf=np.inf)
        distance[self.unjudged | (self.equal & ~np.isfinite(self.y))] = 0.0
        return ratios.over(distance, allowed)

    def _misses(self, ratio: Array, allowed: Array, rounds: bool) -> list[Miss]:
        y, target = self.y, self.target
        finite = np.isfinite(y) & np.isfinite(target if self.fmt is None else self.fmt.round(target))
        misses = []
        for kind, failing in (("nonfinite", (ratio > 1) & ~finite), ("accuracy", (ratio > 1) & finite)):
            if not failing.any():
                continue
            at = int(np.argmax(np.where(failing, ratio, 0.0)))
            sides = 2 if rounds and self.other is not None else 1
            rounding = float(self.fmt.ulp(target[at])) / 2 if rounds and self.fmt and allowed[at] else 0.0
            width = sides * (float(allowed[at]) + rounding) if np.isfinite(allowed[at]) else None
            found = symptoms(y, target, failing, allowed + (self.fmt.ulp(target) / 2 if self.fmt else 0), self.shape)
            index = [int(position) for position in np.unravel_index(at, self.shape)]
            misses.append(
                Miss(kind, index, float(self.as_given[at]), float(target[at]), width, float(ratio[at]), found)
            )
        return misses
