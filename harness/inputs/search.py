"""Hypothesis strategies for sizes and values. Each shrinks towards short tensors of small, round numbers."""

import math

import numpy as np
import torch
from hypothesis import strategies as st
from numpy.random import RandomState
from torch import Tensor

from ..numerics.formats import Format, rounded_tensor
from ..spec.layouts import Shape
from ..spec.suites import SUITES
from .draw import in_range, request_for

_SUITES = ("constant", "positive", "normal", "offset", "wide", "zeros")
# The powers of two that training meets. Beyond them only the forward is judged, as in the `extreme` suite.
ORDINARY = (-12, 8)


def sizes(least: int = 1, most: int = 70001) -> st.SearchStrategy[int]:
    """Mostly short, since those are quick; also around powers of two, and up to `most`."""
    edges = [size for power in range(3, 17) for size in (2**power - 1, 2**power, 2**power + 1) if least <= size <= most]
    ranges = [st.integers(least, max(least, min(most, cap))) for cap in (most, 4, 20, 80, 300, 1100)]
    # The widest range comes first, so that the others can shrink into it.
    return st.one_of(*ranges, *([st.sampled_from(edges)] if edges else []))


@st.composite
def floats(
    draw: st.DrawFn,
    shape: Shape,
    dtype: torch.dtype,
    *,
    extreme: bool = False,
    within: tuple[float, float] | None = None,
) -> Tensor:
    """A value suite at some scale, with up to three chosen elements. `extreme` allows any scale, NaN and infinity."""
    fmt = Format.of(dtype)
    low, high = (int(math.log2(fmt.tiny)) - 4, min(int(math.log2(fmt.max)), 119)) if extreme else ORDINARY
    suite = draw(st.sampled_from(_SUITES))
    request = request_for(RandomState(draw(st.integers(0, 2**16))), shape, dtype)
    values = np.ones(shape) if suite == "constant" else np.array(SUITES[suite].floats(request), dtype=np.float64)
    # These two have their scale already.
    if extreme or suite not in ("offset", "wide"):
        power = draw(st.integers(low, high) | st.sampled_from((0, high, low)))
        values = values * 2.0**power * draw(st.integers(-16, 15).map(lambda n: 1 + n % 16 / 16))
    values = np.array(np.clip(values * draw(st.sampled_from((1, -1))), -fmt.max, fmt.max))
    single = st.builds(math.ldexp, st.integers(-16, 16).map(lambda n: n / 8), st.integers(low, high - 1))
    single = st.one_of(single, st.sampled_from((math.inf, -math.inf, math.nan))) if extreme else single
    for position, value in draw(st.lists(st.tuples(st.integers(-8, 64), single), max_size=3 if values.size else 0)):
        values.flat[position % values.size] = value
    return rounded_tensor(values if within is None else in_range(values, request, fmt, *within), dtype)
