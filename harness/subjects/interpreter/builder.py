"""Triton's interpreter computes each op in a method of its builder. These are those that differ from a GPU's."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as memory
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from . import libdevice
from .floats import Array, decoded, encoded, is_bits, rounded
from .record import Interpretation
from .source import place_in_kernel

# It is finite, so a kernel may multiply it by zero. Its signs show in a maximum and in a minimum, and do not cancel.
_FLOAT_JUNK = np.array([23.0, -11.0])
# It is not zero, and is still a valid index.
_INTEGER_JUNK = 1
_TF32_BITS, _BF16_BITS = 10, 7
# For each `input_precision` that splits its operands: the bits of a piece, and the number of pieces.
_SPLITS = {"TF32x3": (_TF32_BITS, 2), "BF16x3": (_BF16_BITS, 2), "BF16x6": (_BF16_BITS, 3)}


def numpy_dtype(kind: tl.dtype) -> Any:
    """In the place of Triton's own function, which builds a whole table at each call."""
    return np.dtype(np.uint64) if kind.scalar.is_ptr() else _numpy_dtype_of(kind.scalar)


_numpy_dtype_of = functools.cache(_get_np_dtype)


def _values(handle: TensorHandle) -> Array:
    return decoded(handle.data, handle.dtype.scalar)


def _handle(values: Array, dtype: tl.dtype, *, toward_zero: bool = False) -> TensorHandle:
    if dtype.is_floating():
        return TensorHandle(encoded(values, dtype, toward_zero=toward_zero), dtype)
    return TensorHandle(values.astype(numpy_dtype(dtype)), dtype)


class Builder(InterpreterBuilder):  # type: ignore[misc]
    def __init__(self, record: Interpretation) -> None:
        super().__init__()
        self._record = record
        precisions = ("tf32", "ieee", *(name.lower() for name in _SPLITS))
        # The check for overflow repeats integer arithmetic in 64 bits, for assertions that are then ignored.
        self.options: Any = replace(self.options, sanitize_overflow=False, allowed_dot_input_precisions=precisions)

    def get_bf16(self, value: float) -> TensorHandle:
        return _handle(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        record, target = self._record, dtype.scalar
        if not record.is_subject and source.dtype.scalar.is_fp64() and target.is_floating():
            record.reference_bits = min(record.reference_bits, target.primitive_bitwidth)
        return _handle(_values(source), target)

    def create_fp_to_fp(self, source: TensorHandle, dtype: tl.dtype, rounding: Any) -> TensorHandle:
        return _handle(_values(source), dtype.scalar, toward_zero=getattr(rounding, "name", "") == "RTZ")

    def unary_op(self, x: TensorHandle, op: Callable[..., Array]) -> TensorHandle:
        return _handle(op(_values(x)), x.dtype.scalar)

    def binary_op(self, x: TensorHandle, y: TensorHandle, op: Callable[..., Array]) -> TensorHandle:
        dtype = x.dtype.scalar
        if not is_bits(dtype):
            result = super().binary_op(x, y, op)
            # Triton gives a comparison the type of its operands, which would mislead a later cast.
            return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        values = op(_values(x), _values(y))
        return _handle(values, tl.int1 if values.dtype == bool else dtype)

    def create_minnumf(self, x: TensorHandle, y: TensorHandle) -> TensorHandle:
        return self.binary_op(x, y, np.fmin)

    def create_maxnumf(self, x: TensorHandle, y: TensorHandle) -> TensorHandle:
        return self.binary_op(x, y, np.fmax)

    def create_clampf(self, x: TensorHandle, low: TensorHandle, high: TensorHandle, nans: Any) -> TensorHandle:
        larger, smaller = (np.fmax, np.fmin) if nans.name == "NONE" else (np.maximum, np.minimum)
        return self.binary_op(self.binary_op(x, low, larger), high, smaller)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return _handle(_values(x).astype(np.float64) * _values(y) + _values(z), z.dtype.scalar)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, args: Sequence[TensorHandle], dtype: tl.dtype, is_pure: bool
    ) -> TensorHandle:
        function = libdevice.function_named(symbol)
        return _handle(function(*(_values(arg).astype(np.float64) for arg in args)), dtype.scalar)

    def create_inline_asm(self, *args: Any) -> None:
        raise NotImplementedError("a kernel with inline assembly cannot be interpreted")

    def create_dot(self, a: TensorHandle, b: TensorHandle, sums: TensorHandle, precision: Any, *_: Any) -> TensorHandle:
        left, right, dtype = _values(a), _values(b), sums.dtype.scalar
        if not dtype.is_floating() or dtype.is_fp64():
            return _handle(np.matmul(left, right, dtype=sums.data.dtype) + sums.data, dtype)
        name = precision.name if a.dtype.scalar.is_fp32() and self._record.is_subject else "IEEE"
        pairs = [(left, right)]
        if name == "TF32":
            self._record.tf32_dots[place_in_kernel()] = None
            # Tensor cores ignore the last 13 bits.
            pairs = [(rounded(left, _TF32_BITS, toward_zero=True), rounded(right, _TF32_BITS, toward_zero=True))]
        elif name in _SPLITS:
            bits, count = _SPLITS[name]
            lefts, rights = _pieces(left, bits, count), _pieces(right, bits, count)
            pairs = [(lefts[i], rights[j]) for i in range(count) for j in range(count - i)]
        products = [np.matmul(x.astype(np.float32), y.astype(np.float32)) for x, y in pairs]
        # An infinity spoils the products with the smaller pieces, and must come through the largest.
        corrections = sum(np.nan_to_num(product, posinf=0, neginf=0) for product in products[1:])
        return _handle(products[0] + corrections + sums.data, dtype)

    def create_masked_load(
        self, pointers: TensorHandle, mask: Any, other: TensorHandle | None, *args: Any, **keywords: Any
    ) -> TensorHandle:
        # Older releases give a block pointer's mask as a plain array.
        mask = TensorHandle(mask, tl.int1) if isinstance(mask, np.ndarray) else mask
        if other is None and not self._record.zero_lanes and not mask.data.all():
            self._record.undefined_loads[place_in_kernel()] = None
            other = self._junk(pointers.data.shape, pointers.get_element_ty())
        return super().create_masked_load(pointers, mask, other, *args, **keywords)

    def _junk(self, shape: tuple[int, ...], dtype: tl.dtype) -> TensorHandle:
        if not dtype.is_floating():
            return _handle(np.full(shape, _INTEGER_JUNK), dtype)
        # Even a single undefined lane gets both signs, in neighbouring rows or programs.
        turns = sum(np.indices(shape, sparse=True)) + sum(self.grid_idx)
        return _handle(_FLOAT_JUNK[turns % 2], dtype)

    def create_atomic_rmw(
        self, op: Any, pointers: TensorHandle, terms: TensorHandle, mask: TensorHandle, *args: Any
    ) -> TensorHandle:
        if op.name != "FADD" or not terms.dtype.scalar.is_bf16():
            return super().create_atomic_rmw(op, pointers, terms, mask, *args)
        # Lanes that share an address take turns.
        before, waiting = np.zeros_like(terms.data), np.flatnonzero(mask.data)
        while len(waiting):
            lanes = waiting[np.unique(pointers.data.flat[waiting], return_index=True)[1]]
            addresses, everywhere = pointers.data.flat[lanes], np.ones(len(lanes), bool)
            old = before.flat[lanes] = memory.load(addresses, everywhere, before.flat[lanes], before.dtype)
            new = decoded(old, tl.bfloat16) + _values(terms).flat[lanes]
            memory.store(addresses, encoded(new, tl.bfloat16), everywhere)
            waiting = np.setdiff1d(waiting, lanes)
        return TensorHandle(before, tl.bfloat16)


def _pieces(values: Array, bits: int, count: int) -> list[Array]:
    """Numbers of that many bits, largest first, whose sum comes ever nearer to the values."""
    pieces: list[Array] = []
    for _ in range(count):
        pieces.append(rounded(values - sum(pieces), bits))
    return pieces
