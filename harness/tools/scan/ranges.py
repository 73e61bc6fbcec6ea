"""Where values lie in a dtype's range."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...results.scan import Range


@dataclass
class Spread:
    """Of the true values, since those that the low run holds have already overflowed or vanished."""

    largest: float = 0.0
    nonzero: int = 0
    subnormal: int = 0
    least_rms: float = math.inf  # of any one tensor, over its elements that are not zero

    def add(self, values: Tensor, dtype: torch.dtype) -> None:
        sizes = values.detach().abs().nan_to_num_(0.0, 0.0)
        if not (nonzero := int(sizes.count_nonzero())):
            return
        largest = float(sizes.max())
        self.largest, self.nonzero = max(self.largest, largest), self.nonzero + nonzero
        self.subnormal += int((sizes < torch.finfo(dtype).tiny).sum()) - (sizes.numel() - nonzero)
        self.least_rms = min(self.least_rms, largest * math.sqrt(float(sizes.div_(largest).square_().sum()) / nonzero))

    def record(self, dtype: torch.dtype, nonfinite: int) -> Range:
        headroom = torch.finfo(dtype).max / self.largest if self.largest else math.inf
        return Range(nonfinite=nonfinite, headroom=headroom, underflow=self.subnormal / max(self.nonzero, 1))
