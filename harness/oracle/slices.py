"""Keeps the backward of a loop over `x[:, t]` from costing the square of its length.

For each slice that the loop reads, autograd makes a gradient as large as `x`, and adds it to the others. For each that
it writes, autograd copies the whole gradient. Here only the slice is touched. That also spares the other elements the
roundings of additions in which they meet only zeros.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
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


class _Slice(NamedTuple):
    dim: int
    along: int | slice

    @classmethod
    def of_gradient(cls, op: Op, args: tuple[Any, ...]) -> "_Slice":
        """That which one of the `READS` fills."""
        _, shape, dim, *place = args
        return cls(dim % len(shape), place[0] if op.name == "select_backward" else slice(*place))

    def of(self, whole: Tensor) -> Tensor:
        return whole[(*[slice(None)] * self.dim, self.along)]


class _Unmade(NamedTuple):
    """A slice's gradient, for which autograd has been given a `stand_in` without memory."""

    op: Op
    args: tuple[Any, ...]
    edge: Edge
    place: _Slice
    stand_in: Tensor


class _Total(NamedTuple):
    """A gradient that nothing holds but autograd's sum for that `edge`, so that it may be written to."""

    edge: Edge
    # It is that of a tensor which was overwritten later. Any other may also be a result of the backward.
    is_outdated: bool = False


class Slices:
    """Of one run of a reference's code. It sees each op before the tracker does."""

    def __init__(self) -> None:
        # For each edge and dimension: how many slices' gradients have reached each index, if those are few.
        # Each `x[b, t]` has an edge of its own, so a count takes only a byte.
        self._terms: dict[Edge, dict[int, np.ndarray]] = {}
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
            self._totals[gradient.untyped_storage()] = _Total(edges.onward, is_outdated=True)
            self._terms.setdefault(edges.onward, {})
            return gradient
        return tracker.handle(op, args, kwargs)

    def _read(self, tracker: Follower, op: Op, args: tuple[Any, ...], edge: Edge) -> Any:
        """If a gradient has gone along that edge before, autograd's next op is sure to add this one to it.

        A long sum into the same elements is left to `partial_sums`.
        """
        part, shape = args[:2]
        place = _Slice.of_gradient(op, args)
        is_added = edge in self._terms
        is_short_sum = self._counts_as_short_sum(edge, place, shape)
        is_small = 0 < _LEAST_PARTS * part.numel() <= math.prod(shape)
        if not (is_added and is_short_sum and is_small and part.dtype == tracker.precision):
            return tracker.handle(op, args, {})
        self._unmade = _Unmade(op, args, edge, place, part.new_full((), math.nan).expand(shape))
        return self._unmade.stand_in

    def _counts_as_short_sum(self, edge: Edge, place: _Slice, shape: Sequence[int]) -> bool:
        """Takes note of one more slice. Windows that slide make a long sum, though each element has few terms."""
        by_dim = self._terms.setdefault(edge, {})
        if place.dim not in by_dim:
            by_dim[place.dim] = np.zeros(shape[place.dim], np.uint8)
        terms = np.minimum(by_dim[place.dim][place.along], FEW_TERMS) + 1
        by_dim[place.dim][place.along] = terms
        return len(by_dim) == 1 and terms.size > 0 and bool(terms.min() == terms.max() <= FEW_TERMS)

    def _after_read(
        self, tracker: Follower, unmade: _Unmade, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        stand_in = unmade.stand_in
        if op.name == "add" and args[1] is stand_in and args[0].dtype == stand_in.dtype:
            return self._added(tracker, args[0], unmade)
        made = tracker.handle(unmade.op, unmade.args, {})
        args = tuple(map_tensors(lambda tensor: made if tensor is stand_in else tensor, args))
        return tracker.handle(op, args, kwargs)

    def _added(self, tracker: Follower, total: Tensor, unmade: _Unmade) -> Tensor:
        known = self._totals.get(total.untyped_storage())
        if known is None or known.edge != unmade.edge:
            total = tracker.handle(_CLONE, (total,), {"memory_format": torch.contiguous_format})
            self._totals[total.untyped_storage()] = _Total(unmade.edge)
        tracker.add_to_slice(unmade.place.of(total), unmade.args[0])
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
