"""Reductions and scans, as a tree of the kernel's own combining function.

So a sum of bf16 is rounded at each step, as on a GPU. Triton's interpreter would add the bits as integers.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import ReduceOps, ScanOps, TensorHandle

from .floats import Array
from .program import BranchOnBlock, Program

# For numbers of 32 bits or more NumPy does these as well as the tree would, and is much faster.
_QUICK = ("_sum_combine", "_elementwise_max", "_elementwise_min", "_argmax_combine_tie_break_left")


def reduce(program: Program, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    blocks, axis, keep_dims = _blocks(input), _constant(axis), bool(keep_dims)
    is_quick = any(combine_fn is getattr(tl.standard, name) for name in _QUICK)
    if is_quick and blocks[0].dtype.primitive_bitwidth >= 32 and not np.isnan(blocks[0].handle.data).any():
        return _like(input, ReduceOps(axis, combine_fn, keep_dims).apply(blocks))
    shape, combine = blocks[0].handle.data.shape, program.function(combine_fn)
    rows = [block.handle.data.ravel() if axis is None else np.moveaxis(block.handle.data, axis, 0) for block in blocks]
    try:
        while len(rows[0]) > 1:
            rows = _combined(combine, blocks, [row[0::2] for row in rows], [row[1::2] for row in rows])
    except BranchOnBlock:
        # It takes only scalars, which Triton's own loop gives it.
        along = None if axis is None else axis % len(shape)
        return _like(input, ReduceOps(along, SimpleNamespace(fn=combine), keep_dims).apply(blocks))
    results = [row.reshape([1] * len(shape)) if axis is None else np.moveaxis(row, 0, axis) for row in rows]
    if not keep_dims:
        results = [result.squeeze(axis) for result in results]
    return _like(input, [_tensor(result, block.dtype) for result, block in zip(results, blocks, strict=True)])


def scan(program: Program, input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    blocks, combine = _blocks(input), program.function(combine_fn)
    axis, direction = _constant(axis) % len(blocks[0].shape), -1 if reverse else 1
    rows = [np.moveaxis(block.handle.data, axis, 0)[::direction] for block in blocks]
    reach = 1
    try:
        while reach < len(rows[0]):
            tails = _combined(combine, blocks, [row[:-reach] for row in rows], [row[reach:] for row in rows])
            rows = [np.concatenate([row[:reach], tail]) for row, tail in zip(rows, tails, strict=True)]
            reach *= 2
    except BranchOnBlock:
        return _like(input, ScanOps(axis, SimpleNamespace(fn=combine), bool(reverse)).apply(blocks))
    results = [np.moveaxis(row[::direction], 0, axis) for row in rows]
    return _like(input, [_tensor(result, block.dtype) for result, block in zip(results, blocks, strict=True)])


def _combined(
    combine: Callable[..., Any], blocks: Sequence[tl.tensor], earlier: Sequence[Array], later: Sequence[Array]
) -> list[Array]:
    shape = earlier[0].shape
    # A block must have a power of two of elements, so some are repeated.
    count, length = earlier[0].size, 1 << (earlier[0].size - 1).bit_length()
    dtypes = [block.dtype for block in blocks] * 2
    operands = [_tensor(np.resize(data, length), dtype) for data, dtype in zip([*earlier, *later], dtypes, strict=True)]
    return [result.handle.data[:count].reshape(shape) for result in _blocks(combine(*operands))]


def _tensor(data: Array, dtype: tl.dtype) -> tl.tensor:
    """The interpreter holds a scalar as an array of one element."""
    kind = tl.block_type(dtype, list(data.shape)) if data.shape else dtype
    return tl.tensor(TensorHandle(np.ascontiguousarray(data), dtype), kind)


def _blocks(value: Any) -> tuple[tl.tensor, ...]:
    return (value,) if isinstance(value, tl.tensor) else tuple(value)


def _like(input: Any, results: Sequence[tl.tensor]) -> Any:
    return results[0] if isinstance(input, tl.tensor) else tuple(results)


def _constant(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value
