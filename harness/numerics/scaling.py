"""Block scaling: each block of a tensor is a scale times elements of a small format. Values are float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..spec.quantisation import WHOLE, Quantisation
from .formats import Format, torch_dtype
from .spacing import binades, rounded, ulp

# Whole numbers are the values of a format that has no binade but its subnormal one and its first.
_INTEGERS = {"int8": Format(2**-6, 64.0, 127.0, 8), "int4": Format(2**-2, 4.0, 7.0, 4)}
# Kernels differ in what they make of a scale that is subnormal in fp32.
LEAST_SCALE = 2.0**-126
# Kernels keep a scale from zero with a floor, or with an epsilon. This covers 1e-4 on the largest size of an fp4 block.
SCALE_FLOOR = 2e-5


@dataclass(frozen=True)
class Elements:
    """The values that an element can take."""

    fmt: Format
    is_integer: bool

    @classmethod
    def named(cls, name: str) -> "Elements":
        return cls(_INTEGERS[name], True) if name in _INTEGERS else cls(Format.of(torch_dtype(name)), False)

    @property
    def reach(self) -> float:
        """The largest size. An integer has it only below zero."""
        return self.fmt.max + self.is_integer

    def nearest(self, values: Tensor) -> Tensor:
        """Ties go to even, and what is out of range saturates. NaN stays NaN."""
        values = values.clamp(-self.reach, self.fmt.max)
        gaps = ulp(values, self.fmt)
        return values.div_(gaps).round_().mul_(gaps)


class Blocks:
    """The blocks of a tensor of one shape. The last along each dimension may be short."""

    def __init__(self, block: Sequence[int], shape: Sequence[int]) -> None:
        if len(block) > len(shape):
            raise ValueError(f"a block of {list(block)} does not fit a tensor of shape {list(shape)}")
        self._shape = tuple(shape)
        every = (1,) * (len(shape) - len(block)) + tuple(block)
        self.lengths = [max(size, 1) if one == WHOLE else one for one, size in zip(every, shape, strict=True)]
        self.counts = tuple(math.ceil(size / length) for size, length in zip(shape, self.lengths, strict=True))

    def peaks(self, values: Tensor) -> Tensor:
        """The largest size in each."""
        return self._reduced(values.abs(), torch.amax)

    def sums(self, values: Tensor) -> Tensor:
        return self._reduced(values, torch.sum)

    def _reduced(self, values: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        for dim, (length, count) in enumerate(zip(self.lengths, self.counts, strict=True)):
            if length == 1:
                continue
            if missing := count * length - values.shape[dim]:
                padding = values.new_zeros(*values.shape[:dim], missing, *values.shape[dim + 1 :])
                values = torch.cat([values, padding], dim)
            values = reduce(values.unflatten(dim, (count, length)), dim + 1)
        return values

    def spread(self, scales: Tensor) -> Tensor:
        """Each block's value, at each of its elements."""
        for dim, length in enumerate(self.lengths):
            if length > 1:
                shape = list(scales.shape)
                shape.insert(dim + 1, length)
                scales = scales.unsqueeze(dim + 1).expand(shape).flatten(dim, dim + 1).narrow(dim, 0, self._shape[dim])
        return scales


def held_scales(wanted: Tensor, fmt: Format) -> Tensor:
    """The nearest positive scales that the format holds. A power of two is rounded up, so that nothing saturates."""
    wanted = wanted.clamp(max(fmt.tiny * fmt.eps, LEAST_SCALE), fmt.max)
    if not fmt.is_scale:
        return rounded(wanted, fmt)
    below = binades(wanted)
    return torch.where(below < wanted, 2 * below, below)


def quantised(values: Tensor, how: Quantisation, scale: torch.dtype) -> tuple[Tensor, Tensor]:
    """The elements and the scales of finite values. A block of zeros gets a scale of 1."""
    elements, blocks = Elements.named(how.elements), Blocks(how.block, values.shape)
    peaks = blocks.peaks(values)
    scales = held_scales(peaks / elements.reach, Format.of(scale)).masked_fill_(peaks == 0, 1.0)
    return elements.nearest(values / blocks.spread(scales)), scales


def squared_errors(values: Tensor, scales: Tensor, elements: Elements, blocks: Blocks) -> Tensor:
    """Of each block, when its values are rounded to nearest under its scale."""
    each = blocks.spread(scales)
    return blocks.sums(elements.nearest(values / each).mul_(each).sub_(values).square_())


def usual_scales(values: Tensor, how: Quantisation) -> Tensor:
    """At each element, the scale that just fits its block. Many kernels use no subnormal scale."""
    blocks, fmt = Blocks(how.block, values.shape), Format.of(torch_dtype(how.scale or "fp32"))
    wanted = blocks.peaks(values).nan_to_num_(0.0, 0.0).div_(Elements.named(how.elements).fmt.max)
    return blocks.spread(held_scales(wanted.clamp_(min=fmt.tiny), fmt))


def clipped_off(values: Tensor, how: Quantisation) -> Tensor:
    """What saturates under OCP's recipe, which rounds the exponent of a block's largest size down."""
    fmt, blocks = Elements.named(how.elements).fmt, Blocks(how.block, values.shape)
    limits = blocks.spread(binades(blocks.peaks(values)).mul_(fmt.max / fmt.last_binade))
    return (values - values.clamp(-limits, limits)).nan_to_num_(0.0, 0.0, 0.0)


def most_lost(sizes: Tensor, how: Quantisation) -> Tensor:
    """By values of these sizes, under any usual recipe. It is a whole step, which covers one that saturates."""
    elements, scales = Elements.named(how.elements), usual_scales(sizes, how)
    step = (scales + SCALE_FLOOR).mul_(elements.fmt.tiny * elements.fmt.eps)
    lost = step if elements.is_integer else torch.maximum(step, sizes * elements.fmt.eps)
    return lost.masked_fill_(sizes == 0, 0.0)
