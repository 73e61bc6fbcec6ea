"""The usual verdict, quickly and in little memory: finite floats that are all inside a derived bound.

Anything else is left to `WholeArrayJudge`, which gives the same verdict wherever both apply.
"""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..numerics.formats import Array, Format, Mask, dtype_name
from ..numerics.pieces import Pieces
from ..oracle.expectation import Expectation
from . import ratios
from .means import Shares
from .profile import Block, Distances, Profile
from .records import Verdict


class BlockwiseJudge:
    def __init__(self, got: Tensor, key: Hashable, expected: Expectation[Any], stochastic: bool) -> None:
        self._key, self._expected, self._stochastic = key, expected, stochastic
        self._dtype, self._fmt, self._pieces = got.dtype, Format.of(got.dtype), Pieces(got)
        self._r, self._extent = expected.old_values[key], expected.extent(key)
        self._first = self._block(self._extent.spans[0])
        self._gave_up = False  # since a value or a bound is not finite

    @staticmethod
    def applies(got: Tensor, key: Hashable, expected: Expectation[Any]) -> bool:
        is_plain = got.is_floating_point() and got.element_size() > 1 and got.numel() > 0
        return is_plain and expected.extent(key).peak <= Format.of(got.dtype).max

    def _block(self, span: slice) -> Block:
        return Block(self._pieces[span], self._r[span], self._fmt, self._extent)

    def judge(self, levels: list[str], graded: bool) -> Verdict | None:
        """By the first of these bounds that every element meets, if there is one."""
        for level in levels:
            if (found := self._passes(level, graded)) is not None or self._gave_up:
                return found
        return None

    def _passes(self, level: str, graded: bool) -> Verdict | None:
        """None as soon as an element is outside that bound."""
        expected, fmt = self._expected, self._fmt
        bounds = expected.old_bound(self._key, level)
        found = Verdict(dtype_name(self._dtype), "exact", 0.0, level, bounds, np.empty(bounds.size, bool), Distances())
        profile, shares = Profile(), Shares(expected.input_elements)
        for position, span in enumerate(self._extent.spans):
            block, bound = self._block(span) if position else self._first, bounds[span]
            if not math.isfinite(block.largest + bound.max()):
                self._gave_up = True
                return None
            at, y, r, ratio = self._ratios(block, bound)
            found.ratio = max(found.ratio, float(ratio.max(initial=0.0)))
            if found.ratio > 1:
                return None
            if y.size and found.grade == "exact" and (block.most_ulps > 0.5 or (fmt.round(r) != y).any()):
                found.grade = level
            found.distances.add(block, bound if graded else None)
            if not graded:
                continue
            verified = found.verified[span] = ratios.is_tight(bound, block.size, self._extent.rms)
            usable: Mask = verified & (bound > 0)
            shares.elements += int(np.count_nonzero(usable))
            if y.size:
                shares.add(y, r, ratio, usable[at])
            profile.add(block, bound, fmt, with_pair=True)
        if graded:
            found.profile, found.shares = profile, shares if shares.elements else None
        return found

    def _ratios(self, block: Block, bound: Array) -> tuple[NDArray[np.intp] | slice, Array, Array, Array]:
        """Which elements need the exact test, with their values, references and ratios. The others are the nearest."""
        if block.most_ulps < 0.5:
            return slice(0), block.y[:0], block.r[:0], bound[:0]
        at = block.doubtful
        y, r = block.y[at], block.r[at]
        # This makes 0 of the NaN from no excess over no bound.
        return at, y, r, np.fmax(ratios.finite_excess(y, r, self._fmt, stochastic=self._stochastic) / bound[at], 0.0)
