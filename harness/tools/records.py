"""What the command line asks of the tools, and gets back from them. Nothing here imports torch."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class OpMutant(StrEnum):
    ZEROS = "zeros"
    LAST_DROPPED = "last element dropped"
    LAST_INPUT_DROPPED = "last input element dropped"
    SCALED = "scaled by a few ulps"
    TRUNCATED = "truncated"
    NARROWER = "computed one dtype lower"
    STRIDES_IGNORED = "strides ignored"
    GRADIENTS_SWAPPED = "gradients swapped"
    GRADIENTS_DETACHED = "gradients detached"


class OptimizerMutant(StrEnum):
    NO_STEP = "no step"
    HALF_A_STEP = "half a step"


Mutant = OpMutant | OptimizerMutant


@dataclass(frozen=True)
class Find:
    """What a hunt did, and what it takes to pin its failure."""

    trials: int = 0
    values: int = 0  # how many of the dtype's values were tried one by one
    worst: float = 0.0  # the highest ratio that passed
    keys: dict[str, Any] = field(default_factory=dict)  # of a case that has just the failing sample
    stored: list[str] = field(default_factory=list)  # the inputs that are too large to write out
    tensors: bytes = b""  # those, as safetensors
