"""Compact figures of one output in one sample, from which reports draw their plots and their tolerances."""

from dataclasses import dataclass

import numpy as np

from ..results import ULP_EDGES
from .formats import Array, Format, Mask
from .verdict import rms

_EDGES = np.array(ULP_EDGES)


@dataclass(frozen=True)
class Profile:
    """Errors are *scaled*: relative to the element's size, or to the output's rms if that is more."""

    ulps: list[int]  # how many elements lie within each edge, and beyond the last
    error: float = 0.0  # the largest
    nearest: tuple[float, float] = (0.0, 0.0)  # the error that takes the most of what is allowed, and that allowance
    rtol: float = 0.0  # with `atol`, a pair that admits whatever the bound does
    atol: float = 0.0
    peak: float = 0.0  # the largest magnitude of the reference


def profile(y: Array, r: Array, fmt: Format, judged: Mask, bound: Array, *, with_pair: bool) -> Profile:
    """Of the judged elements whose reference is within the format's range."""
    usable = judged & (np.abs(r) <= fmt.max) & np.isfinite(bound)
    if not usable.all():
        y, r, bound = y[usable], r[usable], bound[usable]
    counts = [r.size, *[0] * len(ULP_EDGES)]
    if not bound.any() and np.array_equal(y, r):
        return Profile(counts)
    error, size, ulp, typical = np.abs(y - r), np.abs(r), fmt.ulp(r), rms(r)
    error[np.isnan(error)] = np.inf
    if (inexact := error > ulp / 2).any():
        counts = np.bincount(np.searchsorted(_EDGES, error[inexact] / ulp[inexact]), minlength=len(counts)).tolist()
        counts[0] = r.size - sum(counts[1:])
    scale, allowed = np.maximum(size, max(typical, fmt.tiny)), bound + ulp / 2
    at = int(np.argmax(error / allowed))
    nearest = float(error[at] / scale[at]), float(allowed[at] / scale[at])
    pair = _pair(size, bound, fmt, typical) if with_pair else (0.0, 0.0)
    return Profile(counts, float((error / scale).max()), nearest, *pair, float(size.max()))


def _pair(size: Array, bound: Array, fmt: Format, typical: float) -> tuple[float, float]:
    """With a whole ulp to spare, since a test may round its reference to the dtype too."""
    is_large = (size >= min(typical, size.max())) & (size > 10 * bound)
    rtol = float((bound[is_large] / size[is_large]).max(initial=0.0))
    return rtol + fmt.eps, max(float((bound - rtol * size).max()), 0.0) + fmt.tiny * fmt.eps
