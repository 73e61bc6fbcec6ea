"""The steps at which a reference means a format narrower than float64: `harness.low`, its casts, and `nextafter`."""

import math

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.memory import unwritten
from ..numerics.scaling import most_lost
from ..numerics.spacing import rounded
from ..spec.quantisation import Quantisation
from .blocks import matching_views
from .roundoff import Roundoff, rounding_to
from .rules import ordering
from .shadow import Shadow

DTYPES = {Format.of(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32)}


def marked_error(source: Tensor, fmt: Format | Quantisation, shadow: Shadow, roundoff: Roundoff) -> Tensor:
    """That of a value which a kernel may round to `fmt`."""
    error = shadow.dense(source)
    if isinstance(fmt, Quantisation):
        return most_lost(source.detach().abs() + error, fmt).add_(error)
    if not roundoff.operands:
        return rounding_to(fmt, shadow.size(source).values).add_(error)
    # A cast that the reference spells.
    return kept_or_rounded(source, error, fmt)


def kept_or_rounded(values: Tensor, error: Tensor, fmt: Format) -> Tensor:
    """The error if a kernel may keep each value, or round that very value to nearest."""
    found = unwritten(values.shape, values.dtype, values.device)
    for block, inherited, most in matching_views(values.detach(), error.expand(values.shape), found):
        most.copy_(inherited)
        for end in (block - inherited, block + inherited) if inherited.any() else (block,):
            torch.maximum(most, ordering.change(rounded(end, fmt), block).nan_to_num_(0.0, 0.0), out=most)
    return found


def quantised(source: Tensor, dtype: torch.dtype, shadow: Shadow) -> Tensor:
    """`source` rounded to fp8 or fp4. Its error is how far that moves when `source` moves by its own."""
    fmt, values = Format.of(dtype), source.detach().double()
    result, moves = torch.empty_like(values), shadow.filled(values, 0.0)
    for block, inherited, nearest, moved in matching_views(values, shadow.dense(source), result, moves):
        nearest.copy_(_cast(block, dtype))
        if inherited.any():
            above = ordering.change(_cast(block + inherited, dtype), nearest)
            below = ordering.change(_cast(block - inherited, dtype), nearest)
            moved.copy_(torch.maximum(above, below)).masked_fill_(inherited.isinf(), math.inf)
        if fmt.bits > 4:
            # Where torch saturates, a kernel may overflow.
            moved.add_(block.abs().add_(inherited).gt_((fmt.max + fmt.top) / 2), alpha=fmt.top - fmt.max)
        moved.masked_fill_(nearest.isnan(), math.inf)
    shadow.put(result, moves)
    return result


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Overflow is as in torch."""
    fmt = Format.of(dtype)
    if fmt.bits == 4:
        # torch has no such cast. The format has neither infinity nor NaN, so every kernel's saturates.
        return rounded(values.clamp(-fmt.max, fmt.max), fmt)
    nearest = rounded(values, fmt)
    return nearest if nearest.sum().isfinite() else torch.where(nearest.isinf(), nearest.to(dtype).double(), nearest)


def neighbour(source: Tensor, towards: Tensor, tested: Format, shadow: Shadow) -> Tensor:
    """The next value is that of the tested dtype. The next float64 would be no step at all."""
    dtype = DTYPES[tested]
    result = source.to(dtype).nextafter(towards.to(dtype)).double()
    # An operand that was computed may round either way, and the step may then go either way.
    inherited = shadow.wide(source)
    is_inexact = (inherited + shadow.wide(towards) > 0) | (source.to(dtype) != source)
    shadow.put(result, (inherited + 3 * rounding_to(tested, result.abs())) * is_inexact)
    return result
