"""Brings an op's arguments to the precision and the device in which the reference runs."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from ..numerics.formats import CPU
from .call import map_tensors, tensors_in
from .shadow import Shadow

_MOST_IN_FLOAT32 = torch.finfo(torch.float32).max


def is_other_float(dtype: torch.dtype, precision: torch.dtype) -> bool:
    return dtype is not precision and dtype.is_floating_point


def must_change(arguments: Iterable[Any], precision: torch.dtype, device: torch.device) -> bool:
    """Whether any of them must."""
    for value in arguments:
        if isinstance(value, Tensor):
            changes = is_other_float(value.dtype, precision) or _is_elsewhere(value, device)
        elif type(value) in (list, tuple):
            changes = must_change(tensors_in(value), precision, device)
        elif type(value) is float:
            changes = precision is torch.float32 and _MOST_IN_FLOAT32 < abs(value) < math.inf
        elif type(value) is torch.device:
            # A reference that says `device="cuda"` must run on the CPU too.
            changes = device.type == "cpu" and value.type not in ("cpu", "meta")
        else:
            changes = type(value) is torch.dtype and (value is torch.complex64 or is_other_float(value, precision))
        if changes:
            return True
    return False


def changed(value: Any, precision: torch.dtype, device: torch.device, shadow: Shadow, kept: Collection[int]) -> Any:
    """The tensors whose ids are `kept` stay as they are, since the op writes to them."""
    if not must_change([value], precision, device):
        return value
    if isinstance(value, float):
        # A mask is often the lowest value of the reference's dtype.
        return math.copysign(_MOST_IN_FLOAT32, value)
    if isinstance(value, torch.device):
        return CPU
    if isinstance(value, torch.dtype):
        return torch.complex128 if value is torch.complex64 else precision

    def adopted(tensor: Tensor) -> Tensor:
        return tensor if id(tensor) in kept else _adopted(tensor, precision, device, shadow)

    return map_tensors(adopted, value)


def _is_elsewhere(tensor: Tensor, device: torch.device) -> bool:
    return tensor.is_cpu != (device.type == "cpu") and not tensor.is_meta


def _adopted(tensor: Tensor, precision: torch.dtype, device: torch.device, shadow: Shadow) -> Tensor:
    """A constant that the reference brought along may have another dtype, or be on another device."""
    if is_other_float(tensor.dtype, precision):
        tensor = tensor.to(precision)
    if _is_elsewhere(tensor, device):
        error, tensor = shadow.get(tensor), tensor.to(device)
        shadow.put(tensor, error)
    return tensor
