"""Keeps the backward of a loop over `x[:, t]` from costing the square of its length.

For each slice that the loop reads, autograd makes a gradient as large as `x`, and adds it to the others. For each that
it writes, autograd copies the whole gradient. Here only the slice is touched. That also spares the other elements the
roundings of additions in which they meet only zeros.
"""

import math
import weakref
from collections import Counter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from . import private
from .call import map_tensors
from .partial_sums import FEW_TERMS
from .private import Edge, Op

# The step of autograd's graph that runs each op.
READS = {"select_backward": "SelectBackward0", "slice_backward": "SliceBackward0"}
WRITES = {"new_empty_strided": "torch::autograd::CopySlices"}
# A slice is small if the whole is so many times as large.
_LEAST_PARTS = 8
_CLONE = private.describe(torch.ops.aten.clone.default)


class Follower(Protocol):
    """What is needed of a tracker."""

    precision: torch.dtype

    def handle(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def add_to_slice(self, target: Tensor, part: Tensor) -> None: ...


class _Unmade(NamedTuple):
    """A slice's gradient, for which autograd has been given a `stand_in` without memory."""

    op: Op
    args: tuple[Any, ...]
    edge: Edge
    stand_in: Tensor

    @property
    def place(self) -> tuple[int, ...]:
        """The dimension, and the index or the range in it."""
        return tuple(self.args[2:])

    def slice_of(self, whole: Tensor) -> Tensor:
        if self.op.name == "select_backward":
            return whole.select(*self.place)
        dim, start, end, step = self.place
        return whole[(*[slice(None)] * (dim % whole.dim()), slice(start, end, step))]


class _Total(NamedTuple):
    """A gradient that nothing holds but autograd's sum for that `edge`, so that it may be written to."""

    edge: Edge
    additions: Counter[tuple[int, ...]]  # to each slice
    # It is that of a tensor which was overwritten later. Any other may also be a result of the backward.
    is_outdated: bool = False


class Slices:
    """Of one run of a reference's code. It sees each op before the tracker does."""

    def __init__(self) -> None:
        self._reached: set[Edge] = set()
        self._totals: weakref.WeakKeyDictionary[torch.UntypedStorage, _Total] = weakref.WeakKeyDictionary()
        self._unmade: _Unmade | None = None

    def handle(self, tracker: Follower, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (unmade := self._unmade) is not None:
            self._unmade = None
            return self._after_read(tracker, unmade, op, args, kwargs)
        if op.name in READS and (edges := private.edges_of_step(READS[op.name])) is not None:
            return self._read(tracker, op, args, edges.onward)
        if op.name in WRITES and (edges := private.edges_of_step(WRITES[op.name])) is not None:
            gradient = self._room_for_copy(tracker, op, args, kwargs, edges.inward)
            self._totals[gradient.untyped_storage()] = _Total(edges.onward, Counter(), is_outdated=True)
            return gradient
        return tracker.handle(op, args, kwargs)

    def _read(self, tracker: Follower, op: Op, args: tuple[Any, ...], edge: Edge) -> Any:
        """If a gradient has gone along that edge before, autograd's next op is sure to add this one to it."""
        part, shape = args[:2]
        is_first = edge not in self._reached
        self._reached.add(edge)
        if is_first or part.dtype != tracker.precision or not 0 < _LEAST_PARTS * part.numel() <= math.prod(shape):
            return tracker.handle(op, args, {})
        self._unmade = _Unmade(op, args, edge, part.new_full((), math.nan).expand(shape))
        return self._unmade.stand_in

    def _after_read(
        self, tracker: Follower, unmade: _Unmade, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if op.name == "add" and args[1] is unmade.stand_in and self._is_short_sum(args[0], unmade):
            return self._added(tracker, args[0], unmade)
        made = tracker.handle(unmade.op, unmade.args, {})
        args = tuple(map_tensors(lambda tensor: made if tensor is unmade.stand_in else tensor, args))
        return tracker.handle(op, args, kwargs)

    def _is_short_sum(self, total: Tensor, unmade: _Unmade) -> bool:
        """A long sum into the same elements is left to `partial_sums`."""
        part = unmade.args[0]
        if not total.is_contiguous() or (total.dtype, total.device) != (part.dtype, part.device):
            return False
        known = self._totals.get(total.untyped_storage())
        earlier = 0 if known is None else known.additions[unmade.place]
        return 0 < earlier < FEW_TERMS or not unmade.slice_of(total).any()

    def _added(self, tracker: Follower, total: Tensor, unmade: _Unmade) -> Tensor:
        known = self._totals.get(total.untyped_storage())
        if known is None or known.edge != unmade.edge:
            total = tracker.handle(_CLONE, (total,), {})
            known = self._totals[total.untyped_storage()] = _Total(unmade.edge, Counter())
        known.additions[unmade.place] += 1
        tracker.add_to_slice(unmade.slice_of(total), unmade.args[0])
        return total.detach()

    def _room_for_copy(
        self, tracker: Follower, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], edge: Edge
    ) -> Tensor:
        """The gradient's own memory, if nothing else holds that. The copy then has nothing to do."""
        gradient, shape, strides = args[:3]
        known = self._totals.get(gradient.untyped_storage())
        is_free = known is not None and known.edge == edge and known.is_outdated
        if is_free and [*gradient.shape, *gradient.stride()] == [*shape, *strides]:
            return gradient.detach()  # type: ignore[no-any-return]
        return tracker.handle(op, args, kwargs)  # type: ignore[no-any-return]
