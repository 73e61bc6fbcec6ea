"""Large arrays in pieces that stay in the CPU's cache, where a pass costs a fraction of what it does in memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .formats import SPAN, Array, Format, Mask, flat_array, spans
from .verdict import rms


def tiles(shape: Sequence[int], whole: int, elements: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover `shape` with about `elements` each, and never cut its last `whole` dimensions."""
    cuttable = len(shape) - whole
    cut = next((dim for dim in range(cuttable) if math.prod(shape[dim + 1 :]) <= elements), cuttable - 1)
    steps = [*[1] * cut, max(elements // math.prod(shape[cut + 1 :]), 1)]
    for starts in itertools.product(*(range(0, size, step) for size, step in zip(shape, steps, strict=False))):
        yield tuple(slice(start, start + step) for start, step in zip(starts, steps, strict=True))


class Pieces:
    """A tensor's elements in row-major order, widened only a span at a time."""

    def __init__(self, tensor: Tensor) -> None:
        is_small = tensor.numel() <= SPAN or tensor.is_complex()
        self._flat = flat_array(tensor) if is_small else tensor.reshape(-1)

    def __len__(self) -> int:
        return len(self._flat)

    def __getitem__(self, span: slice) -> Array:
        piece = self._flat[span]
        return flat_array(piece) if isinstance(piece, Tensor) else piece


@dataclass(frozen=True)
class Extent:
    """How large the values of a whole output are."""

    rms: float
    peak: float  # NaN if any value is
    spans: list[slice]  # those with the largest values first

    @classmethod
    def of(cls, values: Array) -> "Extent":
        parts = spans(values.size)
        peaks = [float(np.abs(values[span]).max()) for span in parts]
        order = sorted(range(len(parts)), key=lambda at: -peaks[at])
        return cls(rms(values), math.nan if math.isnan(sum(peaks)) else max(peaks), [parts[at] for at in order])


class Block:
    """Some elements of an output beside their finite references, with what several figures need."""

    def __init__(self, y: Array, r: Array, fmt: Format | None, extent: Extent) -> None:
        self.y, self.r, self.extent = y, r, extent
        self.signed: Array = y - r
        self.error: Array = np.abs(self.signed)
        self.largest = float(self.error.max())
        if math.isnan(self.largest):
            self.error[np.isnan(self.error)] = self.largest = math.inf
        self.size: Array = np.abs(r)
        self.ulp = fmt.ulp(r) if fmt else np.ones_like(r)
        self.ulps: Array = self.error / self.ulp
        self.most_ulps = float(self.ulps.max())
        self.tiny = fmt.tiny if fmt else 1.0
        self._weights: tuple[Array, Array] | None = None

    @classmethod
    def among(cls, usable: Mask, y: Array, r: Array, bound: Array, fmt: Format | None) -> "tuple[Block, Array] | None":
        """The usable elements as a whole of their own, and their bound."""
        if not usable.all():
            y, r, bound = y[usable], r[usable], bound[usable]
        return (cls(y, r, fmt, Extent.of(r)), bound) if r.size else None

    @cached_property
    def doubtful(self) -> NDArray[np.intp] | slice:
        """The elements that may not be the nearest to their reference; or all, unless those are few among many."""
        if self.ulps.size > 1024 and (at := np.flatnonzero(self.ulps >= 0.5)).size < self.ulps.size / 8:
            return at
        return slice(None)

    @cached_property
    def inverse(self) -> Array:
        """One over the size, and zero below the format's normal range, where a relative error has no meaning."""
        inverse: Array = 1 / self.size
        if self.size.min() < self.tiny:
            inverse[self.size < self.tiny] = 0.0
        return inverse

    def weights(self, bound: Array) -> Array:
        """`inverse`, for the elements of at least the output's rms size that are not all but lost in their bound."""
        if self._weights is None or self._weights[0] is not bound:
            is_large = (self.size >= min(self.extent.rms, self.extent.peak)) & (self.size > 10 * bound)
            self._weights = bound, self.inverse * is_large
        return self._weights[1]
