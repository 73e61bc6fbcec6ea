"""Measures one comparison. It changes neither side, draws no random number, and keeps no reference."""

import functools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from . import private
from .tally import MARGIN, Tally
from .watch import ASSERT_CLOSE, Comparison

EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
EPS |= {"complex128": EPS["float64"], "complex64": EPS["float32"], "complex32": EPS["float16"]}
# As the manual of `assert_close` has them. Other dtypes must be equal.
_DEFAULTS = {"float64": (1e-7, 1e-7), "float32": (1.3e-6, 1e-5), "float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5)}
_DEFAULTS |= {"complex128": _DEFAULTS["float64"], "complex64": _DEFAULTS["float32"], "complex32": _DEFAULTS["float16"]}
# Blocks fit a CPU's cache, and take little of an accelerator's memory.
_CPU_BLOCK, _DEVICE_BLOCK = 2**15, 2**22
_TINY = 2.0**-126


class Seen(NamedTuple):
    """Of the elements that are finite on both sides. Each figure is the largest."""

    error: float = 0.0
    used: float = 0.0
    excess: float = 0.0  # the error that a relative tolerance of one rounding leaves over
    peak: float = 0.0


def measure(comparison: Comparison, narrowed: str | None, expects_zeros: bool) -> Iterator[tuple[str, Tally]]:
    """The dtype and the figures of each pair of tensors. `narrowed` is a dtype that the values may have had before."""
    pairs = [(comparison.actual, comparison.expected)]
    if comparison.function == ASSERT_CLOSE:
        pairs = list(_pairs(*pairs[0]))
    for actual, expected in pairs:
        has_tensor = _is_tensor(actual) or _is_tensor(expected)
        dtype = "unknown"
        try:
            with private.unobserved() if has_tensor else nullcontext(), np.errstate(all="ignore"):
                sides = _as_array(actual), _as_array(expected)
                dtypes = [_dtype_name(side.dtype) for side in sides]
                dtype = max(dtypes, key=lambda name: EPS.get(name, 0.0))
                if narrowed is not None and EPS[narrowed] > EPS.get(dtype, 1.0):
                    dtype = f"{narrowed} as {dtype}"
                rtol, atol = comparison.rtol, comparison.atol
                if rtol is None:
                    rtol, atol = max(_DEFAULTS.get(name, (0.0, 0.0)) for name in dtypes)
                eps = EPS.get(dtype.partition(" ")[0], 0.0)
                tally = _tally(*sides, _number(rtol), _number(atol), eps, expects_zeros)
                tally.same_tensor = int(_is_same(actual, expected) and not tally.without_values)
        except Exception:
            # Such as objects, a tolerance for each element, or a lack of memory. The report counts them.
            tally = Tally(comparisons=1, unmeasured=1)
        yield dtype, tally


def _number(tolerance: Any) -> float:
    return float(tolerance.item() if hasattr(tolerance, "item") else tolerance)


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _pairs(actual: Any, expected: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        for key in actual:
            if key in expected:
                yield from _pairs(actual[key], expected[key])
    elif isinstance(actual, Sequence) and isinstance(expected, Sequence) and not isinstance(actual, str):
        if all(isinstance(item, int | float | complex) for item in actual):
            yield actual, expected
        else:
            for pair in zip(actual, expected, strict=False):
                yield from _pairs(*pair)
    elif actual is not None:
        yield actual, expected


def _as_array(value: Any) -> Any:
    if not _is_tensor(value):
        array = np.asanyarray(value)
        return array.astype(np.result_type(array, np.float16)).filled(np.nan) if hasattr(array, "filled") else array
    if not private.is_plain(value):
        raise TypeError("a tensor subclass computes its values")
    if value.is_quantized:
        return value.dequantize()
    is_dense = value.layout == sys.modules["torch"].strided
    return value.detach() if is_dense or value.numel() > _DEVICE_BLOCK else value.detach().to_dense()


def _is_same(actual: Any, expected: Any) -> bool:
    """Whether both are the same elements in memory."""
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        return np.may_share_memory(actual, expected) and actual.__array_interface__ == expected.__array_interface__
    if not (_is_tensor(actual) and _is_tensor(expected)) or actual.layout != sys.modules["torch"].strided:
        return actual is expected and _is_tensor(actual)
    if actual.data_ptr() != expected.data_ptr() or not actual.data_ptr():
        return False
    first, second = ((x.device, x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()) for x in (actual, expected))
    return first == second


def _blocks(actual: Any, expected: Any) -> Iterator[tuple[Any, Any]]:
    """Both sides in at least fp32, as NumPy arrays, which are quicker, unless they are large and on an accelerator."""
    names = _dtype_name(actual.dtype), _dtype_name(expected.dtype)
    is_narrow = all(EPS.get(name, 0.0) >= EPS["float32"] for name in names)
    wide = "complex128" if any("complex" in name for name in names) else "float32" if is_narrow else "float64"
    if _is_tensor(actual) and _is_tensor(expected) and max(actual.numel(), expected.numel()) > _CPU_BLOCK:
        torch = sys.modules["torch"]
        flat = [side.reshape(-1) for side in torch.broadcast_tensors(actual, expected)]
        size, dtype = _CPU_BLOCK if actual.is_cpu else _DEVICE_BLOCK, getattr(torch, wide)
        for first, second in zip(flat[0].split(size), flat[1].split(size), strict=True):
            if actual.is_cpu:
                yield _on_host(first, wide), _on_host(second, wide)
            else:
                yield first.to(dtype), second.to(first.device, dtype)
        return
    arrays = [_on_host(side, wide) for side in (actual, expected)]
    if arrays[0].shape != arrays[1].shape:
        arrays = list(np.broadcast_arrays(*arrays))
    first, second = arrays[0].reshape(-1), arrays[1].reshape(-1)
    for start in range(0, first.size, _CPU_BLOCK):
        block = slice(start, start + _CPU_BLOCK)
        yield first[block].astype(wide, copy=False), second[block].astype(wide, copy=False)


def _on_host(side: Any, wide: str) -> Any:
    if not _is_tensor(side):
        return np.asarray(side)
    # A copy, since torch never again resizes a storage that NumPy has seen.
    return side.to("cpu", getattr(sys.modules["torch"], wide), copy=True).numpy()


def _seen(actual: Any, expected: Any, rtol: float, atol: float, rounding: float) -> Seen | None:
    """In operators that NumPy and torch share. None if no element is finite on both sides."""
    error, size = abs(actual - expected), abs(expected)
    largest = float(error.max())
    if not math.isfinite(largest):
        is_finite = error < math.inf
        error, size = error[is_finite], size[is_finite]
        if not len(error):
            return None
        largest = float(error.max())
    peak = float(size.max())
    if largest == 0:
        return Seen(peak=peak)
    excess = float((error - size * rounding).max())
    size *= rtol
    size += atol or (_TINY if size.itemsize == 4 else sys.float_info.min)
    error /= size
    return Seen(largest, float(error.max()), excess, peak)


def _tally(actual: Any, expected: Any, rtol: float, atol: float, eps: float, expects_zeros: bool) -> Tally:
    # Wider dtypes differ by more ulps between machines, since their sums are not kept in a still wider one.
    rounding = eps * (4 if eps >= EPS["float16"] else 16 if eps >= EPS["float32"] else 4096)
    found, elements, is_all_finite = [], 0, True
    for first, second in _blocks(actual, expected):
        elements += len(first)
        if (seen := _seen(first, second, rtol, atol, min(rtol, rounding) / MARGIN)) is not None:
            found.append(seen)
        if seen is None or (is_all_finite and seen.peak * (1 - rtol) <= atol):
            is_all_finite = seen is not None and math.isfinite(float(abs(second).max()))
    tally = Tally(comparisons=1, rtol=rtol, atol=atol, least_rtol=rtol, least_atol=atol, rounding=rounding)
    if not found:
        tally.without_values = 1
        return tally
    tally.error, tally.used, excess, peak = map(max, zip(*found, strict=True))
    tally.needed_atol = max(MARGIN * excess, rounding * peak / 8)
    if peak == 0 or expects_zeros:
        tally.against_zeros = 1
        return tally
    tally.catches, tally.least_peak, tally.fewest_elements = rtol + atol / peak, peak, elements
    # Zeros would not match an expected infinity or NaN.
    tally.zeros_pass = int(tally.catches >= 1 and is_all_finite)
    return tally
