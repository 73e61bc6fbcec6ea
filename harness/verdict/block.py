"""A part of an output beside its reference."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..numerics.formats import Array, Format, Mask
from ..numerics.pieces import Extent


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
