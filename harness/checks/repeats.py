"""Two runs on one input. A difference is reported, and is no failure: atomics may add in any order."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ..backends.placed import bits
from ..oracle.formats import flat_array
from ..oracle.verdict import same
from .tally import Tally


def differing(tally: Tally, first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> list[str]:
    """The outputs of the second run that are not those of the first. Each is noted in the tally."""
    names = [name for name in first if name not in second or not identical(first[name], second[name])]
    for name in names:
        gap = np.inf
        if name in second and first[name].shape == second[name].shape:
            ours, theirs = flat_array(first[name]), flat_array(second[name])
            with np.errstate(invalid="ignore"):
                gaps = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
            gap = float(gaps[~same(ours, theirs)].max(initial=0.0))
        tally.varies(name, gap)
    return names


def same_bits(first: Tensor, second: Tensor) -> bool:
    is_alike = first.shape == second.shape and first.dtype == second.dtype
    return is_alike and np.array_equal(bits(first).numpy(), bits(second).numpy())


def identical(first: Tensor, second: Tensor) -> bool:
    """All NaNs are alike here, and so are both zeros."""
    if same_bits(first, second):
        return True
    is_float = first.is_floating_point() or first.is_complex()
    is_alike = is_float and first.shape == second.shape and first.dtype == second.dtype
    return is_alike and bool(same(flat_array(first), flat_array(second)).all())
