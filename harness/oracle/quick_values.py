"""Plays a tape in float32, where a run is wanted only for its errors in 16 bits. That takes half the time and memory.

The values that an output is compared with always come from float64. They show whether float32 was enough.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..numerics.pieces import blocks, cut, fetch
from ..numerics.spacing import elements
from .findings import Findings, Observer
from .roundoff import Roundoff
from .tape import Tape
from .tracing import Key, Tracer

# With fewer elements in all its steps, a run's time is mostly that of its calls.
LEAST_WORK = 2**16
# In eps of the tested dtype: by how much of its norm an output may differ from that in float64.
_MOST_APART = 1 / 16


def suits_float32(tape: Tape, findings: Findings) -> bool:
    """A decision might fall the other way, and a sampled bound would take the noise for the reference's own."""
    return tape.work >= LEAST_WORK and not (findings.has_decisions or findings.has_marker or findings.has_opaque)


def bounds_in_float32(tracer: Tracer[Key], roundoff: Roundoff, exact: Mapping[Key, Tensor]) -> dict[Key, Tensor] | None:
    """Of the `exact` outputs. None if float32 strays from those, as after an underflow or an overflow."""
    try:
        trace = tracer.trace(roundoff.in_float32(), Observer(), list(exact))
    except torch.OutOfMemoryError:
        raise
    except Exception:
        # A mask of the least float64, say.
        return None
    limit = _MOST_APART * roundoff.tested.eps
    is_near = all(_is_near(trace.outputs[key], want, trace.bounds[key], limit) for key, want in exact.items())
    return trace.bounds if is_near else None


def _is_near(got: Tensor, want: Tensor, bound: Tensor, limit: float) -> bool:
    """Each element is within its bound, and all of them within that share of their norm."""
    got, want = elements(got), elements(want)
    error_squares = squares = 0.0
    for span in blocks(want):
        target = cut(want, span).float()
        error = (cut(got, span) - target).abs_()
        own_errors, own, excess = fetch(error.dot(error), target.dot(target), error.sub_(cut(bound, span)).amax())
        if not excess <= 0:
            return False
        error_squares, squares = error_squares + own_errors, squares + own
    return error_squares <= limit**2 * squares < torch.inf
