"""Memory for large tensors. Touching fresh pages takes longer than most arithmetic on them, unless they are huge ones.

NumPy asks the system for huge pages, and torch does not.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LEAST_BYTES = 2**23
# As torch aligns its own.
_ALIGNMENT = 64


def gets_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """On the CPU, from the functions below."""
    return math.prod(shape) * dtype.itemsize >= _LEAST_BYTES


def unwritten(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A contiguous tensor. A large one cannot be resized."""
    if not gets_huge_pages(shape, dtype) or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.frombuffer(memory[start : start + size], dtype=dtype).view(shape).detach()


def unwritten_like(tensor: Tensor) -> Tensor:
    return unwritten(tensor.shape, tensor.dtype, tensor.device)


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy."""
    if not gets_huge_pages(tensor.shape, dtype) or not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
    return unwritten(tensor.shape, dtype, tensor.device).copy_(tensor)


def copied(tensor: Tensor, device: str, dtype: torch.dtype) -> Tensor:
    """A copy with the same layout."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    # One that must change its dtype comes to the CPU first, since its own device may lack that dtype.
    if device == "cpu" and is_plain and tensor.is_contiguous() and (tensor.is_cpu or dtype != tensor.dtype):
        return converted(tensor.cpu(), dtype)
    return tensor.to(device, dtype, copy=True)
