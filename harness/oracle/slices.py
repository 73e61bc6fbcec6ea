"""Finds the gradients of small slices, such as that of `x[:, t]` in a loop over `t`.

Autograd makes each as large as `x`, and adds it to the others. Outside its slice that adds zeros, which needs no
rounding. So only the slice is followed, and a loop's bounds do not cost the square of its length.
"""

import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .partial_sums import FEW_TERMS
from .private import Op

OPS = frozenset({"select_backward", "slice_backward"})
# A slice is small if the whole is so many times as large.
_LEAST_PARTS = 8


class Region(NamedTuple):
    shape: torch.Size  # of the whole
    dim: int
    start: int
    end: int
    step: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[(*[slice(None)] * self.dim, slice(self.start, self.end, self.step))]


class SliceSum(NamedTuple):
    total: Tensor
    padded: Tensor  # zero outside the region
    region: Region


class Slices:
    def __init__(self) -> None:
        self._regions: weakref.WeakKeyDictionary[torch.UntypedStorage, Region] = weakref.WeakKeyDictionary()
        # Of each total: how often each region has been added to.
        self._counts: weakref.WeakKeyDictionary[torch.UntypedStorage, Counter[Region]] = weakref.WeakKeyDictionary()

    def follow(self, op: Op, args: tuple[Any, ...], out: Tensor) -> None:
        """Takes note of one of the `OPS`."""
        if not (_is_plain(out) and 0 < _LEAST_PARTS * args[0].numel() <= out.numel()):
            return
        dim = args[2] % out.dim()
        if op.name == "select_backward":
            start = args[3] % out.shape[dim]
            self._regions[out.untyped_storage()] = Region(out.shape, dim, start, start + 1, 1)
        else:
            self._regions[out.untyped_storage()] = Region(out.shape, dim, *args[3:6])

    def forget(self, tensor: Tensor) -> None:
        """After it has been written to."""
        self._regions.pop(tensor.untyped_storage(), None)

    def sum_of(self, first: Any, second: Any) -> SliceSum | None:
        """None unless one term is such a gradient. A long sum into one region is left to `partial_sums`."""
        if not (self._regions and _is_plain(first) and _is_plain(second) and first.shape == second.shape):
            return None
        total, padded = (first, second) if second.untyped_storage() in self._regions else (second, first)
        if (region := self._regions.get(padded.untyped_storage())) is None or padded.shape != region.shape:
            return None
        earlier = self._counts.get(total.untyped_storage(), Counter())[region]
        is_short = 0 < earlier < FEW_TERMS or not region.of(total).any()
        return SliceSum(total, padded, region) if is_short else None

    def is_total(self, tensor: Tensor) -> bool:
        """Whether it is the result of such a sum, whose memory is its own."""
        return tensor.untyped_storage() in self._counts

    def added(self, total: Tensor, region: Region, out: Tensor) -> None:
        counts = self._counts[out.untyped_storage()] = self._counts.pop(total.untyped_storage(), Counter())
        counts[region] += 1


def _is_plain(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.is_contiguous()
