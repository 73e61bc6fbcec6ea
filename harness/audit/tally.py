"""The figures of some comparisons, in a form that can be added up across calls, tests and workers."""

import math
from dataclasses import dataclass

# A suggested tolerance is this many times what was seen.
MARGIN = 4


@dataclass
class Tally:
    comparisons: int = 0  # a container has one for each of its tensors
    unmeasured: int = 0  # their values could not be read, or were one of very many
    failed: int = 0
    discarded: int = 0
    same_tensor: int = 0
    zeros_pass: int = 0
    against_zeros: int = 0
    without_values: int = 0  # empty, or nowhere finite

    rtol: float = 0.0
    atol: float = 0.0
    error: float = 0.0
    used: float = 0.0  # the largest share of its tolerance that an element took
    catches: float = 0.0  # the smallest uniform relative error that fails, in the comparison that sees least
    rounding: float = 0.0  # an rtol that is a few roundings in the dtype
    needed_atol: float = 0.0  # beside that rtol, with the margin

    least_rtol: float = math.inf
    least_atol: float = math.inf
    least_peak: float = math.inf  # of the largest expected magnitudes, other than zero
    fewest_elements: float = math.inf

    def add(self, other: "Tally") -> None:
        ours, theirs = vars(self), vars(other)
        for name in _SUMS:
            ours[name] += theirs[name]
        for name in _LARGEST:
            if theirs[name] > ours[name]:
                ours[name] = theirs[name]
        for name in _LEAST:
            if theirs[name] < ours[name]:
                ours[name] = theirs[name]


_SUMS = tuple(name for name, value in vars(Tally()).items() if isinstance(value, int))
_LEAST = tuple(name for name, value in vars(Tally()).items() if value == math.inf)
_LARGEST = tuple(name for name in vars(Tally()) if name not in (*_SUMS, *_LEAST))
