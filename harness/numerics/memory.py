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


def unwritten(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A contiguous tensor. A large one cannot be resized."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_BYTES or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.frombuffer(memory[start : start + size], dtype=dtype).view(shape).detach()


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy."""
    if tensor.numel() * dtype.itemsize < _LEAST_BYTES or not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
    return unwritten(tensor.shape, dtype, tensor.device).copy_(tensor)


def copied(tensor: Tensor, device: str, dtype: torch.dtype) -> Tensor:
    """A copy with the same layout."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    # One that must change its dtype comes to the CPU first, since its own device may lack that dtype.
    if device == "cpu" and is_plain and tensor.is_contiguous() and (tensor.is_cpu or dtype != tensor.dtype):
        return converted(tensor.cpu(), dtype)
    return tensor.to(device, dtype, copy=True)
