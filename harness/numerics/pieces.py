"""Large arrays in pieces that stay in the CPU's cache, where a pass costs a fraction of what it does in memory."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .spacing import elements

WHOLE = slice(None)
# In elements. A float32 sum counts so many ones exactly.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**18, 2**23
_VECTOR = 64
# Larger values count as this in a sum of squares, which would otherwise overflow.
_LARGEST_SQUARED = 1e140


def tiles(shape: Sequence[int], whole: int, elements: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover `shape` with about `elements` each, and never cut its last `whole` dimensions."""
    cuttable = len(shape) - whole
    cut = next((dim for dim in range(cuttable) if math.prod(shape[dim + 1 :]) <= elements), cuttable - 1)
    steps = [*[1] * cut, max(elements // math.prod(shape[cut + 1 :]), 1)]
    for starts in itertools.product(*(range(0, size, step) for size, step in zip(shape, steps, strict=False))):
        yield tuple(slice(start, start + step) for start, step in zip(starts, steps, strict=True))


def blocks(values: Tensor) -> list[slice]:
    """Spans that cover a flat tensor. An accelerator has no use for small ones, since each costs a wait."""
    step = _CPU_BLOCK if values.is_cpu else _ACCELERATOR_BLOCK
    length = values.numel()
    if length <= step:
        return [WHOLE] if length else []
    # All of about one length, since a short last one would cost as many calls as any other.
    count = round(length / step)
    step = math.ceil(length / count / _VECTOR) * _VECTOR
    return [slice(start, start + step) for start in range(0, length, step)]


def cut(values: Tensor, span: slice) -> Tensor:
    return values if span is WHOLE else values[span]


def in_blocks(first: Tensor, *others: Tensor, dtype: torch.dtype = torch.float64) -> Iterator[list[Tensor]]:
    """Matching blocks of tensors that have equally many elements, on the device of the first."""
    flats = [elements(tensor) for tensor in (first, *others)]
    for span in blocks(flats[0]):
        yield [cut(values, span).to(first.device).to(dtype) for values in flats]


def are_alike(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether two runs in float64 agree, up to that share of the largest value. NaN is like NaN."""
    first, second = first.detach(), second.detach()
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    largest = max(float(block.abs().nan_to_num_(0.0, 0.0).max()) for (block,) in in_blocks(second))
    for ours, theirs in in_blocks(first, second):
        # A plain difference is several times as quick, and settles nearly every block.
        is_near = (ours - theirs).abs_().amax() <= tolerance * largest
        if not (is_near or ours.allclose(theirs, rtol=0.0, atol=tolerance * largest, equal_nan=True)):
            return False
    return True


def fetch(*scalars: Tensor) -> list[float]:
    """With one wait for the device."""
    if scalars[0].is_cpu:
        return [scalar.item() for scalar in scalars]
    return torch.stack([scalar.double() for scalar in scalars]).tolist()


def spread_over(length: int, most: int) -> slice:
    """About `most` of so many elements. With no factor in common with the length, the stride visits every column."""
    stride = max(math.ceil(length / most), 1)
    while length and math.gcd(stride, length) > 1:
        stride += 1
    return WHOLE if stride == 1 else slice(None, None, stride)


@dataclass(frozen=True)
class Extent:
    """How large the values of a whole output are."""

    rms: float  # of the finite values
    peak: float  # NaN if any value is

    @classmethod
    def of(cls, values: Tensor) -> "Extent":
        return cls.of_blocks(block for (block,) in in_blocks(values))

    @classmethod
    def of_blocks(cls, parts: Iterable[Tensor]) -> "Extent":
        """They are flat, in float64, and not empty."""
        count, squares, peak = 0, 0.0, 0.0
        for part in parts:
            least, most, own = fetch(*part.aminmax(), part.dot(part))
            peak = math.nan if math.isnan(own) else max(peak, most, -least)
            if not own <= _LARGEST_SQUARED**2:
                part = part[part.isfinite()].clamp(-_LARGEST_SQUARED, _LARGEST_SQUARED)
                own = part.dot(part).item()
            count += part.numel()
            squares += own
        return cls(math.sqrt(squares / count) if count else 0.0, peak)
