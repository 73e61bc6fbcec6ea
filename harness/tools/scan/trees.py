"""The tensors inside a model's inputs and outputs: in lists, tuples, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Elements that stay in the cache together.
PIECE = 2**16


class _Copying(TorchFunctionMode):
    def __init__(self, change: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._change(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def mapped(change: Callable[[Tensor], Any], value: Any, *, into_objects: bool = False) -> Any:
    """A copy of the containers, with each tensor changed.

    Any other object stays as it is, unless `into_objects` asks for a copy of those too, as a decoder's cache needs.
    """
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        items = {key: mapped(change, item, into_objects=into_objects) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        other = copy.copy(value)
        for key, item in items.items():
            other[key] = item
        return other
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        parts = [mapped(change, item, into_objects=into_objects) for item in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            item = mapped(change, getattr(value, field.name), into_objects=into_objects)
            object.__setattr__(record, field.name, item)
        return record
    if into_objects and hasattr(value, "__dict__") and not callable(value):
        # One that cannot be copied, such as an open file, holds no tensors either.
        with _Copying(change), suppress(TypeError):
            return copy.deepcopy(value)
    return value


def tensors(value: Any) -> list[Tensor]:
    """In the order in which `mapped` meets them."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        items = list(value)
    elif isinstance(value, Mapping):
        items = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        return []
    return [tensor for item in items for tensor in tensors(item)]


def floats(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors(value) if tensor.is_floating_point() and tensor.layout == torch.strided]


def pieces(*matching: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Tensors of one shape, in flat pieces that stay in the cache together."""
    return zip(*(tensor.reshape(-1).split(PIECE) for tensor in matching), strict=True)


def refilled(value: Any, new: list[Tensor]) -> Any:
    """With these in place of its `tensors`."""
    remaining = iter(new)
    return mapped(lambda _: next(remaining), value)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """If it holds floats. The lowest value of a dtype is a mask, and stays one."""
    if not tensor.is_floating_point() or tensor.dtype == dtype:
        return tensor
    own, other = torch.finfo(tensor.dtype), torch.finfo(dtype)
    return (tensor.masked_fill(tensor == own.min, other.min) if other.max < own.max else tensor).to(dtype)
