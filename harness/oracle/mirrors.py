"""Gives an op's outputs the errors of its formula's outputs, which are their *mirror*.

The op's own outputs stay in use, since they have the values and strides that torch gives.
"""

from typing import Any

from torch import Tensor

from .call import Errors
from .rules import ordering
from .shadow import Shadow


def errors_of_mirror(result: Any, mirror: Any, shadow: Shadow) -> Errors | None:
    """None if the formula does not give the op's first output."""
    reals, mirrors = ([*value] if isinstance(value, list | tuple) else [value] for value in (result, mirror))
    errors: Errors = []
    for position, real in enumerate(reals):
        if not isinstance(real, Tensor):
            continue
        mirrored = mirrors[position] if position < len(mirrors) else None
        if isinstance(mirrored, Tensor) and mirrored.numel() == real.numel():
            errors.append(_error_of(real, mirrored, shadow.get(mirrored)))
        elif position == 0 and real.numel():
            return None
        else:
            # A scratch output, which only the op's own backward reads.
            errors.append(None)
    return errors


def _error_of(real: Tensor, mirrored: Tensor, error: Tensor | None) -> Tensor | None:
    if mirrored.dtype == real.dtype and mirrored.equal(real):
        return None if error is None else error.clone()
    apart = ordering.change(mirrored.reshape(real.shape).double(), real.double())
    if error is not None:
        apart += error.reshape(real.shape)
    return apart if error is not None or apart.any() else None
