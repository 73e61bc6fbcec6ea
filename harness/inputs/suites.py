"""The value suites, in float64 and not yet rounded. `RandomState` is used because its stream is frozen."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import RandomState

from ..oracle.formats import Array, Format

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Request:
    rng: RandomState
    shape: Shape
    fmt: Format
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
    upstream: str = "normal"  # the suite of the upstream gradients
    integers: str = "uniform"
    parts: int = 1
    special: bool = False  # judged on the forward only


def _zeros(request: Request) -> Array:
    values = request.normal()
    zero = np.asarray(request.uniform(0, 1) < 0.25)
    if len(request.shape) >= 2:
        zero[:1] = True
    # Multiplying keeps the sign, so that both zeros occur.
    return values * ~zero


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
    "normal": Suite(Request.normal),
    "positive": Suite(lambda r: r.uniform(0, 1), upstream="positive"),
    "offset": Suite(lambda r: r.normal() + (100 if r.fmt.bits <= 16 else 1000), integers="ends"),
    "tiny": Suite(lambda r: 1e-3 * r.normal(), upstream="positive"),
    "large": Suite(lambda r: 200 * r.normal()),
    "wide": Suite(lambda r: r.powers(-4, 2)),
    "constant": Suite(lambda r: np.full(r.shape, r.rng.uniform(0.1, 0.2)), upstream="positive", integers="equal"),
    "zeros": Suite(_zeros),
    "extreme": Suite(_extreme, parts=3, special=True),
    "nonfinite": Suite(_nonfinite, parts=3, special=True),
}


def within(values: Array, request: Request, low: float, high: float) -> Array:
    """`values` rounded to the format, with those outside [low, high] drawn again inside it."""
    if np.isfinite(low) and np.isfinite(high):
        again = request.uniform(low, high)
    else:
        distance = np.abs(np.where(np.isfinite(values), values, request.normal()))
        again = low + distance if np.isfinite(low) else high - distance if np.isfinite(high) else distance
    fmt = request.fmt
    values = fmt.round(np.where((values >= low) & (values <= high), values, again))
    # Rounding may carry a value over an end, such as 1e-9 to 0, so the ends move inwards to values of the format.
    ends = np.clip([low, high], -fmt.max, fmt.max)
    gaps = fmt.ulp(ends)
    lowest, highest = np.ceil(ends[0] / gaps[0]) * gaps[0], np.floor(ends[1] / gaps[1]) * gaps[1]
    if lowest > highest:
        return values
    return np.where(values < low, lowest, np.where(values > high, highest, values))


def integers(rng: RandomState, shape: Shape, low: int, high: int, style: str) -> np.ndarray:
    """From `low` up to, but without, `high`."""
    if 0 in shape:
        return np.zeros(shape, dtype=np.int64)
    if style == "equal":
        return np.full(shape, rng.randint(low, high, dtype=np.int64))
    if style == "ends":
        return np.where(rng.randint(0, 2, shape, dtype=np.int64) == 0, low, high - 1)
    return np.asarray(rng.randint(low, high, shape, dtype=np.int64))
