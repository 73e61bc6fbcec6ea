"""Finds the rows that are furthest from their reference. It judges nothing: those rows then get their bounds."""

import heapq
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..plan.check import OutputKey

# A row is suspect if its error is so many times the largest among the rows that have passed.
_STANDS_OUT = 1.5
# The same for an error as a share of its very value. Where terms cancel, that is large by chance, and says nothing.
_STANDS_OUT_BESIDE_ITSELF = 16.0
# Of the rms of its group. A row that is all but zero may be nothing but noise.
_LEAST_SCALE = 0.25
# The worst rows may be right, as at a tie.
_KEPT_ROWS = 16


@dataclass
class _Measure:
    """One way to measure the errors of one output's rows."""

    stands_out: float
    of_passed: float = 0.0  # the largest that is finite
    worst: list[tuple[float, int]] = field(default_factory=list)  # errors, with their rows

    def add(self, errors: Tensor, rows: Tensor, has_passed: Tensor) -> None:
        errors = errors.nan_to_num(nan=0.0, posinf=math.inf).cpu()
        self.of_passed = max(self.of_passed, float(errors.masked_fill(~has_passed | errors.isinf(), 0.0).max()))
        largest, at = errors.masked_fill(has_passed, 0.0).topk(min(_KEPT_ROWS, len(rows)))
        self.worst = heapq.nlargest(_KEPT_ROWS, [*self.worst, *zip(largest.tolist(), rows[at].tolist(), strict=True)])

    def suspects(self) -> list[tuple[float, int]]:
        """By how many times they stand out."""
        found = [(error, row) for error, row in self.worst if error > self.stands_out * self.of_passed]
        return [(error / self.of_passed if self.of_passed else math.inf, row) for error, row in found]


class Suspects:
    """Beside the rows that have `passed`."""

    def __init__(self, passed: Tensor) -> None:
        self._passed = passed
        self._measures: dict[tuple[OutputKey, str], _Measure] = {}

    @property
    def compared(self) -> list[OutputKey]:
        return list(dict.fromkeys(key for key, _ in self._measures))

    def add(self, key: OutputKey, rows: Tensor, got: Tensor, want: Tensor, dim: int) -> None:
        """`got` and `want` have these rows along `dim`."""
        got, want = (tensor.detach().movedim(dim, 0).reshape(len(rows), -1) for tensor in (got, want))
        least = torch.finfo(got.dtype).tiny if got.is_floating_point() else 1.0
        if not (want.is_floating_point() or want.is_complex()):
            got, want = got.double(), want.double()
        errors, sizes = got.sub(want).abs(), want.abs()
        if not errors.amax().isfinite():
            errors.nan_to_num_(math.inf, math.inf).masked_fill_(want.isnan() | (got == want), 0.0)
            sizes.nan_to_num_(0.0, 0.0)
        has_passed = torch.isin(rows, self._passed)

        def measure(name: str, of_rows: Tensor, stands_out: float) -> None:
            self._measures.setdefault((key, name), _Measure(stands_out)).add(of_rows, rows, has_passed)

        norms, of_errors = torch.linalg.vector_norm(sizes, dim=1), torch.linalg.vector_norm(errors, dim=1)
        measure("own rms", (of_errors / (norms + least)).clamp_(max=1), _STANDS_OUT_BESIDE_ITSELF)
        measure("own element", errors.div(sizes.add_(least)).amax(1).clamp_(max=1), _STANDS_OUT_BESIDE_ITSELF)
        norms = norms.clamp(min=_LEAST_SCALE * norms.square().mean().sqrt())
        measure("rms", of_errors / norms, _STANDS_OUT)
        sizes.add_(norms[:, None], alpha=want.shape[1] ** -0.5)
        measure("element", errors.div_(sizes).amax(1), _STANDS_OUT)

    def worst(self, most: int) -> list[int]:
        """Up to so many of the rows that stand out."""
        found = [suspect for measure in self._measures.values() for suspect in measure.suspects()]
        return list(dict.fromkeys(row for _, row in sorted(found, key=lambda suspect: -suspect[0])))[:most]
