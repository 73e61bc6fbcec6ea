"""What the fused kernels share: tiles, fp32 accumulators, and the arithmetic of tensor cores.

A loop over tiles stands for a GPU kernel's grid or for its inner loop. Batches and heads, which a GPU runs side by
side, are the leading dimensions of each tile.
"""

import torch
from torch import Tensor

TILE = 16


def tiles(stop: int, start: int = 0) -> list[slice]:
    """Cuts `start:stop` into tiles. The last one may be short."""
    return [slice(first, min(first + TILE, stop)) for first in range(start, stop, TILE)]


def accumulator(like: Tensor, *shape: int) -> Tensor:
    """Zeros in fp32 on the device of `like`, with its shape unless another is given."""
    return torch.zeros(shape or like.shape, dtype=torch.float32, device=like.device)


def dot(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """A product on tensor cores: the operands are rounded to `dtype`, and the sum is kept in fp32."""
    return a.to(dtype).float() @ b.to(dtype).float()


def tiled_matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """The product of two matrices, accumulated in fp32 over tiles of the inner dimension."""
    total = accumulator(a, a.shape[0], b.shape[1])
    for inner in tiles(a.shape[1]):
        total += dot(a[:, inner], b[inner], dtype)
    return total


def reverse_cumsum(x: Tensor, dim: int) -> Tensor:
    """Each element plus all that follow it, which is the backward of `cumsum`."""
    return x.flip(dim).cumsum(dim).flip(dim)
