"""The value suites, in float64 and not yet rounded. To add one, add its entry to `SUITES`.

Recordings hold the hashes of these values, so a released suite must not change. `RandomState` has a frozen stream.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from .layouts import Shape

Array = NDArray[np.float64]


class FormatRange(NamedTuple):
    """Of the format that the values will be rounded to."""

    tiny: float
    max: float
    bits: int


@dataclass(frozen=True)
class Request:
    rng: RandomState
    shape: Shape
    fmt: FormatRange
    part: int = 0  # which of the suite's samples this is
    first: bool = True  # whether this is the case's first float input

    def normal(self) -> Array:
        return np.asarray(self.rng.standard_normal(self.shape))

    def uniform(self, low: float, high: float) -> Array:
        return np.asarray(self.rng.uniform(low, high, self.shape))

    def signs(self) -> Array:
        return np.where(self.uniform(0, 1) < 0.5, -1.0, 1.0)

    def powers(self, low: float, high: float) -> Array:
        """Either sign, with magnitudes spread evenly from `10**low` to `10**high`."""
        return self.signs() * 10 ** self.uniform(low, high)


@dataclass(frozen=True)
class Suite:
    floats: Callable[[Request], Array]
    depth: str = "standard"  # it is a default at this depth and at deeper ones
    upstream: str = "normal"  # the suite of the upstream gradients
    integers: str = "uniform"
    parts: int = 1
    special: bool = False  # judged on the forward only
    typical: bool = False  # values near 1, such as a hand-written test would use
    for_tiles: bool = False  # as a default, it runs only at a length that has several tiles and a remainder


def _zeros(request: Request) -> Array:
    values = request.normal()
    zero = np.asarray(request.uniform(0, 1) < 0.25)
    if len(request.shape) >= 2:
        zero[:1] = True
    # Multiplying keeps the sign, so that both zeros occur.
    return values * ~zero


def _edges(length: int) -> list[int]:
    """The positions at which tiled kernels go wrong: the ends, and both sides of the first and the last tile edge."""
    edges = [length - 1, 0]
    for tile in (16, 32, 64, 128):
        for edge in (tile, (length - 1) // tile * tile):
            if 0 < edge < length:
                edges += [edge, edge - 1]
    return list(dict.fromkeys(edges))


def _lanes(values: Array) -> Array:
    """A view with the longest dimension last."""
    return np.moveaxis(values, int(np.argmax(values.shape)), -1)


def _sparse(request: Request) -> Array:
    """Each output is then a sum of few terms, so one that is dropped or doubled is a large error."""
    values = request.normal()
    if values.size < 2:
        return values
    lanes = _lanes(values)
    is_kept = request.rng.uniform(0, 1, lanes.shape[-1]) < 2 / lanes.shape[-1]
    is_kept[_edges(lanes.shape[-1])] = True
    lanes[..., ~is_kept] = 0.0
    return values


def _spiked(request: Request) -> Array:
    """One large element in each lane, at each edge in turn, so that running maxima move and must be rescaled."""
    values = request.normal()
    if values.size < 2:
        return values
    lanes = _lanes(values)
    places = np.resize(_edges(lanes.shape[-1]), (*lanes.shape[:-1], 1))
    np.put_along_axis(lanes, places, request.rng.uniform(8, 12, places.shape), -1)
    return values


def _exact(request: Request) -> Array:
    """Sums of products of small whole numbers need no rounding."""
    return np.floor(request.uniform(-2, 3))


def _extreme(request: Request) -> Array:
    if request.part == 1:
        return request.normal() * request.fmt.tiny
    if request.part == 2 and not request.first:
        return request.signs() * request.uniform(1, 4) * request.fmt.tiny
    return request.signs() * request.uniform(0.25, 1) * min(request.fmt.max, 2.0**119)


def _nonfinite(request: Request) -> Array:
    values = request.normal()
    if values.size:
        values.flat[[0, -1]] = (np.nan, np.inf, -np.inf)[request.part]
    return values


SUITES = {
    "normal": Suite(Request.normal, depth="quick", typical=True),
    "positive": Suite(lambda r: r.uniform(0, 1), depth="quick", upstream="positive", typical=True),
    "offset": Suite(lambda r: r.normal() + (100 if r.fmt.bits <= 16 else 1000), integers="ends"),
    "tiny": Suite(lambda r: 1e-3 * r.normal(), upstream="positive"),
    "large": Suite(lambda r: 200 * r.normal()),
    "wide": Suite(lambda r: r.powers(-4, 2)),
    "constant": Suite(lambda r: np.full(r.shape, r.rng.uniform(0.1, 0.2)), upstream="positive", integers="equal"),
    "zeros": Suite(_zeros),
    "sparse": Suite(_sparse, upstream="sparse", for_tiles=True),
    "spiked": Suite(_spiked, for_tiles=True),
    "exact": Suite(_exact, upstream="exact", for_tiles=True),
    "extreme": Suite(_extreme, depth="full", parts=3, special=True),
    "nonfinite": Suite(_nonfinite, depth="full", parts=3, special=True),
}
