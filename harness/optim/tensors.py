"""Tensor operations that the optimizers share."""

from collections.abc import Iterable

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor))


def all_true(flags: Iterable[Tensor]) -> bool:
    """Waits once for each device, not once for each flag."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for flag in flags:
        by_device.setdefault(flag.device, []).append(flag)
    return all(bool(torch.stack(group).all()) for group in by_device.values())


def all_finite(tensors: Iterable[Tensor]) -> bool:
    return all_true(tensor.isfinite().all() for tensor in tensors)
