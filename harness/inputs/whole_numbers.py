"""The value suites in an integer dtype, for a case that has one among its `dtypes`."""

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from ..spec.layouts import Shape
from ..spec.suites import SUITES, FormatRange, Request

# float64 cannot hold the ends of int64.
_MOST = 2.0**63 - 2**10


def whole_numbers(
    suite: str, rng: RandomState, shape: Shape, dtype: torch.dtype, part: int, within: tuple[float, float] | None
) -> Tensor:
    """The suite's values, magnified to fill half of the dtype's bits. Its `large` values then outgrow fp32's 24."""
    info = torch.iinfo(dtype)
    unit = 2.0 ** (info.bits // 2 + 1)
    request = Request(rng, shape, FormatRange(1 / unit, info.max / unit, info.bits), part)
    values = np.rint(np.nan_to_num(SUITES[suite].floats(request), posinf=_MOST, neginf=-_MOST) * unit)
    values = values if dtype.is_signed else np.abs(values)
    low, high = max(info.min, -_MOST), min(info.max, _MOST)
    if within is not None:
        low, high = max(low, np.ceil(within[0])), min(high, np.floor(within[1]))
        if low > high:
            raise ValueError(f"no whole number of {dtype} lies in the range {list(within)}")
        again = np.floor(request.uniform(low, high + 1))
        values = np.where((values >= low) & (values <= high), values, again)
    return torch.from_numpy(np.array(np.clip(values, low, high))).to(dtype)
