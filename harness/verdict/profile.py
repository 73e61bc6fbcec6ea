"""Compact figures of one output in one sample, from which reports draw their plots and their tolerances."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.pieces import Extent, fetch
from ..numerics.spacing import LAYOUTS, operand, ulp
from ..results.records import ULP_EDGES
from .limits import Derived, Explicit, Limit
from .output import Block

# A factor that is surely more than the roundings of a quotient and a product.
_MARGINS = {torch.float32: 1 + 2.0**-21, torch.float64: 1 + 1e-9}
# For each whole number of doublings from the first edge on, its bin in the histogram.
_BINS = [sum(edge < ULP_EDGES[0] * 2**step for edge in ULP_EDGES) for step in range(13)]
_BITS_OF_A_QUARTER = {torch.float32: 125 << 23, torch.float64: 1021 << 52}


@dataclass
class Distances:
    """The largest errors, and a pair `rtol`, `atol` that covers them.

    `rtol` covers the elements of at least the output's rms size; `atol` covers what that leaves of the smaller ones,
    and those that are all but lost in their bound, as a sum that cancels is.
    """

    max_abs: float = 0.0
    max_rel: float = 0.0
    max_ulp: float = 0.0
    rtol: float = 0.0
    atol: float = 0.0


@dataclass
class Profile:
    """Errors are *scaled*: relative to the element's size, or to the output's rms if that is more."""

    # How many elements lie within each edge, and beyond the last.
    ulps: list[int] = field(default_factory=lambda: [0] * (len(ULP_EDGES) + 1))
    error: float = 0.0  # the largest
    nearest: tuple[float, float] = (0.0, 0.0)  # the error that takes the most of what is allowed, and that allowance
    rtol: float = 0.0  # with `atol`, a pair that admits whatever the bound does
    atol: float = 0.0
    peak: float = 0.0  # the largest magnitude of the reference


class Figures(NamedTuple):
    distances: Distances
    profile: Profile | None  # of floats


def figures(limit: Limit, widest: Derived) -> Figures:
    """Of an output that was held to `limit`. `widest` is the last bound that was tried for its grade."""
    output, fmt = limit.output, limit.output.fmt
    extent = output.extent if output.other is None else Extent.of(output.other)
    is_bounded = widest.is_finite and (not isinstance(limit, Derived) or limit.is_finite)
    is_in_range = max(output.extent.peak, extent.peak) <= fmt.max if fmt else math.isfinite(extent.peak)
    if is_bounded and is_in_range:
        found = _Survey(limit, widest, extent, None).figures()
        # An element that is not finite shows here, and so does a quotient that overflows in float32.
        if math.isfinite(found.distances.max_ulp + found.distances.max_rel):
            return found
    choices = [_Choice(block, limit) for block in output.blocks()]
    finite = [choice.finite for choice in choices]
    found = _survey_of(limit, widest, finite)
    if fmt is None:
        return found
    in_range = [choice.in_range for choice in choices]
    if not widest.is_finite:
        in_range = [mask & (widest.allowed(span) < math.inf) for mask, span in zip(in_range, output.spans, strict=True)]
    is_same = all(map(torch.equal, finite, in_range))
    profile = found.profile if is_same else _survey_of(limit, widest, in_range).profile
    is_far = any(choice.is_infinitely_far for choice in choices)
    return Figures(Distances(*[math.inf] * 5) if is_far else found.distances, profile)


def largest_error(limit: Derived) -> float:
    """The `max_abs` of a float output's figures against its reference, for less work."""
    largest = 0.0
    for block in limit.output.blocks():
        errors = block.towards.abs()
        own = errors.amax().item()
        if not (limit.is_finite and math.isfinite(own)):
            choice = _Choice(block, limit)
            own = math.inf if choice.is_infinitely_far else torch.where(choice.finite, errors, 0.0).amax().item()
        largest = max(largest, own)
    return largest


class _Choice:
    """Which elements of a block count: the `finite` ones for the distances, and those `in_range` for the profile."""

    def __init__(self, block: Block, limit: Limit) -> None:
        judged, sizes, is_finite = limit.judged(block), block.target.abs(), block.y.abs() < math.inf
        self.finite = judged & is_finite & (sizes < math.inf)
        self.in_range, self.is_infinitely_far = judged, False
        if block.fmt is not None:
            self.in_range = judged & (sizes <= block.fmt.max)
            self.is_infinitely_far = bool((judged & ~is_finite & (sizes <= block.fmt.max / 2)).any())


def _survey_of(limit: Limit, widest: Derived, masks: Sequence[Tensor]) -> Figures:
    """The elements that each block's mask chooses, as a whole of their own and in float64."""
    targets = (block.target.masked_select(mask) for block, mask in zip(widest.output.blocks(), masks, strict=True))
    return _Survey(limit, widest, Extent.of_blocks(part for part in targets if part.numel()), masks).figures()


class _Part:
    """The elements of a block that count, with what several figures need."""

    def __init__(self, block: Block, limit: Limit, widest: Derived, extent: Extent, mask: Tensor | None) -> None:
        self._fmt, self._extent, self._most_bound = block.fmt, extent, widest.most
        self._tiny = block.fmt.tiny if block.fmt else 1.0
        self.bound, self._target = widest.allowed(block.span), block.target
        if block.fmt is not None and block.other is None and mask is None:
            self.error, self.size = block.towards.abs(), block.size
        else:
            self.error, self.size = (block.y - block.target).abs_(), block.target.abs()
        # How far each may be from its target. A derived bound leaves out the last rounding.
        self.width = self.bound
        if isinstance(limit, Explicit):
            self.width = limit.allowed(block.span)
        elif block.fmt is not None and block.other is not None:
            self.width = 2 * self.bound + ulp(block.r, block.fmt, 0.5)
        if mask is not None:
            at = mask.nonzero().flatten()
            columns = (self.error, self.size, self._target, self.bound, self.width)
            self.error, self.size, self._target, self.bound, self.width = (
                column.index_select(0, at).double() for column in columns
            )
            self.error.nan_to_num_(nan=math.inf, posinf=math.inf)

    @cached_property
    def ulp(self) -> Tensor:
        # From float64, since a size just below a power of two would round up into the next binade.
        return ulp(self._target, self._fmt).to(self.size.dtype) if self._fmt else torch.ones_like(self.size)

    def sizes_from(self, least: float) -> Tensor:
        """The others are infinite, so that a share of them is zero."""
        return torch.threshold(self.size, least / _MARGINS[self.size.dtype], math.inf)

    @cached_property
    def large_sizes(self) -> Tensor:
        """Those of at least the output's rms, that are normal and not all but lost in their bound."""
        least = max(min(self._extent.rms, self._extent.peak), self._tiny)
        sizes = self.sizes_from(least)
        if 11 * self._most_bound < least:
            return sizes
        return sizes.div_(torch.sub(self.size, self.bound, alpha=10).gt_(operand(0.0, sizes)))

    def relative_errors(self) -> Tensor:
        """Zero below the format's normal range, where they have no meaning."""
        return self.error / self.sizes_from(self._tiny)

    def rest(self, of: Tensor, rtol: float) -> Tensor:
        """The most that `rtol` leaves uncovered."""
        share = min(rtol * _MARGINS[self.size.dtype], torch.finfo(self.size.dtype).max)
        return torch.sub(of, self.size, alpha=share).amax()


class _Rest(NamedTuple):
    """What the `rtol` of the blocks so far leaves of one block. A later block may raise that, and so lower this."""

    atol: float
    rtol: float
    block: int


class _Survey:
    """Gathers the figures block by block."""

    def __init__(self, limit: Limit, widest: Derived, extent: Extent, masks: Sequence[Tensor] | None) -> None:
        self._limit, self._widest, self._extent, self._masks = limit, widest, extent, masks
        self._output = widest.output
        self._distances, self._profile = Distances(), Profile()
        self._nearest_share, self._bound_rtol = -1.0, 0.0
        self._error_rests: list[_Rest] = []
        self._bound_rests: list[_Rest] = []

    def figures(self) -> Figures:
        fmt, distances, profile = self._output.fmt, self._distances, self._profile
        for block in range(len(self._output.spans)):
            if (part := self._part(block)).size.numel():
                self._add(part, block)
        distances.atol = self._atol(self._error_rests, distances.rtol, lambda part: part.error)
        if fmt is not None and self._bound_rests:
            # With a whole ulp to spare, since a test may round its reference to the dtype too.
            profile.rtol = self._bound_rtol + fmt.eps
            profile.atol = self._atol(self._bound_rests, self._bound_rtol, lambda part: part.bound) + fmt.tiny * fmt.eps
        return Figures(distances, None if fmt is None else profile)

    def _part(self, block: int) -> _Part:
        mask = None if self._masks is None else self._masks[block]
        return _Part(self._output.block(self._output.spans[block]), self._limit, self._widest, self._extent, mask)

    def _add(self, part: _Part, block: int) -> None:
        distances, fmt = self._distances, self._output.fmt
        ulps = part.error / part.ulp
        largest, most_ulps = fetch(part.error.amax(), ulps.amax())
        if math.isnan(largest):
            distances.max_ulp = math.inf
            return
        distances.max_abs, distances.max_ulp = max(distances.max_abs, largest), max(distances.max_ulp, most_ulps)
        if largest:
            relative, rtol = fetch(part.relative_errors().amax(), (part.error / part.large_sizes).amax())
            distances.max_rel, distances.rtol = max(distances.max_rel, relative), max(distances.rtol, rtol)
            self._error_rests.append(_Rest(part.rest(part.error, distances.rtol).item(), distances.rtol, block))
        if fmt is None:
            return
        self._add_ulps(ulps, most_ulps)
        if largest or part.width.amax().item() or part.bound.amax().item():
            self._add_scaled(part, block, fmt, largest)

    def _add_ulps(self, ulps: Tensor, most: float) -> None:
        if most <= ULP_EDGES[0]:
            self._profile.ulps[0] += ulps.numel()
            return
        # The edges are powers of two, so the exponent of the float just below a value says which it is within.
        integers, fraction = LAYOUTS[ulps.dtype]
        bits = ulps.clamp_(ULP_EDGES[0], 2 * ULP_EDGES[-1]).view(integers)
        bits.sub_(operand(_BITS_OF_A_QUARTER[ulps.dtype] + 1, bits)).bitwise_right_shift_(operand(fraction, bits))
        for at, count in zip(_BINS, bits.bincount().tolist(), strict=False):
            self._profile.ulps[at] += count

    def _add_scaled(self, part: _Part, block: int, fmt: Format, largest: float) -> None:
        profile, least = self._profile, max(self._extent.rms, fmt.tiny)
        profile.peak = self._extent.peak
        if largest > profile.error * least:
            profile.error = max(profile.error, (part.error / part.size.clamp_min(least)).amax().item())
        allowed = part.width if isinstance(self._limit, Explicit) else torch.add(part.width, part.ulp, alpha=0.5)
        shares = (part.error / allowed).nan_to_num_(nan=0.0, posinf=math.inf)
        if (share := shares.amax().item()) > self._nearest_share:
            self._nearest_share, at = share, int(shares.argmax())
            size, error, room = fetch(part.size[at], part.error[at], allowed[at])
            profile.nearest = error / max(size, least), room / max(size, least)
        if self._output.other is None:
            rtol = self._bound_rtol = max(self._bound_rtol, (part.bound / part.large_sizes).amax().item())
            self._bound_rests.append(_Rest(part.rest(part.bound, rtol).item(), rtol, block))

    def _atol(self, rests: list[_Rest], rtol: float, of: Callable[[_Part], Tensor]) -> float:
        atol = 0.0
        for rest in sorted(rests, key=lambda rest: -rest.atol):
            if rest.atol > atol and rest.rtol == rtol:
                atol = rest.atol
            elif rest.atol > atol:
                part = self._part(rest.block)
                atol = max(atol, part.rest(of(part), rtol).item())
        return atol
