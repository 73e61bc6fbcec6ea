"""Float formats as plain data, and exact rounding to them. All arrays are NumPy float64."""

import functools
import math
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from ..spec.vocabulary import DTYPES, FP4_DTYPES
from .memory import converted

Array = NDArray[np.float64]
# So many float64 values, and a few temporaries like them, stay in the CPU's cache.
SPAN = 2**16
CPU = torch.device("cpu")
_EXPONENT_BITS = np.int64(0x7FF << 52)
_LONG_NAMES = DTYPES | FP4_DTYPES
_SHORT_NAMES = {long: short for short, long in _LONG_NAMES.items()}


@dataclass(frozen=True)
class Format:
    eps: float  # the gap above 1
    tiny: float  # the smallest normal value
    max: float
    bits: int
    has_infinity: bool = True
    has_negative_zero: bool = True
    is_scale: bool = False  # it holds powers of two alone, with no sign and no zero

    @classmethod
    @functools.cache
    def of(cls, dtype: torch.dtype) -> "Format":
        """For a complex dtype, the format of its parts."""
        if (name := str(dtype).removeprefix("torch.")) in _IRREGULAR:
            return _IRREGULAR[name]
        info = torch.finfo(dtype)
        return cls(info.eps, info.tiny, info.max, info.bits)

    @functools.cached_property
    def last_binade(self) -> float:
        return math.ldexp(0.5, math.frexp(self.max)[1])

    @property
    def top(self) -> float:
        """Where infinity stands as an ordinary neighbour of `max`."""
        return self.max + self.last_binade * self.eps if self.bits < 64 else self.max

    def ulp(self, values: Array, times: float = 1.0) -> Array:
        """The gap between neighbours in each value's binade. Infinity and NaN get the largest gap."""
        gaps: Array = np.asarray(np.asarray(values).view(np.int64) & _EXPONENT_BITS).view(np.float64)
        gaps.clip(self.tiny, self.last_binade, out=gaps)
        gaps *= self.eps * times
        return gaps

    def as_held(self, values: Array) -> Array:
        """What a cast sees of the values: a scale drops the sign, and takes its smallest value for anything less."""
        return np.maximum(np.abs(values), self.tiny) if self.is_scale else values

    def round(self, values: Array) -> Array:
        """To nearest, ties to even, in one step: torch's cast from float64 to 16 bits rounds twice.

        NaN stays NaN. An overflow gives infinity, even in a format that has none.
        """
        values = self.as_held(values)
        gaps = self.ulp(values)
        with np.errstate(over="ignore", invalid="ignore"):
            rounded = np.rint(values / gaps) * gaps
            if not self.has_negative_zero:
                rounded += 0.0
            return np.where(np.abs(rounded) > self.max, np.copysign(np.inf, rounded), rounded)


# The formats that depart from IEEE 754's pattern. `torch.finfo` does not say how, and has the wrong eps for e5m2fnuz.
_IRREGULAR = {
    "float8_e4m3fn": Format(2**-3, 2**-6, 448.0, 8, has_infinity=False),
    "float8_e4m3fnuz": Format(2**-3, 2**-7, 240.0, 8, has_infinity=False, has_negative_zero=False),
    "float8_e5m2fnuz": Format(2**-2, 2**-15, 57344.0, 8, has_infinity=False, has_negative_zero=False),
    "float8_e8m0fnu": Format(1.0, 2**-127, 2.0**127, 8, has_infinity=False, has_negative_zero=False, is_scale=True),
    "float4_e2m1fn_x2": Format(2**-1, 1.0, 6.0, 4, has_infinity=False),
}


def is_narrow(dtype: object) -> TypeGuard[torch.dtype]:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype != torch.float64


def has_fractions(tensor: torch.Tensor) -> bool:
    """Whether it holds floats, be they real or complex."""
    return tensor.is_floating_point() or tensor.is_complex()


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, _LONG_NAMES.get(name, name))
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def spans(length: int) -> list[slice]:
    return [slice(start, start + SPAN) for start in range(0, length, SPAN)]


def rounded_tensor(values: Array, dtype: torch.dtype) -> torch.Tensor:
    if np.size(values) > SPAN:
        flat, result = values.reshape(-1), torch.empty(values.size, dtype=dtype, device="cpu")
        for span in spans(flat.size):
            result[span] = rounded_tensor(flat[span], dtype)
        return result.view(values.shape)
    if dtype.is_floating_point:
        fmt, values = Format.of(dtype), np.asarray(values, dtype=np.float64)
        if fmt.bits == 8:
            # The suites reach past fp8's range, and torch's versions differ on what a cast makes of that.
            infinite = values if fmt.has_infinity else np.nan
            values = np.where(np.isinf(values), infinite, np.clip(values, -fmt.max, fmt.max))
        values = fmt.round(values)
    return torch.from_numpy(np.array(values)).to(dtype)


def widened(tensor: torch.Tensor, device: torch.device = CPU, precision: torch.dtype = torch.float64) -> torch.Tensor:
    """A contiguous copy on that device, in that precision if it holds floats."""
    dtype = torch.complex128 if tensor.is_complex() else precision if tensor.is_floating_point() else tensor.dtype
    return converted(tensor.detach().to(device), dtype)


def flat_array(tensor: torch.Tensor) -> Array:
    """The elements in row-major order; a complex one gives two. The result may share the tensor's memory."""
    if tensor.dtype != torch.float64:
        tensor = tensor.detach().cpu()
        tensor = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()
    return tensor.numpy(force=tensor.requires_grad or tensor.is_neg() or not tensor.is_cpu).reshape(-1)
