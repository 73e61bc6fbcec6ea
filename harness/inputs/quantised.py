"""Inputs that a kernel reads as packed bytes, or as elements with a scale for each block."""

import torch
from torch import Tensor

from ..numerics.formats import torch_dtype
from ..numerics.packing import VALUES, packed, unpacked
from ..numerics.scaling import Blocks, Elements, quantised
from ..spec.quantisation import Quantisation
from .sample import Value


def encoded(values: Tensor, how: Quantisation, tested: torch.dtype) -> Value:
    """As a sample holds them: the elements, or a list of the elements and the scales. Packed elements are uint8.

    NaN and infinity become zero, since most of these formats have neither.
    """
    values = values.double().nan_to_num(0.0, 0.0, 0.0)
    if not how.block:
        return packed(_nearest(values, how.elements), how.elements)
    is_wide_float = tested.is_floating_point and tested.itemsize > 1
    scale = torch_dtype(how.scale) if how.scale else tested if is_wide_float else torch.float32
    elements, scales = quantised(values, how, scale)
    data = packed(elements, how.elements) if how.is_packed else elements.to(torch_dtype(how.elements))
    return [data, scales.to(scale)]


def _nearest(values: Tensor, name: str) -> Tensor:
    if name == "e2m1":
        return Elements.named(name).nearest(values)
    return values.round().clamp_(min(VALUES[name]), max(VALUES[name]))


def decoded(stored: Value, how: Quantisation) -> Tensor:
    """The values that an input stands for, in float64."""
    data = stored if isinstance(stored, Tensor) else stored[0]
    values = unpacked(data, how.elements, torch.float64) if how.is_packed else data.double()
    if isinstance(stored, Tensor):
        return values
    return values * Blocks(how.block, values.shape).spread(stored[1].double())
