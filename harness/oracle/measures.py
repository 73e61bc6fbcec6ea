"""Figures that describe an output's errors. `distances` only inform; `bias` and `shares` can fail a check."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from .formats import Array, Format, Mask
from .verdict import rms

BIAS_LIMIT, _GRADIENT_LIMIT = 0.25, 0.35
# Of the bound, on average over many elements. docs/error-model.md has what correct kernels reach.
MEAN_SHARE_LIMIT = 0.12
# In an fp32 sum of more terms than this, nearly equal ones all round the same way.
_MAY_DRIFT = 2**13
# The spread, in ulps, of a correct 16-bit result around its reference, and how many of those chance may explain.
_BIAS_SPREAD = 0.5
_BIAS_SIGMAS = 3
_STOCHASTIC_LIMIT, _STOCHASTIC_SIGMAS = 0.03, 4.5


@dataclass(frozen=True)
class Distances:
    max_abs: float = 0.0
    max_rel: float = 0.0
    max_ulp: float = 0.0
    rtol: float = 0.0
    atol: float = 0.0


def distances(
    y: Array, r: Array, fmt: Format | None, judged: Mask | bool = True, bound: Array | None = None
) -> Distances:
    """The largest errors over the judged elements within range, and a pair `rtol`, `atol` that covers them.

    `rtol` covers the elements of at least the output's rms size; `atol` covers what that leaves of the smaller ones,
    and those that are all but lost in their `bound`, as a sum that cancels is.
    """
    if np.array_equal(y, r):
        return Distances()
    usable = judged & np.isfinite(y) & np.isfinite(r)
    if not usable.all():
        if fmt and (judged & ~np.isfinite(y) & (np.abs(r) <= fmt.max / 2)).any():
            return Distances(*[math.inf] * 5)
        y, r, bound = y[usable], r[usable], None if bound is None else bound[usable]
    if not y.size:
        return Distances()
    error, size = np.abs(y - r), np.abs(r)
    # Relative error has no meaning below the format's normal range.
    relative = np.where(size >= (fmt.tiny if fmt else 1), error / size, 0.0)
    is_large = size >= min(rms(r), size.max())
    rtol = float(np.where(is_large if bound is None else is_large & (size > 10 * bound), relative, 0.0).max())
    ulps = error / fmt.ulp(r) if fmt else error
    atol = float((error - rtol * (1 + 1e-9) * size).max())
    return Distances(float(error.max()), float(relative.max()), float(ulps.max()), rtol, max(atol, 0.0))


@dataclass(frozen=True)
class Shares:
    """One sample's mean error, as a share of the bound."""

    elements: int
    unsigned: float
    signed: float | None  # away from zero


def shares(y: Array, r: Array, ratio: Array, usable: Mask, input_elements: int) -> Shares | None:
    if not (count := int(usable.sum())):
        return None
    if count < usable.size:
        y, r, ratio = y[usable], r[usable], ratio[usable]
    signed = float(np.copysign(ratio, (y - r) * r).sum()) / count if input_elements <= _MAY_DRIFT else None
    return Shares(count, float(ratio.sum()) / count, signed)


@dataclass(frozen=True)
class Bias:
    """One sample's mean error in ulps, and how many independent roundings stand behind it."""

    outward: float  # away from zero
    to_nearest: float  # towards the nearer neighbour
    roundings: float
    size: float  # without the signs


def bias(y: Array, r: Array, bound: Array, fmt: Format, fewest_roundings: float) -> Bias | None:
    """None where fewer than four elements are determined to a sixteenth of an ulp."""
    ulps = fmt.ulp(r)
    usable = (np.abs(r) >= fmt.tiny) & (bound < ulps / 16) & np.isfinite(y) & (np.abs(r) <= fmt.max)
    # A value that the format holds exactly is not rounded at all.
    usable &= fmt.round(r) != r
    if usable.sum() < 4:
        return None
    # Equal values round alike, so they count once.
    count = np.unique(r[usable][:4096]).size
    r = r[usable]
    errors = np.clip((y[usable] - r) / ulps[usable], -2, 2)
    outward, to_nearest = (float((np.sign(way) * errors).mean()) for way in (r, fmt.round(r) - r))
    return Bias(outward, to_nearest, min(count, fewest_roundings), float(np.abs(errors).mean()))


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
