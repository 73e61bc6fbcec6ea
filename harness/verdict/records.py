"""What judging one output of one sample gives."""

from dataclasses import dataclass, field

import numpy as np

from ..numerics.formats import Array, Mask
from . import means
from .profile import Distances, Profile
from .statistics import Evidence


@dataclass(frozen=True)
class Symptoms:
    """What the failing elements of one output have in common."""

    elements: int = 0
    sign: int = 0  # +1 or -1 if all are too large, or too small, in magnitude
    factor: float | None = None  # if the whole output is this multiple of the reference
    overflow: bool = False  # all are infinite, where the reference is finite
    # All lie among the last `tail` of `length` positions: along the last dimension, and in row-major order.
    tails: tuple[tuple[int, int], ...] = ()


def symptoms(y: Array, r: Array, failing: Mask, slack: Array, shape: tuple[int, ...]) -> Symptoms:
    """`slack` is how far each element may be from its reference."""
    positions = np.flatnonzero(failing)
    width = shape[-1] if shape else 1
    tails = ((width - int((positions % width).min()), width), (y.size - int(positions[0]), y.size))
    got, want = y[failing], r[failing]
    if not (np.isfinite(got) & np.isfinite(want)).all():
        return Symptoms(got.size, overflow=bool((np.isinf(got) & np.isfinite(want)).all()), tails=tails)
    growth = np.sign(np.abs(got) - np.abs(want))
    sign = int(growth[0]) if (growth == growth[0]).all() else 0
    factor = float(np.median(got / want))
    # The factor is itself known only to a rounding.
    fits = np.isfinite(factor) and not (np.abs(y - factor * r) > 4 * max(1.0, abs(factor)) * slack).any()
    return Symptoms(got.size, sign, factor if fits else None, tails=tails)


@dataclass(frozen=True)
class Miss:
    """The worst element that fails in one way, or a statistic of all elements that is over its limit."""

    kind: str
    index: list[int] | None
    got: float | None
    want: float | None
    allowed: float | None
    ratio: float
    symptoms: Symptoms = field(default_factory=Symptoms)
    pooled: str | None = None  # the statistic's name
    detail: str = ""


@dataclass
class Verdict:
    dtype: str
    grade: str
    ratio: float
    level: str  # the bound that `ratio` refers to
    allowed: Array
    verified: Mask
    distances: Distances
    misses: list[Miss] = field(default_factory=list)
    bias: means.Bias | None = None
    profile: Profile | None = None
    shares: means.Shares | None = None
    evidence: Evidence | None = None  # if it was also compared with the ensemble

    @property
    def is_clear_pass(self) -> bool:
        """Any other verdict on a rough expectation must be made again on its thorough twin."""
        return not self.misses and (self.evidence is None or self.evidence.is_clearly_fine)
