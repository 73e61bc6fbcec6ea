"""Values that must lie in a range: an input's `range`, and its `integers`."""

import numpy as np
from numpy.random import RandomState

from ..numerics.formats import Array, Format
from ..spec.layouts import Shape
from ..spec.suites import Request


def within(values: Array, request: Request, fmt: Format, low: float, high: float) -> Array:
    """`values` rounded to the format, with those outside [low, high] drawn again inside it."""
    if np.isfinite(low) and np.isfinite(high):
        again = request.uniform(low, high)
    else:
        distance = np.abs(np.where(np.isfinite(values), values, request.normal()))
        again = low + distance if np.isfinite(low) else high - distance if np.isfinite(high) else distance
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
