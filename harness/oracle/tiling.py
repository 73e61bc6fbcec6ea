"""The errors of a large op, a tile at a time, so that the many steps of its formula stay in the cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from ..numerics.pieces import WHOLE, tiles
from .call import Call, Errors, map_tensors
from .decompositions import layer_norm_columns
from .findings import Observer
from .private import Function
from .rules.linear import MATRIX_PRODUCTS

ErrorsOf = Callable[[Call, Function | None], Errors]
_TILE = 2**18
# An accelerator has no cache to fit, and pays for each launch. There, tiles only limit the memory.
_ACCELERATOR_TILE = 2**24
# A matmul is slow on few rows or columns, and each of its tiles takes the sizes of the smaller operand again.
_MATMUL_TILE, _LEAST_LINES = 2**20, 256
_SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data")


def errors_in_tiles(call: Call, formula: Function | None, errors_of: ErrorsOf, observer: Observer) -> Errors | None:
    """None if the op is not worth cutting, or cannot be cut. `formula` is its decomposition, unless it has a rule."""
    out = call.out
    size = _TILE if out.is_cpu else _ACCELERATOR_TILE
    whole = _whole_dims(call, formula is not None) if out.numel() > 1.5 * size else None
    if whole is None or math.prod(out.shape[: out.dim() - whole]) < 2:
        return None
    by_rows = list(tiles(out.shape, whole, size))
    if call.op.name != "native_layer_norm_backward":
        return _tiled(call, by_rows, lambda tile: errors_of(tile, formula), observer)
    # The input's gradient goes row by row, and those of the parameters column by column.
    rows = replace(call, args=(*call.args[:-1], [True, False, False]), outputs=call.outputs[:1])
    found = _tiled(rows, by_rows, lambda tile: errors_of(tile, formula), observer)
    width, step = out.shape[-1], max(size * out.shape[-1] // out.numel(), 4)
    by_columns = [(*[slice(None)] * (out.dim() - 1), slice(at, at + step)) for at in range(0, width, step)]
    columns = replace(call, args=(*call.args[:-1], [False, *call.args[-1][1:]]), outputs=call.outputs[1:])
    if columns.outputs:
        found += _tiled(columns, by_columns, lambda tile: errors_of(tile, layer_norm_columns), observer)
    return found


def matmul_errors_in_tiles(call: Call, errors_of: Callable[[Call], Errors]) -> Errors | None:
    """None if it is not worth cutting. In attention, most of the work is on the sizes of one large matrix."""
    out, (left, right) = call.out, call.data[-2:]
    size = _MATMUL_TILE if out.is_cpu else _ACCELERATOR_TILE
    largest = max(out.numel(), left.numel(), right.numel())
    if call.op.name not in MATRIX_PRODUCTS or largest < 2 * size or not (out.numel() and left.numel()):
        return None
    errors = call.shadow.filled(out, 0.0)
    for *batch, rows, columns in _tiles_of_product(left, right, math.ceil(largest / size)):
        index = (*batch, rows, columns)
        biases = [bias.expand(out.shape)[index] for bias in call.data[:-2]]
        args = (*biases, left[(*batch, rows)], right[(*batch, WHOLE, columns)])
        (error,) = errors_of(replace(call, args=args, outputs=[out[index]]))
        if error is not None:
            errors[index] = error
    return [errors]


def _tiles_of_product(left: Tensor, right: Tensor, count: int) -> Iterator[tuple[slice, ...]]:
    """About so many. Each cuts the larger operand, and reads the other whole."""
    *batch, rows, _ = left.shape
    by_rows = left.numel() >= right.numel()
    shape = (*batch, rows if by_rows else right.shape[-1])
    for index in tiles(shape, 0, max(math.prod(shape) // count, _LEAST_LINES)):
        *entries, lines = (*index, WHOLE)[: len(shape)]
        yield (*entries, lines, WHOLE) if by_rows else (*entries, WHOLE, lines)


def _whole_dims(call: Call, has_steps: bool) -> int | None:
    """How many of the last dimensions a tile must hold whole."""
    out, name, named = call.out, call.op.name, call.named
    if name in _SOFTMAXES:
        return int(out.dim() - named["dim"] % out.dim())
    if name == "native_layer_norm" or (name == "native_layer_norm_backward" and named["output_mask"][0]):
        return len(named["normalized_shape"])
    if name in ("_weight_norm_interface", "_weight_norm_interface_backward"):
        by_rows = named["dim"] == 0 and all(tensor.dim() == out.dim() for tensor in (*call.data, *call.outputs))
        return out.dim() - 1 if by_rows else None
    # Every tile would repeat a step on an operand that broadcasts, and count its roundings as new ones.
    repeats = has_steps and any(tensor.shape != out.shape for tensor in call.data)
    return 0 if call.op.is_pointwise and len(call.outputs) == 1 and not repeats else None


def _tiled(
    call: Call, indices: list[tuple[slice, ...]], errors_of: Callable[[Call], Errors], observer: Observer
) -> Errors:
    rank = max(tensor.dim() for tensor in (*call.data, *call.outputs))
    found: Errors = [None] * len(call.outputs)
    for number, index in enumerate(indices):
        with observer.tile(number, len(indices)):

            def part(tensor: Tensor, index: tuple[slice, ...] = index) -> Tensor:
                pairs = zip(index[rank - tensor.dim() :], tensor.shape, strict=False)
                return tensor[tuple(slice(None) if size == 1 else span for span, size in pairs)]

            args = tuple(map_tensors(part, arg) for arg in call.args)
            kwargs = {name: map_tensors(part, value) for name, value in call.kwargs.items()}
            tile = replace(call, args=args, kwargs=kwargs, outputs=[part(out) for out in call.outputs])
            for position, error in enumerate(errors_of(tile)):
                if error is not None:
                    if (buffer := found[position]) is None:
                        buffer = found[position] = call.shadow.filled(call.outputs[position], 0.0)
                    part(buffer).copy_(error)
    return found
