"""Further runs of the subject after a sample, each for one kind of fault. To add one, add its entry to `PROBES`."""

from .base import Probe
from .batch_invariance import BatchInvariance
from .between_calls import BetweenCalls
from .canaries import CANARIES, Canaries
from .far_offsets import FAR_OFFSETS, FarOffsets
from .leaks import LEAKS, Leaks
from .masks import Masks
from .nonfinite_gradient import NonfiniteGradient
from .repeat import Repeat
from .triton_kernels import OTHER_CONFIGS, IdleKernel, OtherConfigs
from .unused_elements import UNUSED_ELEMENTS, UnusedElements

PROBES: dict[str, type[Probe]] = {
    "repeat": Repeat,
    "nonfinite_gradient": NonfiniteGradient,
    CANARIES: Canaries,
    UNUSED_ELEMENTS: UnusedElements,
    LEAKS: Leaks,
    FAR_OFFSETS: FarOffsets,
    "batch_invariance": BatchInvariance,
    "masks": Masks,
    "between_calls": BetweenCalls,
    OTHER_CONFIGS: OtherConfigs,
    "idle_kernel": IdleKernel,
}
