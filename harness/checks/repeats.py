"""Two runs on one input. A difference is reported, and is no failure: atomics may add in any order."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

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


def identical(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not first.is_floating_point() and not first.is_complex():
        return torch.equal(first, second)
    return bool(same(flat_array(first), flat_array(second)).all())
