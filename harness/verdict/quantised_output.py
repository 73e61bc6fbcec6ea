"""A quantised output beside its reference, in pieces that hold whole blocks and fit the cache."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..numerics.formats import SPAN, Format
from ..numerics.scaling import Blocks, Elements
from ..spec.quantisation import Quantisation
from .misses import index_of

# An accelerator is quicker with few, large pieces.
_SPAN_OFF_THE_CPU = 2**22


class QuantisedOutput:
    """Its tensors are kept as rows: the dimensions that come before a block's own are flattened into one."""

    def __init__(self, elements: Tensor, scales: Tensor | None, reference: Tensor, how: Quantisation) -> None:
        self.how = how
        self._flattened = max(reference.dim() - len(how.block), 1)
        self._leading = reference.shape[: self._flattened]
        self._scales_leading = self._leading if scales is None else scales.shape[: self._flattened]
        self.elements, self.reference = self._as_rows(elements), self._as_rows(reference)
        self.scales = None if scales is None else self._as_rows(scales)

    def _as_rows(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, *tensor.shape[self._flattened :])

    def pieces(self) -> Iterator["Quantised"]:
        height = Blocks(self.how.block, self.reference.shape).lengths[0]
        span = SPAN if self.reference.is_cpu else _SPAN_OFF_THE_CPU
        count = math.ceil(span / (height * self.reference[0].numel()))
        for first in range(0, math.ceil(len(self.reference) / height), count):
            yield Quantised(self, slice(first * height, (first + count) * height), slice(first, first + count))

    def index(self, row: int, rest: Sequence[int], *, of_scales: bool) -> list[int]:
        """In the tensor that the subject has returned."""
        return [*index_of(row, self._scales_leading if of_scales else self._leading), *rest]


class Quantised:
    """One piece. Its tensors are float64, and on the reference's device."""

    def __init__(self, whole: QuantisedOutput, rows: slice, scale_rows: slice) -> None:
        self._whole, self._rows, self._scale_rows = whole, rows, scale_rows
        self.how, self.reference = whole.how, whole.reference[rows].double()
        self.format, self.blocks = Elements.named(self.how.elements), Blocks(self.how.block, self.reference.shape)
        self.elements = whole.elements[rows].to(self.reference.device).double()
        self.scale_format = None if whole.scales is None else Format.of(whole.scales.dtype)
        if whole.scales is None:
            self.scales = torch.ones_like(self.reference)
        else:
            self.scales = whole.scales[scale_rows].to(self.reference.device).double()
        self.sizes = self.reference.abs()
        self.peaks = self.blocks.peaks(self.sizes)

    def own(self, flat: Tensor) -> Tensor:
        """Its part of a tensor that has a value for each element of the whole."""
        return flat.view(self._whole.reference.shape)[self._rows]

    def in_whole(self, index: Sequence[int], *, of_scales: bool = False) -> list[int]:
        first = (self._scale_rows if of_scales else self._rows).start
        return self._whole.index(first + index[0], index[1:], of_scales=of_scales)

    @cached_property
    def each_scale(self) -> Tensor:
        return self.blocks.spread(self.scales)

    @cached_property
    def is_judged(self) -> Tensor:
        """For each block. Formats differ in what they make of NaN, and of values beyond the largest scale's reach."""
        if self.scale_format is None:
            return ~self.peaks.isnan()
        return self.peaks <= min(self.scale_format.max * self.format.fmt.max, torch.finfo(torch.float32).max)

    @property
    def values(self) -> Tensor:
        return self.elements * self.each_scale
