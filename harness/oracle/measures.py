"""Means of an output's errors, which can fail a check though every element is inside its bound."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from .blocks import Block
from .formats import Array, Format, Mask

BIAS_LIMIT, _GRADIENT_LIMIT = 0.25, 0.35
# Of the bound, on average over many elements. docs/error-model.md has what correct kernels reach.
MEAN_SHARE_LIMIT = 0.12
# In an fp32 sum of more terms than this, nearly equal ones all round the same way.
_MAY_DRIFT = 2**13
# The spread, in ulps, of a correct 16-bit result around its reference, and how many of those chance may explain.
_BIAS_SPREAD = 0.5
_BIAS_SIGMAS = 3
# So many elements are searched for equal values.
_COMPARED = 4096
_STOCHASTIC_LIMIT, _STOCHASTIC_SIGMAS = 0.03, 4.5


class Shares:
    """One sample's mean error, as a share of the bound."""

    def __init__(self, input_elements: int) -> None:
        self.elements, self._unsigned = 0, 0.0
        self._signed = 0.0 if input_elements <= _MAY_DRIFT else None

    def add(self, y: Array, r: Array, ratio: Array, usable: Mask) -> None:
        """Elements that are correctly rounded may be left out here, and only counted in `elements`."""
        ratio = np.where(usable, ratio, 0.0)
        self._unsigned += float(ratio.sum())
        if self._signed is not None:
            self._signed += float(np.copysign(ratio, (y - r) * r).sum())

    @property
    def unsigned(self) -> float:
        return self._unsigned / self.elements

    @property
    def signed(self) -> float | None:
        """Away from zero."""
        return None if self._signed is None else self._signed / self.elements


@dataclass(frozen=True)
class Bias:
    """One sample's mean error in ulps, and how many independent roundings stand behind it."""

    outward: float  # away from zero
    to_nearest: float  # towards the nearer neighbour; only under stochastic rounding
    roundings: float
    size: float  # without the signs


class Leaning:
    """Gathers a `Bias` from the elements that need rounding, and are determined to a sixteenth of an ulp."""

    def __init__(self, *, stochastic: bool) -> None:
        self._stochastic = stochastic
        self._count, self._outward, self._to_nearest, self._size = 0, 0.0, 0.0, 0.0
        self._first: list[Array] = []

    def add(self, block: Block, bound: Array, fmt: Format) -> None:
        """The block's values are finite, and its references within the format's range."""
        steps = block.r / block.ulp
        nearest = np.rint(steps)
        usable = (block.size >= fmt.tiny) & (bound < block.ulp * (1 / 16)) & (nearest != steps)
        if self._count < _COMPARED:
            self._first.append(block.r[usable][: _COMPARED - self._count])
        self._count += int(np.count_nonzero(usable))
        sizes = (np.minimum(block.ulps, 2.0) if block.most_ulps > 2 else block.ulps) * usable
        self._size += float(sizes.sum())
        self._outward += float(np.copysign(sizes, block.signed * block.r).sum())
        if self._stochastic:
            self._to_nearest += float(np.copysign(sizes, block.signed * (nearest - steps)).sum())

    def bias(self, fewest_roundings: float) -> Bias | None:
        """None for fewer than four elements."""
        if (count := self._count) < 4:
            return None
        # Equal values round alike, so they count once.
        ordered = np.sort(np.concatenate(self._first))
        distinct = 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))
        roundings = min(distinct, fewest_roundings)
        return Bias(self._outward / count, self._to_nearest / count, roundings, self._size / count)


@dataclass(frozen=True)
class MeanBias:
    mean: float
    limit: float
    way: str


def biases(samples: list[Bias], *, stochastic: bool = False, gradient: bool = False) -> list[MeanBias]:
    """The means over samples, each with its limit: a quarter ulp, or what chance explains if that is more.

    Stochastic rounding must not lean at all, and must not prefer the nearer neighbour either, as plain rounding does.
    A gradient reads rounded values, which may lean a little, so it is held only to not being truncated.
    """
    if not samples:
        return []
    chance = _BIAS_SPREAD * math.sqrt(sum(1 / sample.roundings for sample in samples)) / len(samples)
    if len(samples) > 2 and not stochastic:
        # Under `low`, a result may lie further from its reference than one rounding puts it.
        chance = max(chance, statistics.stdev(sample.outward for sample in samples) / math.sqrt(len(samples)))
    limit = (
        max(_STOCHASTIC_LIMIT, _STOCHASTIC_SIGMAS * chance) if stochastic else max(BIAS_LIMIT, _BIAS_SIGMAS * chance)
    )
    outward = math.fsum(sample.outward for sample in samples) / len(samples)
    way = "it rounds towards zero, as a truncating cast does" if outward < 0 else "it rounds away from zero"
    if gradient:
        # Truncation makes all of the error. One that is only a part of a larger error has another cause.
        limit = max(_GRADIENT_LIMIT, _BIAS_SIGMAS * chance, statistics.fmean(sample.size for sample in samples) / 2)
        return [MeanBias(outward, limit if outward < 0 else math.inf, way)]
    found = [MeanBias(outward, limit, way)]
    if stochastic:
        to_nearest = math.fsum(sample.to_nearest for sample in samples) / len(samples)
        found.append(MeanBias(to_nearest, limit, "it does not pick each neighbour with the right odds"))
    return found
