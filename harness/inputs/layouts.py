"""The ways in which a tensor's values can lie in memory.

A layout is a larger buffer and the view of it that holds the values. The views use ordinary view ops, so that they
work on any device.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    buffer: Shape
    view: Callable[[Tensor], Tensor]
    name: str = ""  # once `fitted` has chosen it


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


# Each gives None where it would not differ from a contiguous tensor.
LAYOUTS: dict[str, Callable[[Shape], Layout | None]] = {
    "contiguous": lambda shape: None,
    "transposed": _transposed,
    "strided": _strided,
    "shifted": _shifted,
    "expanded": _expanded,
    "channels_last": _channels_last,
}


def like(tensor: Tensor) -> Layout | None:
    """The layout that a caller's tensor has."""
    if tensor.numel() == 0 or (tensor.is_contiguous() and tensor.storage_offset() == 0):
        return None
    # Of a large offset, only the effect on alignment matters.
    offset = min(int(tensor.storage_offset()), 64 + int(tensor.storage_offset()) % 64)
    shape, strides = tuple(tensor.shape), tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return Layout((offset + span,), lambda buffer: buffer.as_strided(shape, strides, offset))


def fitted(values: Tensor, name: str) -> tuple[Tensor, Layout | None]:
    """The layout of that name for `values`, and the values that it can hold: an expanded tensor repeats a slice."""
    layout = LAYOUTS[name](tuple(values.shape))
    if layout is not None and name == "expanded":
        values = layout.view(values[tuple(slice(size) for size in layout.buffer)]).contiguous()
    return values, layout and replace(layout, name=name)
