"""The tensors inside a model's inputs and outputs: in lists, tuples, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of the containers, with each tensor changed. Any other object stays as it is."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        items = {key: mapped(change, item) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return items
        twin = copy.copy(value)
        for key, item in items.items():
            twin[key] = item
        return twin
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        parts = [mapped(change, item) for item in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, mapped(change, getattr(value, field.name)))
        return record
    return value


def tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    mapped(collect, value)
    return found


def floats(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors(value) if tensor.is_floating_point() and tensor.layout == torch.strided]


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
