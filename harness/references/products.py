"""Matrix products and convolution, as sums of products of elements or slices."""

import itertools

import torch
from torch import Tensor


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return matmul(x, weight.mT) + bias


def conv2d(x: Tensor, weight: Tensor, bias: Tensor, padding: int = 0) -> Tensor:
    """A cross-correlation, as in every framework: each output is one window of the input times the kernel."""
    x = torch.constant_pad_nd(x, [padding] * 4)
    rows, columns = (x.shape[dim] - weight.shape[dim] + 1 for dim in (2, 3))
    offsets = itertools.product(range(weight.shape[2]), range(weight.shape[3]))
    windows = torch.stack([x[:, :, i : i + rows, j : j + columns] for i, j in offsets], -1)
    return torch.einsum("nchwk,ock->nohw", windows, weight.flatten(2)) + bias[:, None, None]


def embedding(index: Tensor, weight: Tensor) -> Tensor:
    return weight[index]


def embedding_bag(index: Tensor, weight: Tensor, mode: str, scale_grad_by_freq: bool = False) -> Tensor:
    """One bag to a row of `index`. The option divides each row's gradient by how often the batch uses it."""
    if scale_grad_by_freq:
        uses = weight.new_zeros(len(weight)).index_add(0, index.flatten(), weight.new_ones(index.numel()))
        weight.register_hook(lambda grad: grad / uses.clamp(min=1)[:, None])
    return weight[index].mean(1) if mode == "mean" else weight[index].sum(1)
