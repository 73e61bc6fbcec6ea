"""The gain of each matmul inside a block: the factor on its result that best explains an output's error.

All elements count towards it, so it shows a wrong scale in a branch that is too small for any one element to show.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..oracle.branches import thinned
from ..oracle.spread import Spread
from .scores import CLIP

# The whole output may lean by so many eps, and each matmul by one.
_WHOLE_LEAN = 2.0
# Rounding drops a term that is smaller than its noise. In standard deviations, that takes no more than this away.
_DROPPED = 0.7
# Of an element's noise, the part that may follow a branch for other reasons.
_FOLLOWING = 0.1
# How many times the rms of the emulated kernels' gains, or their standard error, chance can give.
_BY_CHANCE = 6.0
# Several matmuls may explain an error alike, as the scores and both of their operands do.
_ALIKE = 0.99


class BranchGain(NamedTuple):
    matmul: int  # its position among those of the reference
    gain: float
    limit: float
    explains: float  # the share of the error's power


class Branches:
    """Of one output. Each tensor has a row or an entry for each matmul."""

    def __init__(self, slopes: Tensor, spread: Spread, eps: float) -> None:
        self._sigma = thinned(spread.sigma).double()
        weights = (slopes / self._sigma).nan_to_num_(0.0, 0.0, 0.0)
        overlaps = weights @ weights.T
        self._power = power = overlaps.diagonal()
        # A row's product with the errors, in standard deviations, is a gain.
        self.rows = weights.div_(power[:, None]).nan_to_num_(0.0, 0.0, 0.0)

        whole = (thinned(spread.reference) / self._sigma).nan_to_num_(0.0, 0.0, 0.0)
        lean = eps * (overlaps.abs().sum(1) / power + _WHOLE_LEAN * (self.rows @ whole).abs())
        size = (power / len(whole)).sqrt()
        with_noise = (_DROPPED / size).square() + _FOLLOWING / size
        emulated = torch.stack([self.rows @ self._in_sigmas(thinned(errors).double()) for errors in spread.errors])
        chance = _BY_CHANCE * torch.maximum(power.rsqrt(), emulated.square().mean(0).sqrt())
        self.limits = (lean + with_noise + chance).nan_to_num(math.inf, math.inf)

    def _in_sigmas(self, errors: Tensor) -> Tensor:
        # The bound judges whatever is not finite.
        return (errors / self._sigma).nan_to_num_(0.0, 0.0, 0.0).clamp_(-CLIP, CLIP)

    def worst(self, errors: Tensor) -> BranchGain:
        """Of the `thinned` errors. If some are over their limits, it is the last of those that explain most."""
        z = self._in_sigmas(errors)
        gains = self.rows @ z
        shares = (gains.square() * self._power / z.square().sum()).nan_to_num_(0.0)
        table = torch.stack([gains, self.limits, shares], 1).tolist()
        found = [BranchGain(matmul, *row) for matmul, row in enumerate(table)]
        over = [one for one in found if abs(one.gain) > one.limit]
        if not over:
            return max(found, key=lambda one: abs(one.gain) / one.limit)
        most = max(one.explains for one in over)
        return [one for one in over if one.explains >= _ALIKE * most][-1]
