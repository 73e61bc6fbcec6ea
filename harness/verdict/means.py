"""Means of an output's errors, which can fail a check though every element is inside its bound.

docs/error-model.md gives the reasons for the limits, and what correct kernels reach.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.pieces import cut, fetch, spread_over
from ..numerics.spacing import operand, ulp
from .limits import Derived
from .output import Output

# Of the bound, on average over many elements.
MEAN_SHARE_LIMIT = 0.12
# In an fp32 sum of more terms than this, nearly equal ones all round the same way.
_MAY_DRIFT = 2**13

# The mean error in ulps that always passes, and how many standard errors chance may explain.
BIAS_LIMIT, _GRADIENT_LIMIT, _SIGMAS = 0.25, 0.35, 3.0
_SIGMAS_ALONE = 5.0
STOCHASTIC_LIMIT, _STOCHASTIC_SIGMAS = 0.03, 4.5
# The spread, in ulps, of a correct 16-bit result around its reference.
_SPREAD = 0.5
# The spread of a stochastic rounding's error that its random number alone decides, outward and towards the nearest.
_REPEATED_OUTWARD, _REPEATED_TO_NEAREST = 12**-0.5, 48**-0.5
# The share of the values that a truncating cast must explain. A constant that is half an ulp short reaches 0.93.
_ALL_TRUNCATED = 0.98
TRUNCATES = "it rounds towards zero, as a truncating cast does"
# The bias of a larger output is taken from about so many of its elements.
_MOST_ELEMENTS = 2**13


class Shares(NamedTuple):
    """One sample's mean error, as a share of the bound."""

    elements: int
    unsigned: float
    signed: float | None  # away from zero


def shares_of(limit: Derived, input_elements: int) -> Shares | None:
    """Of the verified elements that may err at all, in an output that passed."""
    count, unsigned, signed = 0, 0.0, 0.0
    has_sign = input_elements <= _MAY_DRIFT
    for block in limit.output.blocks():
        usable = None
        if not (limit.is_all_tight and limit.least > 0):
            usable = limit.verified(block).mul_(limit.allowed(block.span).sign())
            usable.nan_to_num_(nan=0.0)
        count += block.r.numel() if usable is None else int(usable.sum())
        errors = block.errors
        if errors.is_finite and errors.most_excess <= 0:
            continue
        ratio = limit.finite_ratios(block).relu_() if errors.is_finite else limit.ratios(block)
        if usable is not None:
            ratio *= usable
        unsigned += ratio.sum().item()
        if has_sign:
            signed -= ratio.copysign_(block.towards * block.r.to(block.towards.dtype)).sum().item()
    return Shares(count, unsigned / count, signed / count if has_sign else None) if count else None


@dataclass(frozen=True)
class Bias:
    """One sample's mean error in ulps, and how many independent roundings stand behind it."""

    outward: float  # away from zero
    to_nearest: float  # towards the nearer neighbour
    unsigned: float
    outward_if_exact: float  # what rounding the reference to nearest gives
    roundings: float
    truncated: float = 0.0  # the share of the values that are the reference cut towards zero
    standard_error: float = 0.0  # of `outward`, by the scatter of its own elements


class BiasTest(NamedTuple):
    reference: Tensor
    bound: Tensor | None  # that of fp32. Without it, every element counts
    fewest_roundings: float  # the size of the smallest step that a kernel may round
    is_deep: bool


def bias_of(output: Output, test: BiasTest) -> Bias | None:
    """Of the distinct values that need rounding, and that the bound determines to a small part of an ulp.

    None for fewer than four of them.
    """
    fmt, some = Format.of(output.got.dtype), spread_over(test.reference.numel(), _MOST_ELEMENTS)
    y, r = (cut(values, some).cpu().double() for values in (output.got, test.reference))
    bound = torch.zeros_like(r) if test.bound is None else cut(test.bound, some).cpu().double()
    sizes, gaps = r.abs(), ulp(r, fmt)
    steps, doubt, outward = sizes / gaps, bound / gaps, (y - r).mul_(r.sign()).div_(gaps)
    to_nearest = steps.round().sub_(steps)
    # A factor is 0 or NaN where its element does not count. Masks of booleans would take several times as long.
    counts = sizes.clamp(fmt.tiny, fmt.max).eq_(sizes).mul_(to_nearest).mul_(doubt < 0.5).add_(y - y)
    at = counts.nan_to_num_(nan=0.0).nonzero().flatten()
    if at.numel() < 4:
        return None
    # Equal values round alike, so they count once. Sizes are in the order of their bits, which sort more quickly.
    rising, order = sizes.view(torch.int64).index_select(0, at).sort()
    is_first = torch.diff(rising, prepend=rising.new_zeros(1))
    at = at.index_select(0, order.index_select(0, is_first.nonzero().flatten()))
    outward, own_doubt = outward.index_select(0, at), doubt.index_select(0, at)
    to_nearest, fewest_roundings = to_nearest.index_select(0, at), test.fewest_roundings
    if _is_plain_truncation(outward, own_doubt, sizes, at):
        fewest_roundings = math.inf
    else:
        # In a deep graph, the few tight bounds lie together, as in attention's first row, and share their roundings.
        # The zeros of padded tokens have tight bounds too, and say nothing.
        if test.is_deep and sizes.sign().mul_(doubt < 1 / 16).count_nonzero() < sizes.count_nonzero() / 4:
            return None
        if own_doubt.max().item() >= 1 / 16:
            tight = own_doubt.lt_(operand(1 / 16, doubt)).nonzero().flatten()
            outward, to_nearest = outward.index_select(0, tight), to_nearest.index_select(0, tight)
    if (count := outward.numel()) < 4:
        return None
    roundings = min(count, fewest_roundings)
    if test.is_deep:
        # Such a sample often stands alone, so it needs as many standard errors as any other statistic.
        roundings *= (_SIGMAS / _SIGMAS_ALONE) ** 2
    outward.clamp_(-2, 2)
    truncated = ((outward + 0.5).abs_() <= 0.5 + 1 / 64).sum()
    sums = fetch(outward.sum(), outward.dot(to_nearest.sign()), outward.abs().sum(), to_nearest.sum(), truncated)
    mean, nearer, unsigned, if_exact, share = (total / count for total in sums)
    return Bias(mean, nearer, unsigned, if_exact, roundings, share, outward.std().item() / math.sqrt(count))


def may_lean(output: Output, test: BiasTest) -> bool:
    """The bound only keeps ill-determined elements from raising an alarm. So it is needless where none is in sight."""
    bias = bias_of(output, test)
    return bias is not None and abs(bias.outward) > BIAS_LIMIT / 2


def _is_plain_truncation(outward: Tensor, doubt: Tensor, sizes: Tensor, by_size: Tensor) -> bool:
    """Whether many values of unlike size are each the reference cut towards zero, but for a little of their bound.

    No shared rounding can imitate that: a common factor or shift is worth another number of ulps at each size.
    """
    count = outward.numel()
    if count < 256 or (outward + 0.5).abs_().sub_(doubt, alpha=1 / 8).max().item() >= 0.5 + 1 / 64:
        return False
    return bool(sizes[by_size[3 * count // 4]] >= 2 * sizes[by_size[count // 4]])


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
        self._roundings = [sample.roundings for sample in samples]
        weights = [min(roundings, (sigmas * _SPREAD / limit) ** 2) for roundings in self._roundings]
        total = math.fsum(weights)
        self._weights = [weight / total for weight in weights]

    def mean(self, values: Iterable[float]) -> float:
        return math.fsum(weight * value for weight, value in zip(self._weights, values, strict=True))

    def standard_error(self, repeated_spread: float = 0.0) -> float:
        """Of such a mean. `repeated_spread` is for errors that recur in every sample, element by element."""
        variance = covariance = shorter = 0.0
        for length, weight in sorted(zip(self._roundings, self._weights, strict=True)):
            variance += (_SPREAD * weight) ** 2 / length
            # Two samples share as many elements as the shorter has, so their means covary by one over the longer's.
            covariance += weight * (2 * shorter + weight) / length
            shorter += weight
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
    else:
        # Too few samples to show their scatter. Large errors, as of a sum that cancels, lean further by chance.
        chance *= max(1.0, unsigned / _SPREAD)
    limit = max(BIAS_LIMIT, _SIGMAS * chance)
    if len(samples) <= 2:
        # Such a mean stands alone, so it needs as many standard errors as any other statistic.
        limit = max(limit, _SIGMAS_ALONE * weights.mean(sample.standard_error for sample in samples))
    if gradient:
        # Truncation makes all of the error. One that is only a part of a larger error has another cause.
        limit = max(limit, _GRADIENT_LIMIT, unsigned / 2) if outward < 0 else math.inf
    # Where the values do not lie evenly between their neighbours, as in `x + 0.001`, even exact rounding leans.
    if (if_exact := weights.mean(sample.outward_if_exact for sample in samples)) * outward > 0:
        limit += abs(if_exact)
    return [MeanBias(outward, limit, _cause(outward, weights.mean(sample.truncated for sample in samples)))]


def _stochastic_biases(samples: list[Bias]) -> list[MeanBias]:
    """It must not lean at all, and must not prefer the nearer neighbour either, as plain rounding does."""
    weights = _Weights(samples, STOCHASTIC_LIMIT, _STOCHASTIC_SIGMAS)

    def limit(repeated_spread: float) -> float:
        # Each run starts from the same seed, so a kernel meets the same random numbers in every sample.
        return max(STOCHASTIC_LIMIT, _STOCHASTIC_SIGMAS * weights.standard_error(repeated_spread))

    outward = weights.mean(sample.outward for sample in samples)
    to_nearest = weights.mean(sample.to_nearest for sample in samples)
    return [
        MeanBias(outward, limit(_REPEATED_OUTWARD), f"it rounds {'towards' if outward < 0 else 'away from'} zero"),
        MeanBias(to_nearest, limit(_REPEATED_TO_NEAREST), "it does not pick each neighbour with the right odds"),
    ]


def _cause(outward: float, truncated: float) -> str:
    """A wrong constant is worth twice as many ulps at one end of a binade as at the other, and so is no truncation."""
    if outward > 0:
        return "it is too large throughout, as when a constant is rounded to 16 bits, or a step rounds away from zero"
    if truncated >= _ALL_TRUNCATED:
        return TRUNCATES
    return (
        "it is too small throughout, as when a constant is rounded to 16 bits, or an earlier step rounds towards zero"
    )
