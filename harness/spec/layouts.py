"""The ways in which a tensor's values can lie in memory. To add one, add its entry to `LAYOUTS`.

A layout is a larger buffer and the view of it that holds the values. The views use ordinary view ops, so that they
work on any device.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """One shape in memory."""

    buffer: Shape
    view: "Callable[[Tensor], Tensor]"
    name: str = ""  # of its kind, if it has one
    has_gaps: bool = False  # the buffer has elements that the view leaves out
    shared: tuple[str, ...] = ()  # for a caller's tensor: all the inputs that lie in this one buffer


@dataclass(frozen=True)
class LayoutKind:
    arrange: Callable[[Shape], Layout | None]  # gives None where it would not differ from a contiguous tensor
    depth: str = "standard"  # it is a default at this depth and at deeper ones
    upstream: bool = False  # autograd commonly hands such a gradient to a backward
    repeats: bool = False  # its elements share memory, so it cannot hold just any values


def _permuted(shape: Shape, order: Sequence[int]) -> Layout:
    back = [list(order).index(dim) for dim in range(len(shape))]
    return Layout(tuple(shape[dim] for dim in order), lambda buffer: buffer.permute(back))


def _long_dims(shape: Shape) -> list[int]:
    return [] if 0 in shape else [dim for dim, size in enumerate(shape) if size > 1]


def _transposed(shape: Shape) -> Layout | None:
    if len(dims := _long_dims(shape)) < 2:
        return None
    order = list(range(len(shape)))
    order[dims[-2]], order[dims[-1]] = dims[-1], dims[-2]
    return _permuted(shape, order)


def _strided(shape: Shape) -> Layout | None:
    return Layout((*shape[:-1], 2 * shape[-1]), lambda buffer: buffer[..., ::2]) if _long_dims(shape) else None


def _shifted(shape: Shape) -> Layout | None:
    count = math.prod(shape)
    return Layout((count + 2,), lambda buffer: buffer[1:-1].view(shape)) if count else None


def _expanded(shape: Shape) -> Layout | None:
    if not (dims := _long_dims(shape)):
        return None
    return Layout((*shape[: dims[0]], 1, *shape[dims[0] + 1 :]), lambda buffer: buffer.expand(shape))


def _channels_last(shape: Shape) -> Layout | None:
    dims = _long_dims(shape)
    applies = len(shape) in (4, 5) and 1 in dims and dims[-1] > 1
    return _permuted(shape, [0, *range(2, len(shape)), 1]) if applies else None


CONTIGUOUS = "contiguous"
LAYOUTS = {
    CONTIGUOUS: LayoutKind(lambda shape: None, depth="quick"),
    "transposed": LayoutKind(_transposed, depth="quick", upstream=True),
    "strided": LayoutKind(_strided),
    "shifted": LayoutKind(_shifted),
    "expanded": LayoutKind(_expanded, upstream=True, repeats=True),
    "channels_last": LayoutKind(_channels_last),
}


def layout_of(name: str, shape: Sequence[int]) -> Layout | None:
    """None where a tensor of that shape would be contiguous."""
    layout = LAYOUTS[name].arrange(tuple(shape))
    if layout is None:
        return None
    return replace(layout, name=name, has_gaps=math.prod(layout.buffer) > math.prod(shape))


def fitted(values: "Tensor", name: str) -> "Tensor":
    """The values that the layout can hold: an expanded tensor repeats a slice."""
    layout = layout_of(name, values.shape)
    if layout is None or not LAYOUTS[name].repeats:
        return values
    return layout.view(values[tuple(slice(size) for size in layout.buffer)]).contiguous()
