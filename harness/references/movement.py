"""Stack and unstack by plain indexing, so that neither is judged by the op that it tests."""

from collections.abc import Sequence

from torch import Tensor


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Tensors of one shape, side by side along a new dimension."""
    first = tensors[0]
    dim = range(first.dim() + 1)[dim]
    stacked = first.new_zeros((*first.shape[:dim], len(tensors), *first.shape[dim:]))
    for position, tensor in enumerate(tensors):
        stacked[(slice(None),) * dim + (position,)] = tensor
    return stacked


def unstack(x: Tensor, dim: int = 0) -> list[Tensor]:
    """Every slice along a dimension, without that dimension."""
    dim = range(x.dim())[dim]
    return [x[(slice(None),) * dim + (position,)] for position in range(x.shape[dim])]
