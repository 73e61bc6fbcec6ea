"""The gaps between a format's values, and exact rounding to it, for float32 or float64 tensors on any device."""

import functools

import torch
from torch import Tensor

from .formats import Format

# The integers as wide as a float, and how many of their bits are its fraction.
LAYOUTS = {torch.float32: (torch.int32, 23), torch.float64: (torch.int64, 52)}
EXPONENT_BITS = {torch.float32: 0xFF << 23, torch.float64: 0x7FF << 52}


@functools.lru_cache(256)
def _constant(value: float, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device="cpu")


def operand(value: float, like: Tensor) -> Tensor | float:
    """One of a few constants. torch takes as long to make a tensor of a number as to multiply thousands of elements."""
    return _constant(value, like.dtype) if like.is_cpu else value


def binades(values: Tensor) -> Tensor:
    """The power of two at or below each size. It is 0 for a subnormal, and infinite for infinity and NaN."""
    bits = values.view(LAYOUTS[values.dtype][0])
    return torch.bitwise_and(bits, operand(EXPONENT_BITS[values.dtype], bits)).view(values.dtype)


def ulp(values: Tensor, fmt: Format, times: float = 1.0) -> Tensor:
    """The gap between neighbours in each value's binade. Infinity and NaN get the largest gap."""
    return binades(values).clamp_(fmt.tiny, fmt.last_binade).mul_(operand(fmt.eps * times, values))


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
    # A division by zero, since `torch.where` takes many times as long.
    is_in_range = nearest.abs().le_(operand(fmt.max, nearest))
    return nearest.div_(is_in_range)


def elements(tensor: Tensor) -> Tensor:
    """In row-major order; a complex one gives two. The result may share the memory."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().flatten()


def flat(tensor: Tensor) -> Tensor:
    """`elements`, in float64."""
    return elements(tensor).double()
