"""torch's OpInfo database, which is a part of its own tests and has no public interface."""

import functools
from typing import Any, TypeAlias

import torch

from ...errors import CaseError, Problem

# An entry of the database, and one of its samples.
OpInfo: TypeAlias = Any
SampleInput: TypeAlias = Any


@functools.cache
def database() -> dict[str, OpInfo]:
    """By names such as `div.floor_rounding`."""
    # The import would forbid setting the flags of `torch.backends` from then on, which each check does.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        try:
            from torch.testing._internal import common_methods_invocations as definitions
        except ModuleNotFoundError as error:
            message = f"torch's OpInfo database needs {error.name}; install it with: pip install {error.name}"
            raise CaseError([Problem(message, ("--opinfo",))]) from None
    # Its random ops would seed torch before each call, and a dropout that always draws one mask is a fault.
    vars(definitions)["wrapper_set_seed"] = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {op.full_name: op for op in definitions.op_db}


def sample_inputs(op: OpInfo, dtype: torch.dtype, *, requires_grad: bool) -> list[SampleInput]:
    """On the CPU, from the global generators. `op.sample_inputs` would give those a seed of its own."""
    return list(op.sample_inputs_func(op, "cpu", dtype, requires_grad))
