"""Finds the rows that are furthest from their reference. It judges nothing: those rows then get their bounds."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from ..plan.check import OutputKey

# A row is suspect if its error is so many times the largest among the rows that have passed.
_STANDS_OUT = 1.5
# Of the rms of its group. A row that is all but zero may be nothing but noise.
_LEAST_SCALE = 0.25


@dataclass
class _Measure:
    """One way to measure the errors of one output's rows."""

    of_passed: float = 0.0  # the largest
    worst: float = 0.0
    row: int = 0

    @property
    def ratio(self) -> float:
        return self.worst / self.of_passed if self.of_passed else math.inf if self.worst else 0.0


class Suspects:
    """Beside the rows that have `passed`."""

    def __init__(self, passed: Tensor) -> None:
        self._passed = passed
        self._measures: defaultdict[tuple[OutputKey, str], _Measure] = defaultdict(_Measure)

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
        has_passed = torch.isin(rows, self._passed)
        for name, scores in (("rms", in_rms), ("element", at_worst)):
            measure, scores = self._measures[key, name], scores.nan_to_num(nan=0.0).cpu()
            measure.of_passed = max(measure.of_passed, float(scores.mul(has_passed).max()))
            worst, at = scores.max(0)
            if worst > measure.worst:
                measure.worst, measure.row = float(worst), int(rows[at])

    def worst(self, most: int) -> list[int]:
        """Up to so many of the rows that stand out."""
        measures = sorted(self._measures.values(), key=lambda measure: -measure.ratio)
        return list(dict.fromkeys(measure.row for measure in measures if measure.ratio > _STANDS_OUT))[:most]
