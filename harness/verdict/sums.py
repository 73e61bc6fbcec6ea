"""A coarse verdict on a sum that is too large for bounds. docs/large-samples.md gives the rule."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.pieces import Extent, in_blocks
from ..oracle.roundoff import UNVERIFIED_ABOVE
from ..results.figures import number, percent

# A sum may err so many times as much as is expected.
_MARGIN = 3.0
# In epsilons. That allows for an accumulator in 16 bits over some dozens of chunks.
_LEAST_TOLERANCE = 4.0
# One row or column is noisier than all of them.
_MARGIN_OF_A_SLICE, _LEAST_OF_A_SLICE = 8.0, 0.25
_FP32_ROUNDOFF = 2.0**-24
# In tolerances, and as a share of a slice's values.
_GROSS, _GROSS_IN_A_SLICE = 8.0, 0.7
_VANISHES = 1e-6


class Sum:
    """Of a reference's gradients for groups of rows. It is in fp32, unless their input is in float64."""

    def __init__(self, like: Tensor) -> None:
        self.values = torch.zeros(
            like.shape, dtype=torch.float64 if like.dtype == torch.float64 else torch.float32, device=like.device
        )
        self.norms: list[float] = []  # of each group's

    def add(self, gradient: Tensor, view: Tensor, place: tuple[int, Tensor] | None = None) -> None:
        """To a `view` of its values. `place` is a dimension and positions along it, if it is only for those."""
        self.norms.append(float(torch.linalg.vector_norm(gradient)))
        if place is None:
            view.add_(gradient)
        else:
            view.index_add_(place[0], place[1].to(view.device), gradient.to(view.dtype))


class Comparison(NamedTuple):
    share: float  # the tolerance, as a share of the rms
    ratio: float  # of the error to that
    flaw: str  # in words, for a ratio over 1
    is_gross: bool = False  # it is wrong even if this gradient is far noisier than the subject's others


def noise_of(got: Tensor, want: Tensor) -> float:
    """The rms error of an output that has passed, as a share of its rms. Infinite if it is nothing but noise."""
    error = Extent.of_blocks(ours - theirs for ours, theirs in in_blocks(want, got)).rms
    size = Extent.of(want).rms
    return error / size if error < size else math.inf if error else 0.0


def compare(got: Tensor, want: Sum, noise: float, terms: int, *, may_have_ties: bool) -> Comparison | None:
    """None if the sum is not a number, or may overflow. Or if its tolerance says nothing.

    It uses up `want`, whose elements have up to so many `terms`.
    """
    fmt, extent = Format.of(got.dtype), Extent.of(want.values)
    if got.shape != want.values.shape or not got.numel() or not extent.peak < fmt.max / 2:
        return None
    if may_have_ties:
        # A decision that goes the other way may lie in any row, and none need lie in those that were judged.
        noise = max(noise, math.sqrt(fmt.eps) / 4)
    roundoff = min(fmt.eps / 2, _FP32_ROUNDOFF)
    noise = max(noise, fmt.eps / 4) + (math.sqrt(terms) / 2 + terms / 32) * roundoff
    expected = noise * _scale(want, extent.rms) if any(want.norms) else 0.0
    underflow = fmt.tiny * fmt.eps * len(want.norms)
    allowed = max(_MARGIN * expected, _LEAST_TOLERANCE * fmt.eps * extent.rms) + underflow
    share = allowed / extent.rms if extent.rms else 0.0 if math.isfinite(noise) else math.inf
    sizes = [_norms_along(want.values, dim) for dim in range(got.dim())]
    errors = want.values.sub_(got)
    if not math.isfinite((error := Extent.of(errors)).peak):
        return Comparison(share, math.inf, "it holds NaN or infinity, and the reference's does not", is_gross=True)
    if math.isinf(share):
        return None
    in_a_slice = _wrong_slice(errors, sizes, share) if extent.rms and not may_have_ties else None
    if error.rms > allowed:
        flaw = f"its rms error is {number(error.rms)}, where its rms is {number(extent.rms)}"
        # What is zero by mathematics leaves far more noise in a kernel than in float64.
        is_gross = error.rms > _GROSS * allowed or (in_a_slice is not None and in_a_slice.is_gross)
        is_gross &= extent.rms > _VANISHES * error.rms
        return Comparison(share, error.rms / allowed, flaw, is_gross)
    if in_a_slice is not None:
        return in_a_slice
    return Comparison(share, error.rms / allowed, "") if share <= UNVERIFIED_ABOVE else None


def _scale(want: Sum, rms: float) -> float:
    """What the sum's error grows with. That lies halfway between errors that are independent and ones that add up."""
    sizes = [norm / math.sqrt(want.values.numel()) for norm in want.norms]
    return min(math.fsum(sizes), max(rms, math.hypot(*sizes)) * len(sizes) ** 0.25)


def _wrong_slice(errors: Tensor, sizes: list[Tensor], share: float) -> Comparison | None:
    """`sizes` has the norms of the reference's slices, along each dimension."""
    limit = max(_MARGIN_OF_A_SLICE * share, _LEAST_OF_A_SLICE)
    for dim, norms in enumerate(sizes):
        # Where few slices hold nearly all, as the labels do in a vocabulary, those set the scale.
        usual = float(norms.square().norm() / norms.norm())
        worst, at = (_norms_along(errors, dim) / norms.clamp(min=usual)).max(0)
        if worst > limit:
            flaw = f"its rms error is {percent(float(worst))} at index {int(at)} of dimension {dim}"
            return Comparison(share, float(worst) / limit, flaw, is_gross=float(worst) > _GROSS_IN_A_SLICE)
    return None


def _norms_along(values: Tensor, dim: int) -> Tensor:
    others = [other for other in range(values.dim()) if other != dim]
    return (torch.linalg.vector_norm(values, dim=others) if others else values.abs()).double()
