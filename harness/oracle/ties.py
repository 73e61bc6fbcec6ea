"""Breaks exact ties in an emulated kernel. A real one may pick any of several equal values, so these pick in turn."""

import math

import torch
from torch import Tensor

# Relative. Two float32 values that differ are further apart.
_NUDGE = 2.0**-28
# Six pairs of runs are not sure to pick each of more values.
_MOST_TIED = 3
# Of a row's largest jump. Every sampled bound is at least four standard deviations.
_OF_THE_PEAK = 0.25


def without_ties(source: Tensor, dim: int | None, seed: int, *, is_reversed: bool) -> Tensor:
    """For a selection along `dim`. The two runs of a pair have one `seed`, and rank equal values in opposite orders."""
    nudge = _order(source, dim, seed).to(source.device, non_blocking=True)
    nudge = nudge * (source.abs().clamp(max=1e300) * _NUDGE + 1e-300)
    return source - nudge if is_reversed else source + nudge


def _order(source: Tensor, dim: int | None, seed: int) -> Tensor:
    """Between 0 and 1. Most kernels take the first of equal values or the last, and others have an order of their own.

    That is the same in every row, so all padded tokens go to the same experts.
    """
    shape = list(source.shape)
    if dim is not None and shape and seed % 2 == 0:
        shape = [1] * source.dim()
        shape[dim] = source.shape[dim]
    if seed == 0:
        return torch.linspace(0, 1, math.prod(shape), dtype=torch.float64, device="cpu").view(shape)
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64, device="cpu")


def are_small(source: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    """Whether each value that a selection has picked is finite, and ties with only a few others."""
    if dim is None:
        source, indices, dim = source.reshape(-1), indices.reshape(-1), 0
    if indices.dim() < source.dim():
        indices = indices.unsqueeze(dim)
    picked = source.gather(dim, indices).movedim(dim, -1).contiguous()
    rows = source.movedim(dim, -1).sort().values.contiguous()
    equals = torch.searchsorted(rows, picked, right=True) - torch.searchsorted(rows, picked)
    return picked.isfinite().all() & (equals.amax() <= _MOST_TIED)


def allow_other_choices(jumps: Tensor, applies: Tensor | bool) -> None:
    """In place. A choice that no run has made moves the same rows as those that they made, but in other elements."""
    if applies is False:
        return
    known = torch.atleast_1d(jumps).nan_to_num(0.0, 0.0).mul_(applies)
    rms = known.square().mean(-1, keepdim=True).sqrt_()
    torch.atleast_1d(jumps).clamp_(min=rms.maximum(known.amax(-1, keepdim=True) * _OF_THE_PEAK))
