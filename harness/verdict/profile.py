"""Compact figures of one output in one sample, from which reports draw their plots and their tolerances."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..numerics.formats import Array, Format, Mask, spans
from ..numerics.pieces import Extent, Pieces
from ..results.records import ULP_EDGES


class Block:
    """Some elements of an output beside their finite references, with what several figures need."""

    def __init__(self, y: Array, r: Array, fmt: Format | None, extent: Extent) -> None:
        self.y, self.r, self.extent = y, r, extent
        self.signed: Array = y - r
        self.error: Array = np.abs(self.signed)
        self.largest = float(self.error.max())
        if math.isnan(self.largest):
            self.error[np.isnan(self.error)] = self.largest = math.inf
        self.size: Array = np.abs(r)
        self.ulp = fmt.ulp(r) if fmt else np.ones_like(r)
        self.ulps: Array = self.error / self.ulp
        self.most_ulps = float(self.ulps.max())
        self.tiny = fmt.tiny if fmt else 1.0
        self._weights: tuple[Array, Array] | None = None

    @classmethod
    def among(cls, usable: Mask, y: Array, r: Array, bound: Array, fmt: Format | None) -> "tuple[Block, Array] | None":
        """The usable elements as a whole of their own, and their bound."""
        if not usable.all():
            y, r, bound = y[usable], r[usable], bound[usable]
        return (cls(y, r, fmt, Extent.of(r)), bound) if r.size else None

    @cached_property
    def doubtful(self) -> NDArray[np.intp] | slice:
        """The elements that may not be the nearest to their reference; or all, unless those are few among many."""
        if self.ulps.size > 1024 and (at := np.flatnonzero(self.ulps >= 0.5)).size < self.ulps.size / 8:
            return at
        return slice(None)

    @cached_property
    def inverse(self) -> Array:
        """One over the size, and zero below the format's normal range, where a relative error has no meaning."""
        inverse: Array = 1 / self.size
        if self.size.min() < self.tiny:
            inverse[self.size < self.tiny] = 0.0
        return inverse

    def weights(self, bound: Array) -> Array:
        """`inverse`, for the elements of at least the output's rms size that are not all but lost in their bound."""
        if self._weights is None or self._weights[0] is not bound:
            is_large = (self.size >= min(self.extent.rms, self.extent.peak)) & (self.size > 10 * bound)
            self._weights = bound, self.inverse * is_large
        return self._weights[1]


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

    def add(self, block: Block, bound: Array | None) -> None:
        """Without a bound, only `max_abs` and `max_ulp`."""
        self.max_abs, self.max_ulp = max(self.max_abs, block.largest), max(self.max_ulp, block.most_ulps)
        if bound is not None and block.largest:
            self.max_rel = max(self.max_rel, float((block.error * block.inverse).max()))
            self.rtol = max(self.rtol, float((block.error * block.weights(bound)).max()))
            self.atol = max(self.atol, float((block.error - self.rtol * (1 + 1e-9) * block.size).max()))


def distances(y: Array, r: Array, fmt: Format | None, judged: Mask, bound: Array) -> Distances:
    """Of the judged elements that are finite."""
    found, finite = Distances(), np.isfinite(y)
    if fmt and (judged & ~finite & (np.abs(r) <= fmt.max / 2)).any():
        return Distances(*[math.inf] * 5)
    if not np.array_equal(y, r) and (usable := Block.among(judged & finite & np.isfinite(r), y, r, bound, fmt)):
        found.add(*usable)
    return found


def furthest(got: Tensor, other: Tensor) -> tuple[float, float]:
    """The largest distance between two outputs, and the largest in ulps of the first's dtype."""
    fmt, ours, theirs = Format.of(got.dtype), Pieces(got), Pieces(other)
    distance = ulps = 0.0
    for span in spans(len(ours)):
        y, r = ours[span], theirs[span]
        error = np.abs(y - r)
        if not math.isfinite(error.max()):
            if (~np.isfinite(y) & (np.abs(r) <= fmt.max / 2)).any():
                return math.inf, math.inf
            error[~np.isfinite(error)] = 0.0
        distance, ulps = max(distance, float(error.max())), max(ulps, float((error / fmt.ulp(r)).max()))
    return distance, ulps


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

    def add(self, block: Block, bound: Array, fmt: Format, *, with_pair: bool) -> None:
        beyond = block.ulps[block.doubtful] if block.most_ulps > 0.5 else block.ulps[:0]
        within = block.r.size
        for at, edge in enumerate((*ULP_EDGES, math.inf)):
            more = int(np.count_nonzero(beyond > edge)) if block.most_ulps > edge else 0
            self.ulps[at] += within - more
            if not (within := more):
                break
        if not block.largest and not bound.any():
            return
        least, allowed = max(block.extent.rms, fmt.tiny), bound + block.ulp * 0.5
        if block.largest > self.error * least:
            self.error = max(self.error, float((block.error / np.maximum(block.size, least)).max()))
        at = int((block.error / allowed).argmax())
        scale, self.peak = max(float(block.size[at]), least), block.extent.peak
        error, room = float(block.error[at]) / scale, float(allowed[at]) / scale
        if not self.nearest[1] or error * self.nearest[1] > self.nearest[0] * room:
            self.nearest = error, room
        if with_pair:
            # With a whole ulp to spare, since a test may round its reference to the dtype too.
            self.rtol = max(self.rtol, float((bound * block.weights(bound)).max()) + fmt.eps)
            rest = max(float((bound - (self.rtol - fmt.eps) * block.size).max()), 0.0)
            self.atol = max(self.atol, rest + fmt.tiny * fmt.eps)


def profile(y: Array, r: Array, fmt: Format, judged: Mask, bound: Array, *, with_pair: bool) -> Profile:
    """Of the judged elements whose reference is within the format's range."""
    found = Profile()
    if usable := Block.among(judged & (np.abs(r) <= fmt.max) & np.isfinite(bound), y, r, bound, fmt):
        found.add(*usable, fmt, with_pair=with_pair)
    return found
