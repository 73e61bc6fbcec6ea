"""The magnitudes from which errors are worked out, and the dtype that holds both."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

# Sizes are capped, so that an exact infinity does not get an infinite error.
LARGEST = {torch.float32: torch.finfo(torch.float32).max, torch.float64: 1e305}
# No value but zero has a smaller size in float32, since an error of zero would say that it is exact.
_SMALLEST = 2.0**-126
# Between these, the squares of products stay within float32's range.
ORDINARY_LEAST, ORDINARY_MOST = 2.0**-40, 2.0**30
# A negative input of this size is an attention mask.
_MASK = 2.0**120


class Size(NamedTuple):
    values: Tensor
    least: float  # these two are NaN if any value is
    most: float  # before the cap


def extremes(values: Tensor) -> tuple[float, float]:
    """The least and the most. Of no values, infinity and zero."""
    if values.numel() <= 1:
        only = float(values) if values.numel() else None
        return (math.inf, 0.0) if only is None else (only, only)
    least, most = torch.aminmax(values)
    return least.item(), most.item()


def square_root_(values: Tensor) -> Tensor:
    """In place, and good enough for an error. On some CPUs it is ten times as quick as `torch.sqrt`."""
    return values.rsqrt_().reciprocal_()


def size_of(tensor: Tensor, dtype: torch.dtype) -> Size:
    size = tensor.abs() if tensor.dtype == dtype else tensor.to(dtype).abs_()
    least, most = extremes(size)
    if not most <= LARGEST[dtype]:
        size.clamp_(max=LARGEST[dtype])
    if not least >= _SMALLEST and dtype == torch.float32 and tensor.dtype == torch.float64:
        floor = tensor.sign().to(dtype).abs_().mul_(_SMALLEST)
        torch.maximum(size, floor, out=size)
    return Size(size, least, most)


class InputRange(NamedTuple):
    largest: float  # of the finite values
    is_ordinary: bool  # all are zero, a mask, or of a size for which errors fit in float32


def range_of(inputs: Iterable[Tensor]) -> InputRange:
    largest, is_ordinary = 0.0, True
    for tensor in inputs:
        if tensor.is_complex():
            is_ordinary = False
        elif tensor.is_floating_point() and tensor.numel():
            found = _range_of_floats(tensor.detach())
            largest = max(largest, found.largest)
            is_ordinary = is_ordinary and found.is_ordinary
    return InputRange(largest, is_ordinary)


def _range_of_floats(values: Tensor) -> InputRange:
    values = values.float() if values.element_size() == 1 else values
    size, info = values.abs(), torch.finfo(values.dtype)
    least, most = extremes(size)
    is_small_enough = most <= ORDINARY_MOST
    if not is_small_enough:
        is_mask = values <= -min(_MASK, info.max)
        is_small_enough = bool(((size <= min(ORDINARY_MOST, info.max)) | is_mask).all())
        most = float(size.nan_to_num(0.0, 0.0).max())
    if least < ORDINARY_LEAST < info.tiny:
        least = ORDINARY_LEAST
    if least == 0:
        least = float(size.masked_fill_(size == 0, 1.0).min())
    return InputRange(most, is_small_enough and least >= ORDINARY_LEAST)
