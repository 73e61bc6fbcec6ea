"""Finds single elements that are far off for the size of their neighbours. A row lies along the last dimension."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Stray(NamedTuple):
    position: list[int]
    error: float
    size: float  # of its own value, or of those around it
    ratio: float  # of the error to what was allowed


class Strays:
    """In each row, the element that is furthest beyond the `least` error and that `share` of its size."""

    def __init__(self, got: Tensor, want: Tensor, share: float, least: float) -> None:
        got, want = torch.atleast_1d(got, want)
        typical = _with_neighbours(torch.linalg.vector_norm(want, dim=-1)) / math.sqrt(want.shape[-1])
        sizes = want.abs().clamp_(min=typical[..., None])
        errors = want.sub(got).abs_()
        self._ratios, self._columns = errors.div(sizes.mul(share).add_(least)).max(-1)
        self._errors, self._sizes = (one.gather(-1, self._columns[..., None])[..., 0] for one in (errors, sizes))

    def worst(self, allowed: Tensor | None) -> Stray | None:
        """Of those that are also off by more than is `allowed` in their row, and in the rows next to it."""
        ratios = self._ratios if allowed is None else self._ratios.minimum(self._errors / _with_neighbours(allowed))
        row = tuple(map(int, torch.unravel_index(ratios.nan_to_num(0.0).argmax(), ratios.shape)))
        if not ratios[row] > 1:
            return None
        position = [*row, int(self._columns[row])]
        return Stray(position, float(self._errors[row]), float(self._sizes[row]), float(ratios[row]))


def peaks_of_rows(values: Tensor) -> Tensor:
    peaks: Tensor = torch.linalg.vector_norm(torch.atleast_1d(values), math.inf, dim=-1)
    return peaks


def _with_neighbours(of_rows: Tensor) -> Tensor:
    """The largest figure of each row and those next to it. A row may be zero by mathematics, and still be rounded."""
    largest = of_rows.clone()
    for dim, length in enumerate(of_rows.shape):
        for ours, theirs in ((0, 1), (1, 0)):
            largest.narrow(dim, ours, length - 1).clamp_(min=of_rows.narrow(dim, theirs, length - 1))
    return largest
