"""Brings an op's arguments to float64, and to the device on which the reference runs."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..numerics.formats import CPU, is_narrow
from .call import map_tensors, tensors_in
from .shadow import Shadow


def must_change(value: Any, device: torch.device) -> bool:
    if isinstance(value, Tensor):
        return is_narrow(value.dtype) or _is_elsewhere(value, device)
    if type(value) in (list, tuple):
        return any(must_change(tensor, device) for tensor in tensors_in(value))
    if isinstance(value, torch.device):
        # A reference that says `device="cuda"` must run on the CPU too.
        return device.type == "cpu" and value.type not in ("cpu", "meta")
    return isinstance(value, torch.dtype) and (value is torch.complex64 or is_narrow(value))


def changed(value: Any, device: torch.device, shadow: Shadow, kept: Collection[int]) -> Any:
    """The tensors whose ids are `kept` stay as they are, since the op writes to them."""
    if not must_change(value, device):
        return value
    if isinstance(value, torch.device):
        return CPU
    if isinstance(value, torch.dtype):
        return torch.complex128 if value is torch.complex64 else torch.float64
    return map_tensors(lambda tensor: tensor if id(tensor) in kept else _adopted(tensor, device, shadow), value)


def _is_elsewhere(tensor: Tensor, device: torch.device) -> bool:
    return tensor.is_cpu != (device.type == "cpu") and not tensor.is_meta


def _adopted(tensor: Tensor, device: torch.device, shadow: Shadow) -> Tensor:
    """A constant that the reference brought along may be narrow, or on another device. Widening it is exact."""
    if is_narrow(tensor.dtype):
        tensor = tensor.double()
    if _is_elsewhere(tensor, device):
        error, tensor = shadow.get(tensor), tensor.to(device)
        shadow.put(tensor, error)
    return tensor
