"""Cuts the ensemble's tensors into blocks, so that their temporaries are small, and stay in a CPU's cache."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from ..numerics.pieces import tiles

Index = tuple[slice, ...]
# An accelerator pays for each launch, and has no use for blocks that are small enough for a cache.
_ON_CPU, _ON_ACCELERATOR = 2**17, 2**24


def block_size(tensor: Tensor) -> int:
    return _ON_CPU if tensor.is_cpu else _ON_ACCELERATOR


def block_indices(tensor: Tensor, copies: int = 1) -> Iterator[Index]:
    """They cover `tensor`. A block is smaller if so many `copies` of it are worked on together."""
    elements = block_size(tensor) // copies
    return tiles(tensor.shape, 0, elements) if tensor.numel() > elements else iter([()])


def in_blocks(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Matching views of tensors that have one shape."""
    if tensors[0].numel() <= block_size(tensors[0]):
        return [tensors]
    return (tuple(tensor[index] for tensor in tensors) for index in block_indices(tensors[0]))


def other_dims(tensor: Tensor, dim: int) -> list[int]:
    """Of a stack of blocks: all dimensions but the stack's own, and the blocks' `dim`."""
    return [other for other in range(1, tensor.dim()) if other != dim + 1]


def span_along(index: Index, dim: int) -> slice:
    return index[dim] if dim < len(index) else slice(None)
