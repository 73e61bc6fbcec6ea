"""Means of an output's errors, which can fail a check though every element is inside its bound.

docs/error-model.md gives the reasons for the limits, and what correct kernels reach.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..numerics.formats import Array, Format, Mask, flat_array

# Of the bound, on average over many elements.
MEAN_SHARE_LIMIT = 0.12
# In an fp32 sum of more terms than this, nearly equal ones all round the same way.
_MAY_DRIFT = 2**13

# The mean error in ulps that always passes, and how many standard errors chance may explain.
BIAS_LIMIT, _GRADIENT_LIMIT, _SIGMAS = 0.25, 0.35, 3.0
_DEEP_SIGMAS = 5.0
STOCHASTIC_LIMIT, _STOCHASTIC_SIGMAS = 0.03, 4.5
# The spread, in ulps, of a correct 16-bit result around its reference.
_SPREAD = 0.5
# The spread of a stochastic rounding's error that its random number alone decides, outward and towards the nearest.
_REPEATED_OUTWARD, _REPEATED_TO_NEAREST = 12**-0.5, 48**-0.5
# The bias of a larger output is taken from about so many of its elements.
_MOST_ELEMENTS = 2**13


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
    to_nearest: float  # towards the nearer neighbour
    unsigned: float
    outward_if_exact: float  # what rounding the reference to nearest gives
    roundings: float


def bias_of(
    got: Tensor, reference: Array, bound: Array, fewest_roundings: float, *, is_deep: bool = False
) -> Bias | None:
    """Of the distinct values that need rounding, and that `bound` determines to a small part of an ulp.

    None for fewer than four of them. `fewest_roundings` is the size of the smallest step that a kernel may round.
    """
    # With no factor in common with the size, the stride visits every column.
    stride = max(math.ceil(reference.size / _MOST_ELEMENTS), 1)
    while math.gcd(stride, reference.size) > 1:
        stride += 1
    fmt, y, r = Format.of(got.dtype), flat_array(got.reshape(-1)[::stride]), reference[::stride]
    sizes, ulp = np.abs(r), fmt.ulp(r)
    steps, doubt, outward = sizes / ulp, bound[::stride] / ulp, (y - r) * np.sign(r) / ulp
    to_nearest = np.rint(steps) - steps
    at = np.flatnonzero((sizes >= fmt.tiny) & (sizes <= fmt.max) & np.isfinite(y) & (doubt < 0.5) & (to_nearest != 0))
    # Equal values round alike, so they count once.
    at = at[sizes[at].argsort()]
    at = at[np.diff(sizes[at], prepend=0.0) > 0]
    if _is_plain_truncation(outward[at], sizes[at], doubt[at]):
        fewest_roundings = math.inf
    else:
        at = at[doubt[at] < 1 / 16]
        # In a deep graph, the few tight bounds lie together, as in attention's first row, and share their roundings.
        if is_deep and (doubt < 1 / 16).mean() < 0.25:
            return None
    if at.size < 4:
        return None
    outward, to_nearest = outward[at].clip(-2, 2), to_nearest[at]
    roundings = min(at.size, fewest_roundings)
    if is_deep:
        # Such a sample often stands alone, so it needs as many standard errors as any other statistic.
        roundings *= (_SIGMAS / _DEEP_SIGMAS) ** 2
    return Bias(
        outward=float(outward.mean()),
        to_nearest=float((outward * np.sign(to_nearest)).mean()),
        unsigned=float(np.abs(outward).mean()),
        outward_if_exact=float(to_nearest.mean()),
        roundings=roundings,
    )


def _is_plain_truncation(outward: Array, rising_sizes: Array, doubt: Array) -> bool:
    """Whether many values of unlike size are each the reference cut towards zero, but for a little of their bound.

    No shared rounding can imitate that: a common factor or shift is worth another number of ulps at each size.
    """
    count = outward.size
    is_varied = count >= 256 and rising_sizes[3 * count // 4] >= 2 * rising_sizes[count // 4]
    return bool(is_varied and (np.abs(outward + 0.5) < 0.5 + 1 / 64 + doubt / 8).all())


@dataclass(frozen=True)
class MeanBias:
    mean: float
    limit: float
    cause: str


class _Weights:
    """Weighs each sample by its independent roundings, up to as many as would decide the test alone.

    More would let the longest sample speak for all, with whatever leans at that size only, such as a rounded 1 / n.
    """

    def __init__(self, samples: list[Bias], limit: float, sigmas: float) -> None:
        self._roundings = np.array([sample.roundings for sample in samples], dtype=np.float64)
        weights = np.minimum(self._roundings, (sigmas * _SPREAD / limit) ** 2)
        self._weights = weights / weights.sum()

    def mean(self, values: Iterable[float]) -> float:
        return math.fsum(weight * value for weight, value in zip(self._weights, values, strict=True))

    def standard_error(self, repeated_spread: float = 0.0) -> float:
        """Of such a mean. `repeated_spread` is for errors that recur in every sample, element by element."""
        variance = _SPREAD**2 * float((self._weights**2 / self._roundings).sum())
        # Two samples share as many elements as the shorter has, so their means covary by one over the longer's length.
        order = self._roundings.argsort()
        weights, lengths = self._weights[order], self._roundings[order]
        covariance = float((weights * (2 * weights.cumsum() - weights) / lengths).sum())
        return math.sqrt(variance + repeated_spread**2 * covariance)


def biases(samples: list[Bias], *, stochastic: bool = False, gradient: bool = False) -> list[MeanBias]:
    """The means over samples, each with its limit: a quarter ulp, or what chance explains if that is more.

    A gradient reads rounded values, which may lean a little, so it is held only to not being truncated.
    """
    if not samples:
        return []
    if stochastic and not gradient:
        return _stochastic_biases(samples)
    weights = _Weights(samples, BIAS_LIMIT, _SIGMAS)
    outward, chance = weights.mean(sample.outward for sample in samples), weights.standard_error()
    unsigned = weights.mean(sample.unsigned for sample in samples)
    # Under `low`, a result may lie further from its reference than one rounding puts it.
    if len(samples) > 2:
        scatter = weights.mean((sample.outward - outward) ** 2 for sample in samples)
        chance = max(chance, math.sqrt(scatter / (len(samples) - 1)))
    elif gradient:
        # The two upstream gradients of `harness.check` meet the same rounded forward values.
        chance = weights.standard_error(repeated_spread=unsigned)
    limit = max(BIAS_LIMIT, _SIGMAS * chance)
    if gradient:
        # Truncation makes all of the error. One that is only a part of a larger error has another cause.
        limit = max(limit, _GRADIENT_LIMIT, unsigned / 2) if outward < 0 else math.inf
    # Where the values do not lie evenly between their neighbours, as in `x + 0.001`, even exact rounding leans.
    if (if_exact := weights.mean(sample.outward_if_exact for sample in samples)) * outward > 0:
        limit += abs(if_exact)
    return [MeanBias(outward, limit, _direction(outward))]


def _stochastic_biases(samples: list[Bias]) -> list[MeanBias]:
    """It must not lean at all, and must not prefer the nearer neighbour either, as plain rounding does."""
    weights = _Weights(samples, STOCHASTIC_LIMIT, _STOCHASTIC_SIGMAS)

    def limit(repeated_spread: float) -> float:
        # Each run starts from the same seed, so a kernel meets the same random numbers in every sample.
        return max(STOCHASTIC_LIMIT, _STOCHASTIC_SIGMAS * weights.standard_error(repeated_spread))

    outward = weights.mean(sample.outward for sample in samples)
    to_nearest = weights.mean(sample.to_nearest for sample in samples)
    return [
        MeanBias(outward, limit(_REPEATED_OUTWARD), _direction(outward)),
        MeanBias(to_nearest, limit(_REPEATED_TO_NEAREST), "it does not pick each neighbour with the right odds"),
    ]


def _direction(outward: float) -> str:
    return "it rounds towards zero, as a truncating cast does" if outward < 0 else "it rounds away from zero"
