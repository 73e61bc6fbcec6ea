"""Indices judged by the values that they select, so that ties may break either way."""

import numpy as np
import torch
from torch import Tensor

from ...numerics.formats import dtype_name, flat_array
from ...verdict import ratios
from ...verdict.profile import Distances
from ...verdict.records import Miss, Verdict


def judge_indices(got: Tensor, want: Tensor, source: Tensor, dim: int | None) -> Verdict:
    """`got` and `want` index `source` along `dim`, or index all its elements if `dim` is None."""
    shape, dtype = tuple(got.shape), dtype_name(got.dtype)
    if dim is None or source.dim() == 0:
        source, got, want, dim = source.reshape(-1), got.reshape(-1), want.reshape(-1), 0
    elif got.dim() < source.dim():
        got, want = got.unsqueeze(dim), want.unsqueeze(dim)
    got, want = got.long(), want.long()
    last = source.shape[dim] - 1
    picked, right = (flat_array(source.gather(dim, index.clamp(0, last))) for index in (got, want))
    invalid = (got < 0) | (got > last) | (_repeats(got, dim) & ~_repeats(want, dim).any(dim, keepdim=True))
    wrong = ~ratios.same(picked, right) | invalid.numpy().reshape(-1)
    result = Verdict(dtype, "exact", 0.0, "fp32", np.zeros(wrong.shape), np.ones_like(wrong), Distances())
    if wrong.any():
        at = int(np.argmax(wrong))
        index = [int(position) for position in np.unravel_index(at, shape)]
        miss = Miss("accuracy", index, float(got.reshape(-1)[at]), float(want.reshape(-1)[at]), None, np.inf)
        result.grade, result.ratio, result.misses = "outside", np.inf, [miss]
    return result


def _repeats(index: Tensor, dim: int) -> Tensor:
    """Where an index has already occurred in its slice."""
    ordered, order = index.sort(dim=dim, stable=True)
    repeated = torch.diff(ordered, dim=dim, prepend=ordered.narrow(dim, 0, min(1, index.shape[dim])) - 1) == 0
    return torch.zeros_like(repeated).scatter(dim, order, repeated)
