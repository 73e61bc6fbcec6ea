"""The statistical verdict: is an output's error like those of the emulated correct kernels?

Errors are counted in standard deviations. Each emulated kernel is also judged by the others, which shows what a correct
kernel scores on this very input. docs/fused-kernels.md gives the limits and their reasons.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, median
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..numerics.formats import Array, Format, flat_array
from ..numerics.pieces import rms
from ..oracle.expectation import Expectation, Key

# How often a correct kernel's check may fail by chance, and about how many outputs and samples a check tests.
FALSE_ALARM_RATE, _TESTS_IN_A_CHECK = 1e-4, 200
_SIGMAS = NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / _TESTS_IN_A_CHECK / 2)
# A marginal result is settled on so many fresh samples, whose mean has half the noise of one.
FRESH_SAMPLES = 4
# So many times over one sample's limit, a failure is not marginal.
_CLEAR = 2.0
# No one element may count for more than so many standard deviations. The bound is there for single elements.
CLIP = 8.0
LEAST_SLICE = 16
RMS, SLICE, GAIN = "rms", "slice", "gain"
# Of an element's noise, the part that may point the same way in all elements, and at most so many eps.
_LEANING_SHARE, _MOST_LEAN = 0.25, 3.0
# Well under the lowest limits that the whole ensemble can give.
_CLEAR_RMS, _CLEAR_SLICE, _CLEAR_GAIN = 1.5, 3.0, 0.75


class Scores(NamedTuple):
    rms: float
    slice: float  # the largest rms of a row, a column or the like
    gain: float  # the factor that best explains the error, less 1
    gain_error: float  # the standard error of the gain, if all elements err independently
    noise: float = 0.0  # an element's standard deviation, as a share of its value


@dataclass(frozen=True)
class Statistic:
    name: str
    value: float
    limit: float

    @property
    def ratio(self) -> float:
        return abs(self.value) / self.limit

    def describe(self, output: object) -> str:
        if self.name == GAIN:
            size = "large" if self.value > 0 else "small"
            return f"{output} is {abs(self.value):.2%} too {size} as a whole (rounding explains {self.limit:.2%})"
        place = f"one slice of {output}" if self.name == SLICE else output
        times = f"over {CLIP - 1:g}" if self.value > CLIP - 1 else f"{self.value:.1f}"
        return f"{place} has {times} times the error of a correct kernel (the limit is {self.limit:.1f})"


@dataclass(frozen=True)
class Evidence:
    """What one sample shows of one output."""

    subject: Scores
    correct: list[Scores]  # of each emulated kernel
    elements: int
    eps: float
    scale: float  # the subject's errors were divided by this
    least_noise: float = 0.0  # of the gain, where too few kernels were emulated to show it
    is_shaky: bool = False  # one emulated kernel, and too few elements to tell how large its errors are

    def statistic(self, name: str) -> Statistic:
        """With the limit for this sample alone."""
        if name == GAIN:
            return _mean_gain([self])
        worst = max(getattr(one, name) for one in self.correct)
        if name == RMS:
            return Statistic(RMS, self.subject.rms, 2.0 * max(1.0, worst) + 4 / math.sqrt(self.elements))
        return Statistic(SLICE, self.subject.slice, 2.5 * max(1.5, worst))

    @property
    def is_clearly_fine(self) -> bool:
        """Whether no statistic could fail, whatever further emulated kernels would show."""
        scores = self.subject
        chance = 0.0 if self.is_shaky else 2 * scores.gain_error
        is_centred = abs(scores.gain) <= _CLEAR_GAIN * self.eps + chance
        return is_centred and scores.rms <= _CLEAR_RMS and scores.slice <= _CLEAR_SLICE

    @property
    def lean(self) -> float:
        """The gain that no number of elements averages out.

        Roundings that all elements share, such as that of a scale, may add up to an eps. And where nearly equal values
        are rounded to one grid and then subtracted, a part of their noise points one way.
        """
        return min(max(self.eps, _LEANING_SHARE * self.subject.noise), _MOST_LEAN * self.eps)

    @property
    def resolution(self) -> float:
        """The gain that fresh samples can confirm."""
        return self.scale * (self.lean + _gain_noise([self]) / math.sqrt(FRESH_SAMPLES))


# The evidence of fresh samples for the same output. It is empty if none can be run.
Fresh = Callable[[], Sequence[Evidence]]


def evidence_of(got: Tensor, other: Tensor | None, key: Key, expected: Expectation[Key]) -> Evidence | None:
    """Of `got` against the reference, or against `other`. None if the ensemble says nothing of this output."""
    # The emulated kernels round their outputs to the tested dtype, so they say nothing of a narrower one.
    if (got.dtype != expected.dtype and got.element_size() <= 2) or (spread := expected.spreads.get(key)) is None:
        return None
    reference = expected.old_values[key].reshape(got.shape)
    # Two correct kernels are further from each other than either is from the reference.
    target, scale = (reference, 1.0) if other is None else (flat_array(other).reshape(got.shape), math.sqrt(2))
    error = flat_array(got).reshape(got.shape) - target
    # The bound judges whatever is not finite.
    error = np.where(np.isfinite(error), error / scale, 0.0)
    subject, eps = _scores(error, spread.sigma, reference), Format.of(expected.dtype).eps
    if expected.is_rough:
        correct = [_scores(own, spread.sigma, reference) for own in spread.errors]
        # The roundings of a step with few elements are shared by many outputs.
        shared = 1.5 * eps / math.sqrt(max(expected.findings.fewest_with_backward, 1))
        return Evidence(subject, correct, error.size, eps, scale, shared, is_shaky=error.size < LEAST_SLICE)
    correct = [_scores(own, spread.sigma_without(at), reference) for at, own in enumerate(spread.errors)]
    return Evidence(subject, correct, error.size, eps, scale)


def failing_statistic(found: Evidence, fresh: Fresh) -> Statistic | None:
    """A gain comes first: it explains the other two, and is the plainest to act on."""
    gain = found.statistic(GAIN)
    suspected = Statistic(GAIN, gain.value, found.resolution)
    if gain.ratio > _CLEAR:
        return suspected
    others = sorted((found.statistic(name) for name in (RMS, SLICE)), key=lambda one: -one.ratio)
    if others[0].ratio > _CLEAR and gain.ratio <= 1:
        return others[0]
    if suspected.ratio > 1:
        # The first sample is left out, since it was picked for being far off.
        confirmed = _mean_gain(fresh() or [found])
        if confirmed.ratio > 1 and confirmed.value * gain.value > 0:
            return suspected
    for other in others:
        if other.ratio > _CLEAR:
            return other
        if other.ratio > 1 and median(one.statistic(other.name).ratio for one in fresh() or [found]) > 1:
            return other
    return None


def _mean_gain(samples: Sequence[Evidence]) -> Statistic:
    scale, lean = samples[0].scale, samples[0].lean
    return Statistic(GAIN, scale * fmean(one.subject.gain for one in samples), scale * (lean + _gain_noise(samples)))


def _gain_noise(samples: Sequence[Evidence]) -> float:
    """How far chance may take the mean gain of a correct kernel."""
    root = math.sqrt(len(samples))
    if_independent = fmean(one.subject.gain_error for one in samples) / root
    gains = np.array([[member.gain for member in one.correct] for one in samples])
    # Samples that share a rounding do not average it out, and each emulated kernel's own mean shows that.
    emulated = max(rms(gains.reshape(-1)) / root, rms(gains.mean(0)))
    # The emulated kernels round at every step, which no real one does.
    return max(_SIGMAS * if_independent, 0.8 * _SIGMAS * emulated, samples[0].least_noise)


def _scores(error: Array, sigma: Array, reference: Array) -> Scores:
    is_judged = np.isfinite(sigma)
    z = np.asarray(error / sigma)
    z[np.isnan(z) | ~is_judged] = 0.0
    z.clip(-CLIP, CLIP, out=z)
    squares, worst = z**2, 0.0
    for dim, length in enumerate(z.shape):
        if z.size // length >= LEAST_SLICE:
            others = tuple(other for other in range(z.ndim) if other != dim)
            worst = max(worst, float(squares.mean(others).max()))
    weights = np.where(is_judged, reference / sigma, 0.0)
    power = float((weights**2).sum())
    gain = float((z * weights).sum()) / power if power else 0.0
    noise = math.sqrt(np.count_nonzero(weights) / power) if power else 0.0
    return Scores(math.sqrt(squares.mean()), math.sqrt(worst), gain, power**-0.5 if power else math.inf, noise)
