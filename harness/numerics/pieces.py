"""Large arrays in pieces that stay in the CPU's cache, where a pass costs a fraction of what it does in memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from .formats import SPAN, Array, flat_array, spans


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
        values = np.asarray(values)
        parts = spans(values.size)
        peaks = [float(np.abs(values[span]).max()) for span in parts]
        order = sorted(range(len(parts)), key=lambda at: -peaks[at])
        return cls(rms(values), math.nan if math.isnan(sum(peaks)) else max(peaks), [parts[at] for at in order])


def rms(values: Array) -> float:
    """Of the finite values."""
    values = np.asarray(values)
    if not values.size:
        return 0.0
    if not math.isfinite(total := float(np.einsum("i,i", flat := values.reshape(-1), flat))):
        return rms(np.clip(values[np.isfinite(values)], -1e140, 1e140))
    return math.sqrt(total / values.size)
