"""The statistical verdict: is an output's error like those of the emulated correct kernels?

Errors are counted in standard deviations. Each emulated kernel is also judged by the others, which shows what a correct
kernel scores on this very input. docs/error-model.md gives the limits and their reasons.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..numerics.formats import Array
from ..oracle.ensemble import Spread

# No one element may count for more than so many standard deviations. The bound is there for single elements.
CLIP = 8.0
LEAST_SLICE = 16
RMS, SLICE, GAIN = "rms", "slice", "gain"


class Scores(NamedTuple):
    rms: float
    slice: float  # the largest rms of a row, a column or the like
    gain: float  # the factor that best explains the error, less 1
    gain_error: float  # the standard error of the gain, if all elements err independently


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


def _scores(error: Array, sigma: Array, reference: Array) -> Scores:
    is_judged = np.isfinite(sigma)
    z = np.where(is_judged, np.nan_to_num(error / sigma).clip(-CLIP, CLIP), 0.0)
    squares, worst = z**2, 0.0
    for dim, length in enumerate(z.shape):
        if z.size // length >= LEAST_SLICE:
            others = tuple(other for other in range(z.ndim) if other != dim)
            worst = max(worst, float(squares.mean(others).max()))
    weights = np.where(is_judged, reference / sigma, 0.0)
    power = float((weights**2).sum())
    gain = float((z * weights).sum()) / power if power else 0.0
    return Scores(math.sqrt(squares.mean()), math.sqrt(worst), gain, power**-0.5 if power else math.inf)


def statistics(error: Array, reference: Array, spread: Spread, eps: float) -> dict[str, Statistic]:
    """`error` and `reference` have the output's shape. The gain's limit is the output's resolution."""
    correct = [_scores(own, spread.sigma_without(at), reference) for at, own in enumerate(spread.errors)]
    found = _scores(error, spread.sigma, reference)
    usual_gain = math.sqrt(sum(one.gain**2 for one in correct) / len(correct))
    limits = {
        RMS: 2.0 * max(1.0, *(one.rms for one in correct)) + 4 / math.sqrt(error.size),
        SLICE: 2.5 * max(1.5, *(one.slice for one in correct)),
        GAIN: eps + max(4 * usual_gain, 5 * found.gain_error),
    }
    return {name: Statistic(name, getattr(found, name), limit) for name, limit in limits.items()}
