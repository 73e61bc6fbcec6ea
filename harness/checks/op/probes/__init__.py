"""Further runs of the subject after a sample, each for one kind of fault. To add one, add its entry to `PROBES`."""

from .base import Probe
from .batch_invariance import BatchInvariance
from .nonfinite_gradient import NonfiniteGradient
from .repeat import Repeat

PROBES: dict[str, type[Probe]] = {
    "repeat": Repeat,
    "nonfinite_gradient": NonfiniteGradient,
    "batch_invariance": BatchInvariance,
}
