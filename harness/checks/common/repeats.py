"""Two runs on one input. A difference is reported, and is no failure: atomics may add in any order."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ...numerics.formats import flat_array
from ...plan.outputs import OutputKey
from ...subjects.placed import bits
from ...verdict.ratios import same


def differences(first: Mapping[OutputKey, Tensor], second: Mapping[OutputKey, Tensor]) -> dict[OutputKey, float]:
    """The largest difference in each output of the second run that is not that of the first."""
    found = {}
    for key, tensor in first.items():
        if key not in second or tensor.shape != second[key].shape:
            found[key] = np.inf
        elif not identical(tensor, second[key]):
            ours, theirs = flat_array(tensor), flat_array(second[key])
            with np.errstate(invalid="ignore"):
                gaps = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
            found[key] = float(gaps[~same(ours, theirs)].max(initial=0.0))
    return found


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
