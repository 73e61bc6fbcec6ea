"""Breaks exact ties in an emulated kernel. A real one may pick any of several equal values, so these pick in turn."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Relative. Two float32 values that differ are further apart.
_NUDGE = 2.0**-28
# Relative. The noise of an emulated kernel in fp32 sets equal values no further apart.
_NEAR = 2.0**-13
# Six pairs of runs are not sure to pick each of more values.
_MOST_TIED = 3
# Of a row's largest jump. Every sampled bound is at least four standard deviations.
_OF_THE_PEAK = 0.25


def without_ties(source: Tensor, dim: int | None, seed: int, *, is_reversed: bool) -> Tensor:
    """For a selection along `dim`. The two runs of a pair have one `seed`, and rank equal values in opposite orders."""
    if dim is None or not source.dim():
        order = _same_in_each_row(source.reshape(-1), 0, seed).view(source.shape)
    else:
        order = _in_turn(source, dim, seed) if seed % 2 else _same_in_each_row(source, dim, seed)
    nudge = order * (source.abs().clamp(max=1e300) * _NUDGE + 1e-300)
    return source - nudge if is_reversed else source + nudge


def _same_in_each_row(source: Tensor, dim: int, seed: int) -> Tensor:
    """Most kernels go by the index, and others have an order of their own. Padded tokens all get the same experts."""
    shape = [1] * source.dim()
    shape[dim] = source.shape[dim]
    if seed:
        return _uniform(shape, seed, source.device)
    return torch.linspace(0, 1, shape[dim], dtype=torch.float64, device=source.device).view(shape)


def _in_turn(source: Tensor, dim: int, seed: int) -> Tensor:
    """Equal values are neighbours once they are sorted. Of three, each comes first at one of the odd seeds."""
    places = source.argsort(dim=dim, stable=True).argsort(dim=dim)
    turns = (places + seed // 2) % _MOST_TIED
    return (turns + _uniform(source.shape, seed, source.device)) / _MOST_TIED


def _uniform(shape: Sequence[int], seed: int, device: torch.device) -> Tensor:
    values = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64, device="cpu")
    return values.to(device, non_blocking=True)


def are_small(source: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    """Whether each value that a selection has picked is finite, and ties with so few others that all get their turn."""
    if dim is None:
        source, indices, dim = source.reshape(-1), indices.reshape(-1), 0
    if indices.dim() < source.dim():
        indices = indices.unsqueeze(dim)
    picked = source.gather(dim, indices).movedim(dim, -1).contiguous()
    rows = source.movedim(dim, -1).sort().values.contiguous()
    reach = picked.abs() * _NEAR
    equals = torch.searchsorted(rows, picked + reach, right=True) - torch.searchsorted(rows, picked - reach)
    return picked.isfinite().all() & (equals.amax() <= _MOST_TIED)


def allow_other_choices(jumps: Tensor, applies: Tensor | bool) -> None:
    """In place. Choices that no run has made move the same rows as those that they made, but in other elements."""
    if applies is False:
        return
    known = torch.atleast_1d(jumps).nan_to_num(0.0, 0.0).mul_(applies)
    rms = known.square().mean(-1, keepdim=True).sqrt_()
    torch.atleast_1d(jumps).clamp_(min=rms.maximum(known.amax(-1, keepdim=True) * _OF_THE_PEAK))
