"""The faults that `harness mutate` plants. The command reads their names from here, without importing torch."""

from enum import StrEnum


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
