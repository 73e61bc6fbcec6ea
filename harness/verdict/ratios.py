"""The verdict on each element, as a ratio of its error to its bound. Above 1 it fails.

In all of these, `y` holds values of the format and `r` is the float64 reference. A NaN in `r` gives 0: the caller
decides whether `y` must be NaN there. A NaN in `y` alone gives infinity, unless the bound is infinite.
"""

import numpy as np
import torch

from ..numerics.formats import Array, Format, Mask
from ..numerics.pieces import rms
from ..oracle.roundoff import UNVERIFIED_ABOVE

# In eps. A wider bound would hide a gain of 2% in bf16, or a 16-bit accumulator of a few dozen terms.
_LOOSE = 1.5
# Short of a whole gap, since a value that the format holds exactly must stay as it is.
_ALMOST_TWO = 2 - 2.0**-30


def _half_gap(y: Array, towards: Array, fmt: Format) -> Array:
    """Half the distance from `y` to its neighbour on one side. Below a power of two, that is half as much."""
    # As `np.nextafter` would, several times faster: where the signs differ, the bits of the size drop by one.
    inward = ((towards - y).view(np.int64) ^ y.view(np.int64)) >> 63
    inward += np.maximum(np.abs(y), fmt.tiny).view(np.int64)
    return fmt.ulp(inward.view(np.float64), 0.5)


def finite_excess(y: Array, r: Array, fmt: Format, *, stochastic: bool = False) -> Array:
    """`excess`, where all values are known to be finite."""
    gap = _half_gap(y, r, fmt)
    distance: Array = np.maximum(np.abs(r - y) - (gap * _ALMOST_TWO if stochastic else gap), 0.0)
    return distance


def excess(y: Array, r: Array, fmt: Format, *, stochastic: bool = False) -> Array:
    """The distance from `r` to the nearest real number that rounds to `y`, or may under stochastic rounding."""
    if (infinite := np.isinf(y)).any():
        y, r = np.clip(y, -fmt.top, fmt.top), np.where(infinite, np.clip(r, -fmt.top, fmt.top), r)
    distance = finite_excess(y, r, fmt, stochastic=stochastic)
    distance[np.isnan(y)] = np.inf
    distance[np.isnan(r)] = 0.0
    return distance


def excess_between(first: Array, second: Array, fmt: Format) -> Array:
    """The distance between the real numbers that round to `first` and those that round to `second`."""
    first, second = np.clip(first, -fmt.top, fmt.top), np.clip(second, -fmt.top, fmt.top)
    gaps = _half_gap(first, second, fmt) + _half_gap(second, first, fmt)
    distance: Array = np.maximum(np.abs(first - second) - gaps, 0.0)
    distance[np.isnan(first) != np.isnan(second)] = np.inf
    distance[np.isnan(first) & np.isnan(second)] = 0.0
    return distance


def over(distance: Array, bound: Array) -> Array:
    """`distance / bound`, where no distance meets any bound and an infinite bound admits anything."""
    ratio: Array = distance / bound
    ratio[(distance == 0) | np.isinf(bound)] = 0.0
    return ratio


def same(first: Array, second: Array) -> Mask:
    """Equality in which NaN equals NaN."""
    equal: Mask = (first == second) | (np.isnan(first) & np.isnan(second))
    return equal


def is_tight(bound: Array, size: Array, typical: float) -> Mask:
    """Where a bound is small beside the element's own size, or beside the typical one."""
    tight: Mask = bound <= UNVERIFIED_ABOVE * np.maximum(size, typical)
    return tight


def verified(r: Array, bound: Array) -> Mask:
    return np.isfinite(bound) & is_tight(bound, np.abs(r), rms(r))


def is_loose(bound: Array, reference: Array, dtype: torch.dtype) -> bool:
    """Whether the bound leaves room for a fault that is worth the ensemble's runs."""
    sizes = np.abs(reference)
    is_nonzero = sizes > 0
    sizes *= _LOOSE * Format.of(dtype).eps
    return bool(np.count_nonzero((bound > sizes) & is_nonzero) > 0.9 * np.count_nonzero(is_nonzero))


def is_unbounded(bound: Array) -> bool:
    """After a tie, as in a max-pool of clamped values, even the fp32 bound may say nothing of most elements."""
    return bool(np.count_nonzero(np.isinf(bound)) > bound.size / 2)
