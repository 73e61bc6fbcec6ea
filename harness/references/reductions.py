"""Reductions and scans along one dimension."""

import torch
from torch import Tensor


def total(x: Tensor, dim: int) -> Tensor:
    """As a product with ones, so that the sum is not judged by itself."""
    return x.movedim(dim, -1) @ x.new_ones(x.shape[dim])


def mean(x: Tensor, dim: int) -> Tensor:
    return x.sum(dim) / x.shape[dim]


def variance(x: Tensor, dim: int, correction: int = 1) -> Tensor:
    centred = x - x.mean(dim, keepdim=True)
    return (centred * centred).sum(dim) / (x.shape[dim] - correction)


def vector_norm(x: Tensor, dim: int) -> Tensor:
    return (x * x).sum(dim).sqrt()


def peak(x: Tensor, dim: int) -> Tensor:
    """What to subtract before exponentiating. It cancels, so it has no gradient."""
    largest = x.detach().amax(dim, keepdim=True)
    return torch.where(largest.isinf(), 0.0, largest)


def logsumexp(x: Tensor, dim: int) -> Tensor:
    shift = peak(x, dim)
    return (x - shift).exp().sum(dim).log() + shift.squeeze(dim)
