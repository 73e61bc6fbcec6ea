"""Breaks exact ties in an emulated kernel. A real one may pick any of several equal values, so these pick in turn."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Relative. Two float32 values that differ are further apart.
_NUDGE, _NUDGE_IN_A_CROWD = 2.0**-28, 2.0**-8
# Masked scores tie too, and no nudge would move an infinite one.
_HUGE = 1e300
# Relative. The noise of an emulated kernel in fp32 sets equal values no further apart.
_NEAR = 2.0**-13
# Six pairs of runs are not sure to pick each of more values.
_MOST_TIED = 3
# Of a row's largest jump. Every sampled bound is at least four standard deviations.
_OF_THE_PEAK = 0.25
# Times an output's largest jump.
_OF_ANY_ROW = 4.0


def without_ties(
    source: Tensor, dim: int | None, seed: int, *, is_reversed: bool, crowded: Tensor | None = None
) -> Tensor:
    """For a selection along `dim`. The two runs of a pair have one `seed`, and rank equal values in opposite orders.

    In the `crowded` rows that order outweighs the noise, so that all padded tokens get the same experts.
    """
    source = source.clamp(-_HUGE, _HUGE)
    if dim is None or not source.dim():
        order = _same_in_each_row(source.reshape(-1), 0, seed).view(source.shape)
    else:
        order = _in_turn(source, dim, seed) if seed % 2 else _same_in_each_row(source, dim, seed)
    share = _NUDGE if crowded is None else torch.where(crowded, _NUDGE_IN_A_CROWD, _NUDGE)
    nudge = order * (source.abs() * share + 1 / _HUGE)
    return source - nudge if is_reversed else source + nudge


def _same_in_each_row(source: Tensor, dim: int, seed: int) -> Tensor:
    """Most kernels go by the index, and others have an order of their own."""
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


def crowded_rows(source: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    """Where a picked value ties with so many others that not all get their turn. It broadcasts against `source`."""
    if dim is None:
        return crowded_rows(source.reshape(-1), indices.reshape(-1), 0)[0]
    if indices.dim() < source.dim():
        indices = indices.unsqueeze(dim)
    source = source.clamp(-_HUGE, _HUGE)
    picked = source.gather(dim, indices).movedim(dim, -1).contiguous()
    rows = source.movedim(dim, -1).sort().values.contiguous()
    reach = picked.abs() * _NEAR
    equals = torch.searchsorted(rows, picked + reach, right=True) - torch.searchsorted(rows, picked - reach)
    return equals.amax(-1, keepdim=True).movedim(-1, dim) > _MOST_TIED


def allow_other_choices(jumps: Tensor, applies: Tensor | bool) -> None:
    """In place. Choices that no run has made move the same rows as those that they made, but in other elements."""
    if applies is False:
        return
    known = torch.atleast_1d(jumps).nan_to_num(0.0, 0.0).mul_(applies)
    rms = known.square().mean(-1, keepdim=True).sqrt_()
    torch.atleast_1d(jumps).clamp_(min=rms.maximum(known.amax(-1, keepdim=True) * _OF_THE_PEAK))


def allow_other_rows(jumps: Tensor) -> None:
    """In place. Among many equal values, a kernel may pick an expert that no run has, and so move any row.

    An output that no choice has moved keeps its bound.
    """
    peak = float(jumps.nan_to_num(0.0, 0.0).amax())
    jumps.clamp_(min=_OF_ANY_ROW * peak)
