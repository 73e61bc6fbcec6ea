"""Finds the rows that are furthest from their reference. It judges nothing: those rows then get their bounds."""

import torch
from torch import Tensor

from ..plan.check import OutputKey

# A row is suspect if its error is so many times the largest among the rows that have passed.
_STANDS_OUT = 1.5
# Of the rms of its group. A row that is all but zero may be nothing but noise.
_LEAST_SCALE = 0.25


class Suspects:
    """Among so many rows."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._scores: dict[OutputKey, Tensor] = {}  # each row's rms error and its largest, as shares of its values

    def add(self, key: OutputKey, rows: Tensor, got: Tensor, want: Tensor, dim: int) -> None:
        """`got` and `want` have these rows along `dim`."""
        want = want.detach().movedim(dim, 0).reshape(len(rows), -1)
        errors = got.movedim(dim, 0).reshape(len(rows), -1).sub(want).abs_()
        sizes = want.abs()
        if not sizes.amax().isfinite():
            # The search for NaN and infinity is another one.
            is_unknown = ~sizes.isfinite()
            errors.masked_fill_(is_unknown, 0.0)
            sizes.masked_fill_(is_unknown, 0.0)
        norms = torch.linalg.vector_norm(sizes, dim=1)
        norms = norms.clamp(min=_LEAST_SCALE * norms.square().mean().sqrt())
        in_rms = torch.linalg.vector_norm(errors, dim=1) / norms
        at_worst = errors.div_(sizes.add_(norms[:, None], alpha=want.shape[1] ** -0.5)).amax(1)
        scores = self._scores.setdefault(key, torch.zeros(self._length, 2, dtype=torch.float64, device="cpu"))
        scores[rows] = torch.stack([in_rms, at_worst], 1).nan_to_num(nan=0.0).cpu().double()

    def worst(self, passed: Tensor, most: int) -> list[int]:
        """Up to so many of those that stand out from the rows that have `passed`."""
        if not self._scores:
            return []
        scores = torch.cat(list(self._scores.values()), 1)
        ratios = (scores / scores[passed].amax(0)).nan_to_num(nan=0.0)
        ratios, rows = ratios.max(0)
        order = ratios.argsort(descending=True, stable=True)
        return list(dict.fromkeys(rows[order][ratios[order] > _STANDS_OUT].tolist()))[:most]
