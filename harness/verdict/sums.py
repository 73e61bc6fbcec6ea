"""A coarse verdict on a sum, or another result, that is too large for bounds. docs/large-samples.md gives the rule."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.pieces import Extent
from ..oracle.blocks import matching_views
from ..oracle.roundoff import UNVERIFIED_ABOVE, drift_of_sum
from ..results.figures import number, percent
from ..spec.parts import Tolerance
from .strays import Strays, peaks_of_rows

# In epsilons. The first allows for an accumulator in 16 bits over some dozens of chunks. In a wider dtype, the
# roundings inside a matmul count too, and an emulated kernel makes none of those.
_LEAST_IN_16_BITS, _LEAST_IN_WIDER = 4.0, 256.0
# Times the error of an emulated kernel.
_MARGIN_IN_16_BITS, _MARGIN_IN_WIDER = 4.5, 128.0
# One row or column is noisier than all of them.
_LEAST_OF_A_SLICE, _MARGIN_OF_A_SLICE = 0.25, 2.0
# So many slices in a row, as a tile gives, fail if each is off by this share of itself. One may be so by cancellation.
_LEAST_RUN, _MOST_IN_A_RUN = 8, 0.5
# Of the rms. No smaller error counts there.
_NEGLIGIBLE = 1e-3
# Times the tolerance of the rms error, for one element.
_MARGIN_OF_AN_ELEMENT = 8.0
_FP32_ROUNDOFF = 2.0**-24
# A kernel may take a decision the other way in so many rows, though the emulated one does in none.
_MOST_UNSEEN_JUMPS = 16
# Of its tolerance. A gradient that is smaller is zero by mathematics.
_VANISHES = 1e-6


class Sum:
    """Of gradients for groups of rows. It is in fp32, unless their input is in float64."""

    def __init__(self, like: Tensor) -> None:
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        self.values = torch.zeros(like.shape, dtype=dtype, device=like.device)
        self.norms: list[float] = []  # of each group's

    def add(self, gradient: Tensor, view: Tensor, place: tuple[int, Tensor] | None = None) -> None:
        """To a `view` of its values. `place` is a dimension and positions along it, if it is only for those."""
        self.norms.append(float(torch.linalg.vector_norm(gradient)))
        if place is None:
            # torch would make a copy of the whole sum in float64.
            for total, more in matching_views(view, gradient):
                total.add_(more)
        else:
            view.index_add_(place[0], place[1].to(view.device), gradient.to(view.dtype))


class Sizes(NamedTuple):
    """Of a tensor that need not be kept."""

    rms: float
    peak: float
    slices: list[Tensor]  # the norm of each, along each dimension
    row_peaks: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Sizes":
        extent, slices = Extent.of(values), []
        for dim in range(values.dim()):
            others = [other for other in range(values.dim()) if other != dim]
            slices.append((torch.linalg.vector_norm(values, dim=others) if others else values.abs()).double())
        return cls(extent.rms, extent.peak, slices, peaks_of_rows(values))


def noise_of(errors: Sum) -> Sizes:
    """Of an emulated kernel. Its groups' errors may cancel by chance, the more so if they have few elements."""
    sizes, count = Sizes.of(errors.values), max(errors.values.numel(), 1)
    independent = math.hypot(*errors.norms) / math.sqrt(count)
    return sizes._replace(rms=max(sizes.rms, independent) * (1 + 4 / math.sqrt(count)))


class Finding(NamedTuple):
    share: float  # the tolerance, as a share of the rms. Zero for a gradient that is zero by mathematics
    ratio: float  # of the error to the tolerance
    flaw: str = ""  # in words, for a ratio over 1


class Comparison:
    """Of the subject's sum over so many `rows` with the reference's, which it uses up. Its steps round to `fmt`.

    A comparison `of_elements` also looks for single ones that are far off.
    """

    def __init__(
        self, got: Tensor, want: Sum, fmt: Format, rows: int, tolerance: Tolerance, *, of_elements: bool = False
    ) -> None:
        self._fmt, self._rows, stored = fmt, rows, Format.of(got.dtype)
        self._values = Sizes.of(want.values)
        # The reference's may be no number, or may overflow.
        self.is_possible = got.shape == want.values.shape and self._values.peak < stored.max / 2
        epsilons = _LEAST_IN_16_BITS if fmt.bits <= 16 else _LEAST_IN_WIDER
        accumulated = drift_of_sum(rows) * min(fmt.eps / 2, _FP32_ROUNDOFF)
        share = max(epsilons * fmt.eps, stored.eps) + accumulated
        share = max(share, tolerance.rtol or 0.0, (tolerance.ulp or 0.0) * stored.eps)
        self._least_of_any = stored.tiny * stored.eps * len(want.norms) + (tolerance.atol or 0.0)
        self._least = share * self._values.rms + self._least_of_any
        self._elements = got.numel()
        self._strays = None
        if of_elements and self.is_possible:
            self._strays = Strays(got, want.values, _MARGIN_OF_AN_ELEMENT * share, self._least)
        self._errors = Sizes.of(want.values.sub_(got)) if self.is_possible else self._values

    @property
    def relative_error(self) -> float:
        """In rms."""
        return self._errors.rms / self._values.rms if self._values.rms else math.inf

    @property
    def is_far_off(self) -> bool:
        """Whether its rms error is beyond the plain tolerance."""
        return self._errors.rms > self._least

    @property
    def suspicion(self) -> str:
        """In words, where there is no plain finding."""
        found = self._held_to(self._least, None, tests_slices=True)
        return found.flaw if found is not None else f"its rms error is {percent(self.relative_error)}"

    def plain_finding(self) -> Finding | None:
        """None if it takes an emulated kernel to tell."""
        found = self._held_to(self._least, None, tests_slices=True)
        return found if found is not None and not 1 < found.ratio < math.inf else None

    def beside(self, noise: Sizes, *, may_have_ties: bool) -> Finding | None:
        """None if a correct kernel may be as far off as it is, and that is too far for a pass."""
        allowed = max(self._least, self._margin * noise.rms)
        if may_have_ties:
            allowed = max(allowed, self._values.rms * math.sqrt(_MOST_UNSEEN_JUMPS / self._rows))
        return self._held_to(allowed, noise, tests_slices=not may_have_ties)

    @property
    def _margin(self) -> float:
        return _MARGIN_IN_16_BITS if self._fmt.bits <= 16 else _MARGIN_IN_WIDER

    def _held_to(self, allowed: float, noise: Sizes | None, *, tests_slices: bool) -> Finding | None:
        error, rms = self._errors.rms, self._values.rms
        if not math.isfinite(self._errors.peak):
            return Finding(0.0, math.inf, "it holds NaN or infinity, and the reference's does not")
        if error > allowed:
            return Finding(0.0, error / allowed, f"its rms error is {number(error)}, where its rms is {number(rms)}")
        if rms <= _VANISHES * allowed:
            return Finding(0.0, error / allowed)
        if tests_slices and (found := self._wrong_slice(noise) or self._wrong_run(noise) or self._wrong_element(noise)):
            return found
        return (
            Finding(min(allowed / rms, UNVERIFIED_ABOVE), error / allowed) if error <= UNVERIFIED_ABOVE * rms else None
        )

    def _wrong_slice(self, noise: Sizes | None) -> Finding | None:
        for dim, (norms, errors) in enumerate(zip(self._values.slices, self._errors.slices, strict=True)):
            # Where few slices hold nearly all, as the labels do in a vocabulary, those set the scale.
            allowed = norms.clamp(min=float(norms.square().norm() / norms.norm())) * _LEAST_OF_A_SLICE
            allowed.clamp_(min=self._least * math.sqrt(self._elements / len(norms)))
            if noise is not None:
                usual = noise.slices[dim].square().mean().sqrt()
                allowed = allowed.maximum(noise.slices[dim].maximum(usual) * (_MARGIN_OF_A_SLICE * self._margin))
            worst, at = (errors / allowed).max(0)
            if worst > 1:
                share = percent(float(errors[at] / norms[at].clamp(min=allowed[at])))
                return Finding(0.0, float(worst), f"its rms error is {share} at index {int(at)} of dimension {dim}")
        return None

    def _wrong_run(self, noise: Sizes | None) -> Finding | None:
        """Small slices count too here. Most rows of a vocabulary are no token's label, and have a tiny gradient."""
        for dim, (norms, errors) in enumerate(zip(self._values.slices, self._errors.slices, strict=True)):
            if len(norms) < _LEAST_RUN:
                continue
            least = _NEGLIGIBLE * self._values.rms + self._least_of_any
            allowed = (norms * _MOST_IN_A_RUN).clamp_(min=least * math.sqrt(self._elements / len(norms)))
            if noise is not None:
                allowed = allowed.maximum(noise.slices[dim] * (_MARGIN_OF_A_SLICE * self._margin))
            worst, at = (errors / allowed).unfold(0, _LEAST_RUN, 1).amin(1).max(0)
            if worst > 1:
                place = f"index {int(at)} to {int(at) + _LEAST_RUN - 1} of dimension {dim}"
                return Finding(0.0, float(worst), f"it is off by over {percent(_MOST_IN_A_RUN)} from {place}")
        return None

    def _wrong_element(self, noise: Sizes | None) -> Finding | None:
        allowed = None if noise is None else noise.row_peaks * (_MARGIN_OF_A_SLICE * self._margin)
        if self._strays is None or (stray := self._strays.worst(allowed)) is None:
            return None
        flaw = f"at {stray.position} it is off by {number(stray.error)}, where values are about {number(stray.size)}"
        return Finding(0.0, stray.ratio, flaw)
