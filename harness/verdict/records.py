"""What judging one output of one sample gives."""

from dataclasses import dataclass, field

from ..numerics.formats import Array, Mask
from . import means
from .profile import Distances, Profile
from .symptoms import Symptoms


@dataclass(frozen=True)
class Miss:
    """The worst element that fails in one way."""

    kind: str
    index: list[int]
    got: float
    want: float
    allowed: float | None
    ratio: float
    symptoms: Symptoms = field(default_factory=Symptoms)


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
