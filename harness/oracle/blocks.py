"""Cuts the ensemble's tensors into blocks, so that their temporaries are small, and stay in a CPU's cache."""

import math
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from ..numerics.pieces import tiles

Index = tuple[slice, ...]
# An accelerator pays for each launch, and has no use for blocks that are small enough for a cache.
_ON_CPU, _ON_ACCELERATOR = 2**18, 2**24


def block_size(tensor: Tensor) -> int:
    return _ON_CPU if tensor.is_cpu else _ON_ACCELERATOR


def block_indices(tensor: Tensor, copies: int = 1) -> Iterator[Index]:
    """They cover `tensor`. A block is smaller if so many `copies` of it are worked on together."""
    elements = block_size(tensor) // copies
    return tiles(tensor.shape, 0, elements) if tensor.numel() > elements else iter([()])


def part_of(tensor: Tensor, index: Index) -> Tensor:
    """A small tensor is its own block, and is spared the cost of a view."""
    return tensor[index] if index else tensor


def matching_views(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Of each block of tensors that have one shape, in any layouts."""
    if tensors[0].numel() <= block_size(tensors[0]):
        return [tensors]
    return (tuple(tensor[index] for tensor in tensors) for index in block_indices(tensors[0]))


class SliceSums:
    """The sum of each row, column or other slice of at least `least` elements, for a stack of tensors of `shape`."""

    def __init__(self, shape: Sequence[int], least: int) -> None:
        self._shape = shape
        self._dims = [dim for dim, length in enumerate(shape) if math.prod(shape) // length >= least]
        self.by_dim: dict[int, Tensor] = {}  # each broadcasts against the stack

    def add(self, index: Index, stack: Tensor) -> None:
        for dim in self._dims:
            sums = stack.sum([other for other in range(1, stack.dim()) if other != dim + 1], keepdim=True)
            if not index:
                self.by_dim[dim] = sums
                continue
            if dim not in self.by_dim:
                shape = [*sums.shape[: dim + 1], self._shape[dim], *sums.shape[dim + 2 :]]
                self.by_dim[dim] = sums.new_zeros(shape)
            slices_in(self.by_dim[dim], dim, index).add_(sums)


def slices_in(sums: Tensor, dim: int, index: Index) -> Tensor:
    """Of one of `SliceSums.by_dim`, the part that a block touches."""
    return sums[(*[slice(None)] * (dim + 1), index[dim])] if dim < len(index) else sums
