"""The steps at which a reference means a format narrower than float64: `harness.low`, its casts, and `nextafter`."""

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.scaling import most_lost
from ..numerics.spacing import rounded
from ..spec.quantisation import Quantisation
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
    for end in (values - error, values + error):
        error = torch.maximum(error, ordering.change(rounded(end, fmt), values).nan_to_num(0.0, 0.0))
    return error


def neighbour(source: Tensor, towards: Tensor, tested: Format, shadow: Shadow) -> Tensor:
    """The next value is that of the tested dtype. The next float64 would be no step at all."""
    dtype = DTYPES[tested]
    result = source.to(dtype).nextafter(towards.to(dtype)).double()
    # An operand that was computed may round either way, and the step may then go either way.
    inherited = shadow.wide(source)
    is_inexact = (inherited + shadow.wide(towards) > 0) | (source.to(dtype) != source)
    shadow.put(result, (inherited + 3 * rounding_to(tested, result.abs())) * is_inexact)
    return result
