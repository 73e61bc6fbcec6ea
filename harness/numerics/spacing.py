"""The gaps between a format's values, and exact rounding to it, for float32 or float64 tensors on any device."""

import math

import torch
from torch import Tensor

from .formats import Format

# As tensors, since an op takes longer to wrap a Python number than to run on a small sample.
_EXPONENT_BITS = {
    torch.float32: torch.tensor(0xFF << 23, dtype=torch.int32, device="cpu"),
    torch.float64: torch.tensor(0x7FF << 52, dtype=torch.int64, device="cpu"),
}


def ulp(values: Tensor, fmt: Format, times: float = 1.0) -> Tensor:
    """The gap between neighbours in each value's binade. Infinity and NaN get the largest gap."""
    exponent = _EXPONENT_BITS[values.dtype]
    binades = (values.view(exponent.dtype) & exponent).view(values.dtype)
    return binades.clamp_(fmt.tiny, fmt.last_binade).mul_(fmt.eps * times)


def as_held(values: Tensor, fmt: Format) -> Tensor:
    """What a cast sees of the values: a scale drops the sign, and takes its smallest value for anything less."""
    return values.abs().clamp_(min=fmt.tiny) if fmt.is_scale else values


def rounded(values: Tensor, fmt: Format) -> Tensor:
    """To nearest, ties to even, in one step: torch's cast from float64 to 16 bits rounds twice.

    NaN stays NaN. An overflow gives infinity, even in a format that has none.
    """
    values = as_held(values, fmt)
    gaps = ulp(values, fmt)
    nearest = (values / gaps).round_().mul_(gaps)
    if not fmt.has_negative_zero:
        nearest += 0.0
    return torch.where(nearest.abs() > fmt.max, nearest * math.inf, nearest)


def flat(tensor: Tensor) -> Tensor:
    """The elements in row-major order, in float64; a complex one gives two. The result may share the memory."""
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().double().reshape(-1)
