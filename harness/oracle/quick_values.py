"""Plays a tape in float32, where a run is wanted only for its errors. That takes half the time and memory.

The values that an output is compared with always come from float64. They show whether float32 is enough: it may
underflow or cancel, and torch's float32 kernels may have the very fault that the subject has.
"""

import math
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..numerics.pieces import fetch, in_blocks
from .findings import Observer
from .plain import Unbounded
from .roundoff import Roundoff
from .spread import Spread
from .tracing import Key, Tracer

T = TypeVar("T")
# With fewer elements in all its steps, a run's time is mostly that of its calls.
LEAST_WORK = 2**16
# In eps of the tested dtype: by how much of its norm an output may differ from that in float64.
_MOST_APART = 1 / 16


class QuickValues(Generic[Key]):
    """Of one sample. Once float32 has strayed in any output, it is not tried again."""

    def __init__(self, *, is_usable: bool) -> None:
        self.is_usable = is_usable
        self._confirmed: set[Key] = set()

    def trust_as_far_as(self, earlier: "QuickValues[Key]") -> None:
        """That one ran the same kernels on the same inputs, with other upstream gradients of ordinary size."""
        if earlier.is_usable:
            self._confirmed |= earlier._confirmed

    def bounds(self, tracer: Tracer[Key], roundoff: Roundoff, exact: Mapping[Key, Tensor]) -> dict[Key, Tensor] | None:
        """Of the `exact` outputs, or None if those need float64."""
        trace = self._attempt(lambda: tracer.trace(roundoff.in_float32(), Observer(), list(exact)))
        if trace is None:
            return None
        self.is_usable = all(_is_within(trace.outputs[key], want, trace.bounds[key]) for key, want in exact.items())
        return trace.bounds if self._confirm(trace.outputs, exact, roundoff) else None

    def spreads(
        self,
        emulate: Callable[[Roundoff], dict[Key, Spread]],
        tracer: Tracer[Key],
        roundoff: Roundoff,
        exact: Mapping[Key, Tensor],
    ) -> dict[Key, Spread] | None:
        """Of the `exact` outputs, or None if those need float64."""
        # Kernels that round to 16 bits err too much to stand in for the plain run, which therefore comes first.
        if not self.is_usable or (roundoff.us and self.roundoff_for(tracer, roundoff, exact) == roundoff):
            return None
        spreads = emulate(roundoff.in_float32())
        if any(spread.has_unknown for spread in spreads.values()):
            return None
        for key, spread in spreads.items():
            if key not in self._confirmed and _errs_little(spread, _MOST_APART * roundoff.tested.eps):
                self._confirmed.add(key)
        return None if self.roundoff_for(tracer, roundoff, exact) == roundoff else spreads

    def roundoff_for(self, tracer: Tracer[Key], roundoff: Roundoff, exact: Mapping[Key, Tensor]) -> Roundoff:
        """For runs that change the values, and so cannot be held to the `exact` ones. A plain run stands in."""
        if unknown := {key: want for key, want in exact.items() if key not in self._confirmed}:
            outputs = self._attempt(lambda: tracer.run(Unbounded(roundoff.without_storage().in_float32()), unknown))
            if outputs is not None:
                self._confirm(outputs, unknown, roundoff)
        return roundoff.in_float32() if self.is_usable else roundoff

    def _attempt(self, run: Callable[[], T]) -> T | None:
        try:
            return run() if self.is_usable else None
        except torch.OutOfMemoryError:
            raise
        except Exception:
            # An op that has no kernel for float32, say.
            self.is_usable = False
            return None

    def _confirm(self, outputs: Mapping[Key, Tensor], exact: Mapping[Key, Tensor], roundoff: Roundoff) -> bool:
        share = _MOST_APART * roundoff.tested.eps
        self.is_usable = self.is_usable and all(_is_near(outputs[key], want, share) for key, want in exact.items())
        self._confirmed.update(exact)
        return self.is_usable


def _is_within(got: Tensor, want: Tensor, bound: Tensor) -> bool:
    """A value that has underflowed to zero gets no bound at all."""
    for target, values, allowed in in_blocks(want, got, bound, dtype=torch.float32):
        if not (values - target).abs_().sub_(allowed).amax() <= 0:
            return False
    return True


def _errs_little(spread: Spread, share: float) -> bool:
    """Within that share of the norm. A mirrored pair's error would not show what both of its runs have wrong."""
    most = share * torch.linalg.vector_norm(spread.reference)
    return spread.jumps is None and bool(torch.linalg.vector_norm(spread.errors[0]) <= most < math.inf)


def _is_near(got: Tensor, want: Tensor, share: float) -> bool:
    """Within that share of the norm."""
    error_squares = squares = 0.0
    for target, values in in_blocks(want, got):
        errors = values - target
        own_errors, own = fetch(errors.dot(errors), target.dot(target))
        error_squares, squares = error_squares + own_errors, squares + own
    return error_squares <= share**2 * squares < math.inf
