"""The float formats that NumPy lacks, which Triton's interpreter holds as their bits, and rounding to any format."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

Array = NDArray[Any]

_NATIVE = {"fp16": np.float16, "fp32": np.float32, "fp64": np.float64}
# The value of each byte.
_FP8 = {
    name: torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().numpy()
    for name, dtype in (("fp8e4nv", torch.float8_e4m3fn), ("fp8e5", torch.float8_e5m2))
}
_FP8_NAN, _FP8_SIGN = 0x7F, 0x80


def is_bits(dtype: tl.dtype) -> bool:
    return bool(dtype.name == "bf16" or dtype.name.startswith("fp8"))


def decoded(data: Array, dtype: tl.dtype) -> Array:
    """The values, as a type that NumPy can compute with. This is exact."""
    if dtype.name == "bf16":
        return (data.astype(np.uint32) << 16).view(np.float32)
    return _fp8_values(dtype)[data] if is_bits(dtype) else data


def encoded(values: Array, dtype: tl.dtype, *, toward_zero: bool = False) -> Array:
    """Rounded once, to nearest even. As on an NVIDIA GPU, fp8 saturates, and so does whatever rounds toward zero."""
    if dtype.name in _NATIVE and not toward_zero:
        return values.astype(_NATIVE[dtype.name])
    bits, lowest = dtype.fp_mantissa_width, 1 - dtype.exponent_bias
    near = rounded(values, bits, lowest, toward_zero=toward_zero)
    if toward_zero and not dtype.is_fp8():
        largest = (2 - 2.0**-bits) * 2.0**dtype.exponent_bias
        near = np.where(np.isinf(values), near, near.clip(-largest, largest))
    if dtype.name in _NATIVE:
        return near.astype(_NATIVE[dtype.name])
    if dtype.name == "bf16":
        return (near.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    positive = _fp8_values(dtype)[:_FP8_SIGN]
    finite = positive[np.isfinite(positive)]
    codes = np.searchsorted(finite, np.minimum(np.abs(near), finite[-1])) + _FP8_SIGN * np.signbit(near)
    return np.where(np.isnan(near), _FP8_NAN, codes).astype(np.uint8)


def rounded(values: Array, bits: int, lowest_exponent: int = -126, *, toward_zero: bool = False) -> Array:
    """In float64, with that many bits after the leading one."""
    wide = values.astype(np.float64)
    exponent = np.maximum(np.frexp(wide)[1] - 1, lowest_exponent)
    in_ulps = np.ldexp(wide, bits - exponent)
    near: Array = np.ldexp(np.trunc(in_ulps) if toward_zero else np.rint(in_ulps), exponent - bits)
    return near


def _fp8_values(dtype: tl.dtype) -> Array:
    if dtype.name not in _FP8:
        raise NotImplementedError(f"a kernel that computes in {dtype.name} cannot be interpreted")
    values: Array = _FP8[dtype.name]
    return values
