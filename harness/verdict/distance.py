"""The largest distance between two tensors of one shape. They may be on different devices."""

import math

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.pieces import fetch, in_blocks
from ..numerics.spacing import ulp
from .ratios import same


def furthest(got: Tensor, other: Tensor) -> tuple[float, float]:
    """Also in ulps of the first's dtype. It is infinite if the first is not finite where the second is in range."""
    fmt = Format.of(got.dtype)
    distance = ulps = 0.0
    is_narrow = max(got.element_size(), other.element_size()) <= 4
    for r, y in in_blocks(other, got, dtype=torch.float32 if is_narrow else torch.float64):
        most, most_ulps = _largest((y - r).abs_(), r, fmt)
        if not math.isfinite(most_ulps):
            y, r = y.double(), r.double()
            if (~y.isfinite() & (r.abs() <= fmt.max / 2)).any():
                return math.inf, math.inf
            most, most_ulps = _largest((y - r).abs_().nan_to_num_(nan=0.0, posinf=0.0), r, fmt)
        distance, ulps = max(distance, most), max(ulps, most_ulps)
    return distance, ulps


def _largest(errors: Tensor, r: Tensor, fmt: Format) -> list[float]:
    return fetch(errors.max(), (errors / ulp(r, fmt)).max())


def from_reference(got: Tensor, reference: Tensor) -> float:
    """Where the reference is within the dtype's range. A non-finite value there is infinitely far."""
    limit = Format.of(got.dtype).max if got.is_floating_point() else math.inf
    distance = 0.0
    for r, y in in_blocks(reference, got):
        error = (y - r).abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
        distance = max(distance, torch.where(r.abs() <= limit, error, 0.0).max().item())
    return distance


def differ(first: Tensor, second: Tensor) -> bool:
    """Whether their `difference` is more than zero. It stops at the first block that shows this."""
    return any(difference(ours, theirs) for ours, theirs in in_blocks(first, second))


def difference(first: Tensor, second: Tensor) -> float:
    """Zero if they are equal. All NaNs are alike here, and so are both zeros."""
    distance = 0.0
    for ours, theirs in in_blocks(first, second):
        gaps = (ours - theirs).abs_()
        if not math.isfinite(most := gaps.max().item()):
            most = gaps.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(same(ours, theirs), 0.0).max().item()
        distance = max(distance, most)
    return distance
