"""The statistical verdict: is an output's error like those of the emulated correct kernels?

Errors are counted in standard deviations. Each emulated kernel is also judged by the others, which shows what a correct
kernel scores on this very input. docs/fused-kernels.md gives the limits and their reasons.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, median, median_low

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..oracle.blocks import Index, block_indices, part_of
from ..oracle.branches import thinned
from ..oracle.expectation import Expectation, Key
from ..oracle.overlap import REACHES_NEXT_CHUNK
from ..oracle.roundoff import UNVERIFIED_ABOVE
from ..oracle.spread import Spread
from .branches import Branches
from .scores import CLIP, LEAST_SLICE, Scorer, Scores, Slice

__all__ = [
    "BRANCH",
    "CLIP",
    "GAIN",
    "LEAST_SLICE",
    "RMS",
    "SLICE",
    "Evidence",
    "Fresh",
    "branches_of",
    "evidence_of",
    "evidence_of_whole",
    "failing_statistic",
    "looked_into",
    "no_fresh_samples",
]

# How often a correct kernel's check may fail by chance, and about how many outputs and samples a check tests.
FALSE_ALARM_RATE, _TESTS_IN_A_CHECK = 1e-4, 200
_SIGMAS = NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / _TESTS_IN_A_CHECK / 2)
# A marginal result is settled on so many fresh samples, whose mean has half the noise of one.
_FRESH_SAMPLES = 4
# Where those leave a resolution in this range, a gain that stays in doubt is settled on more of them.
_MORE_SAMPLES, _WORTH_MORE = 16, (0.015, 0.06)
# So many times over one sample's limit, a failure is not marginal.
_CLEAR = 2.0
RMS, SLICE, GAIN, BRANCH = "rms", "slice", "gain", "branch"
# Of an element's noise, the part that may point the same way in all elements, and at most so many eps.
_LEANING_SHARE, _MOST_LEAN = 0.25, 3.0
# On a coarse grid, values that thin out towards one side lean that way. This share of the grid's eps stands for an eps.
_MARKED_LEAN = 1 / 32
# Well under the lowest limits that the whole ensemble can give.
_CLEAR_RMS, _CLEAR_SLICE, _CLEAR_GAIN, _CLEAR_BRANCH = 1.5, 3.0, 0.75, 0.5
# Several kernels are less often too noisy by chance, so they need less of a margin.
_CLEAR_SLICE_OF_SEVERAL = 3.4
# Times the best of their own slices. The whole ensemble allows 2.5 times the worst.
_LIKE_THE_OTHERS = 1.25
# One kernel's rms error in so many elements is so many times too small in under one case of 300.
_FEWEST_TO_GAUGE, _MOST_UNDERSTATED = 4, 5.0
_MOST_OF_THE_ERROR = 0.7
# They are the same for every subject that shares a reference.
_OF_MEMBERS: weakref.WeakKeyDictionary[Spread, list[Scores]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Statistic:
    name: str
    value: float
    limit: float
    matmul: str = ""  # which one, if it is the gain of a branch
    slice: Slice | None = None  # which one, if it is that of a slice that has failed

    @property
    def ratio(self) -> float:
        return abs(self.value) / self.limit

    def describe(self, output: object) -> str:
        size = "large" if self.value > 0 else "small"
        if self.name == BRANCH:
            fault = f"{self.matmul} were {abs(self.value):.1%} too {size}"
            return f"{output} is off as if {fault} (rounding explains {self.limit:.1%})"
        if self.name == GAIN and self.value < -1:
            return f"{output} has the wrong sign as a whole: it is {1 + self.value:.3g} times the reference"
        if self.name == GAIN:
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
    least_noise: float = 0.0  # of the gain, where the emulated kernels cannot show it
    is_shaky: bool = False  # one emulated kernel, and too few elements to tell how large its errors are
    is_coarse: bool = False  # it rounds to so small a format that fresh samples, an ulp or two away, round alike
    branch: Statistic = Statistic(BRANCH, 0.0, math.inf)  # the worst, if the output is a block's
    follows_branch: bool = False  # that one's gain explains most of the error
    size: float = 1.0  # of a fresh sample's reference, to compare with those of the others

    def statistic(self, name: str) -> Statistic:
        """With the limit for this sample alone."""
        if name == GAIN:
            return _mean_gain([self])
        if name == BRANCH:
            return self.branch
        worst = max(getattr(one, name) for one in self.correct)
        if name == RMS:
            return Statistic(RMS, self.subject.rms, 2.0 * max(1.0, worst) + 4 / math.sqrt(self.elements))
        return Statistic(SLICE, self.subject.slice, 2.5 * max(1.5, worst))

    @property
    def is_clearly_fine(self) -> bool:
        """Whether no statistic could fail, whatever further emulated kernels would show."""
        return self._is_centred and self.subject.rms <= _CLEAR_RMS and self.subject.slice <= self._clear_slice

    @property
    def _clear_slice(self) -> float:
        """Every kernel scores high where a slice shares one rounding, as under a positive upstream gradient."""
        if len(self.correct) == 1:
            return _CLEAR_SLICE
        return max(_CLEAR_SLICE_OF_SEVERAL, _LIKE_THE_OTHERS * min(one.slice for one in self.correct))

    @property
    def is_nearly_fine(self) -> bool:
        """Whether only a slice is in doubt, or the rms of so few elements that one kernel cannot gauge it."""
        return self._is_centred and (self.is_shaky or self.subject.rms <= _CLEAR_RMS)

    @property
    def _is_centred(self) -> bool:
        scores = self.subject
        chance = 0.0 if self.is_shaky else 2 * scores.gain_error
        is_centred = abs(scores.gain) <= _CLEAR_GAIN * self.eps + chance
        return is_centred and self.branch.ratio <= _CLEAR_BRANCH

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
        return self.gain_limit(_MORE_SAMPLES if self.needs_more_samples else _FRESH_SAMPLES)

    @property
    def needs_more_samples(self) -> bool:
        """Whether only those make a pass conclusive, as for a loss whose terms nearly cancel."""
        return self.gain_limit(_MORE_SAMPLES) <= UNVERIFIED_ABOVE < self.gain_limit(_FRESH_SAMPLES)

    @property
    def coarsest_resolution(self) -> float:
        """What the whole ensemble could make of that of a shaky one. Infinite for very few elements."""
        if self.elements < _FEWEST_TO_GAUGE:
            return math.inf
        noise = self.gain_limit(_FRESH_SAMPLES) - self.scale * self.lean
        return self.scale * _MOST_LEAN * self.eps + _MOST_UNDERSTATED * noise

    def gain_limit(self, samples: int) -> float:
        """For the mean of so many fresh samples, if they share no rounding."""
        independent = 1 if self.is_coarse else samples
        return self.scale * (self.lean + _gain_noise([self]) / math.sqrt(independent))


# The evidence of so many fresh samples for the same output. It is empty if they cannot be run.
Fresh = Callable[[int], Sequence[Evidence]]


def no_fresh_samples(count: int) -> Sequence[Evidence]:
    return []


def evidence_of(got: Tensor, other: Tensor | None, key: Key, expected: Expectation[Key]) -> Evidence | None:
    """Of `got` against the reference, or against `other`. None if the ensemble says nothing of this output."""
    found = evidence_of_whole(got, other, key, expected)
    if found is None or expected.has_picked_jumps or (branches := branches_of(key, expected)) is None:
        return found
    scale, reference = found.scale, expected.spreads[key].reference
    target = reference if other is None else other
    worst = branches.worst((thinned(got).to(reference) - thinned(target).to(reference)) / scale)
    places = expected.findings.matmul_places
    place = places[worst.matmul] and f",{places[worst.matmul]},"
    matmul = f"the reference's matmul {worst.matmul + 1} of {len(places)}{place}"
    branch = Statistic(BRANCH, scale * worst.gain, scale * worst.limit, matmul)
    return replace(found, branch=branch, follows_branch=worst.explains > _MOST_OF_THE_ERROR)


def evidence_of_whole(got: Tensor, other: Tensor | None, key: Key, expected: Expectation[Key]) -> Evidence | None:
    """The same without the branches of a block, each of which takes a run of the reference."""
    # The emulated kernels round their outputs to the tested dtype, so they say nothing of a narrower one.
    if (got.dtype != expected.dtype and got.element_size() <= 2) or (spread := expected.spreads.get(key)) is None:
        return None
    # Two correct kernels are further from each other than either is from the reference.
    scale = 1.0 if other is None else math.sqrt(2)
    subject, *correct = _scores(got, other, scale, spread)
    # The reference's loop does not show which tokens end a chunk.
    if expected.excess_of_chunks >= REACHES_NEXT_CHUNK and key not in expected.forward:
        subject = subject._replace(slice=0.0)
    eps = max(Format.of(expected.dtype).eps, _MARKED_LEAN * expected.findings.marked_eps)
    found = Evidence(subject, correct, got.numel(), eps, scale, is_coarse=expected.findings.marked_eps > 0)
    if expected.is_rough:
        # The roundings of a step with few elements are shared by many outputs.
        shared = 1.5 * eps / math.sqrt(max(expected.findings.fewest_with_backward, 1))
        found = replace(found, least_noise=shared, is_shaky=got.numel() < LEAST_SLICE)
    return replace(found, least_noise=math.inf) if expected.has_picked_jumps else found


def branches_of(key: Key, expected: Expectation[Key]) -> Branches | None:
    """For an output that has a spread. None unless it is a block's."""
    if (slopes := expected.slopes(key)) is None:
        return None
    return Branches(slopes, expected.spreads[key], Format.of(expected.dtype).eps)


def _scores(got: Tensor, other: Tensor | None, scale: float, spread: Spread) -> list[Scores]:
    """The subject's, and then each emulated kernel's. A lone one has no others to be judged by."""
    reference, is_lone = spread.reference, len(spread.errors) == 1
    scorer = Scorer(reference)
    for index, error in _errors(got, other, reference):
        rows = [error if other is None else error / scale]
        if is_lone:
            rows.append(part_of(spread.errors[0], index).to(reference))
        scorer.add(index, torch.stack(rows), part_of(spread.sigma, index).double())
    return scorer.scores() if is_lone else scorer.scores() + _each_by_the_others(spread)


def _errors(got: Tensor, other: Tensor | None, reference: Tensor) -> Iterator[tuple[Index, Tensor]]:
    """A block at a time. The bound judges whatever is not finite, so that counts as right here."""
    got = got.detach().reshape(reference.shape)
    target = reference if other is None else other.detach().reshape(reference.shape)
    for index in block_indices(reference, copies=2):
        error = part_of(got, index).to(reference) - part_of(target, index).to(reference)
        yield index, error.nan_to_num_(0.0, 0.0, 0.0)


def _each_by_the_others(spread: Spread) -> list[Scores]:
    if spread not in _OF_MEMBERS:
        scorer = Scorer(spread.reference)
        for block in spread.blocks(leave_out=True):
            scorer.add(*block)
        _OF_MEMBERS[spread] = scorer.scores()
    return _OF_MEMBERS[spread]


def failing_statistic(found: Evidence, fresh: Fresh) -> Statistic | None:
    """A branch's gain stands for the rms or a slice if it explains them, since it says where to look."""
    first = _first_failing(found, fresh)
    is_explained = found.follows_branch and found.branch.ratio > 1
    return found.branch if first is not None and first.name != GAIN and is_explained else first


def looked_into(failing: Statistic, got: Tensor, other: Tensor | None, spread: Spread) -> Statistic:
    """With the place of a slice, or the full size of a gain. The tests count no error for more than `CLIP`."""
    if failing.name not in (GAIN, SLICE):
        return failing
    scorer = Scorer(spread.reference, clip=math.inf if failing.name == GAIN else CLIP)
    for index, error in _errors(got, other, spread.reference):
        scorer.add(index, error[None], part_of(spread.sigma, index).double())
    if failing.name == SLICE:
        return replace(failing, slice=scorer.worst_slice())
    gain = scorer.scores()[0].gain
    return replace(failing, value=gain) if 1 < gain / failing.value < math.inf else failing


def _first_failing(found: Evidence, fresh: Fresh) -> Statistic | None:
    """A gain comes first: it explains the other two, and is the plainest to act on."""
    gain = found.statistic(GAIN)
    if gain.ratio > _CLEAR:
        return Statistic(GAIN, gain.value, found.resolution)
    others = sorted((found.statistic(name) for name in (RMS, SLICE)), key=lambda one: -one.ratio)
    if others[0].ratio > _CLEAR and gain.ratio <= 1:
        return others[0]
    if (confirmed := _confirmed_gain(found, fresh)) is not None:
        return confirmed
    # Any gross fault follows some branch a little, so that test comes last.
    for other in (*others, found.branch):
        if other.ratio > _CLEAR:
            return other
        if other.ratio > 1:
            samples = fresh(_FRESH_SAMPLES) or [found]
            if median(one.statistic(other.name).ratio for one in samples) > 1:
                return other
    return None


def _confirmed_gain(found: Evidence, fresh: Fresh) -> Statistic | None:
    """The first sample is left out of each mean, since it was picked for being far off."""
    is_worth_more = found.needs_more_samples or _WORTH_MORE[0] < found.resolution < _WORTH_MORE[1]
    counts = [_FRESH_SAMPLES, _MORE_SAMPLES] if is_worth_more else [_FRESH_SAMPLES]
    suspected = Statistic(GAIN, found.statistic(GAIN).value, found.gain_limit(counts[-1]))
    mean = suspected
    for count in counts:
        if abs(mean.value) <= suspected.limit:
            return None
        mean = _mean_gain(fresh(count) or [found])
        if mean.value * suspected.value <= 0:
            return None
        if mean.ratio > 1:
            as_measured = Statistic(GAIN, suspected.value, found.resolution)
            return as_measured if as_measured.ratio > 1 else suspected
    return None


def _mean_gain(samples: Sequence[Evidence]) -> Statistic:
    scale, weights = samples[0].scale, _weights(samples)
    gain = fmean([one.subject.gain for one in samples], weights)
    # A close decision makes one sample noisier, but no kernel leans more for that.
    lean = median_low(one.lean for one in samples)
    return Statistic(GAIN, scale * gain, scale * (lean + _gain_noise(samples)))


def _weights(samples: Sequence[Evidence]) -> list[float]:
    """Their mean is 1. A new upstream gradient may make a scalar's gradient so small that its gain is all noise."""
    if not all(0 < one.size < math.inf for one in samples):
        return [1.0] * len(samples)
    usual = _rms([one.size for one in samples])
    return [(one.size / usual) ** 2 for one in samples]


def _gain_noise(samples: Sequence[Evidence]) -> float:
    """How far chance may take the mean gain of a correct kernel."""
    root, weights = math.sqrt(len(samples)), _weights(samples)
    errors, gains = [], []
    for one, weight in zip(samples, weights, strict=True):
        errors.append(one.subject.gain_error * math.sqrt(weight))
        gains += [member.gain * math.sqrt(weight) for member in one.correct]
    # Samples that share a rounding do not average it out, and each emulated kernel's own mean shows that.
    members = zip(*(one.correct for one in samples), strict=True)
    means = [fmean([scores.gain for scores in member], weights) for member in members]
    emulated = max(_rms(gains) / root, _rms(means))
    # The emulated kernels round at every step, which no real one does.
    return max(_SIGMAS * fmean(errors) / root, 0.8 * _SIGMAS * emulated, samples[0].least_noise)


def _rms(values: Sequence[float]) -> float:
    """Of those that are finite."""
    finite = [value for value in values if math.isfinite(value)]
    return math.hypot(*finite) / math.sqrt(len(finite)) if finite else 0.0
