"""The signal-to-quantisation-noise ratio of an output, and the best that its format allows for the same values."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.scaling import held_scales, squared_errors
from .quantised_output import QuantisedOutput

# The scales that are tried, as multiples of the one that just fits a block's largest value.
_POWERS = (0.25, 0.5, 1.0, 2.0)
_FACTORS = tuple(2 ** (step / 16) for step in range(-12, 17))


class Powers(NamedTuple):
    """Sums of squares, so that those of several samples can be added."""

    signal: float = 0.0
    noise: float = 0.0
    least_noise: float = 0.0

    def plus(self, other: "Powers") -> "Powers":
        return Powers(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    def decibels(self) -> tuple[float, float] | None:
        """The subject's and the best. None if the format holds the reference's values as they are."""
        if not (self.signal and self.noise and self.least_noise):
            return None
        own, best = (10 * (math.log10(self.signal) - math.log10(noise)) for noise in (self.noise, self.least_noise))
        return own, best


def powers_of(whole: QuantisedOutput) -> Powers:
    """Over the blocks of its first piece that are judged. A value that is not finite counts as lost."""
    output = next(whole.pieces())
    reference, blocks = output.reference, output.blocks
    noise = blocks.sums((output.values.nan_to_num(0.0, 0.0, 0.0) - reference).square_())
    least = squared_errors(reference, output.scales, output.format, blocks).nan_to_num_(math.inf)
    if (fmt := output.scale_format) is not None:
        for factor in _POWERS if fmt.is_scale else _FACTORS:
            scales = held_scales(output.peaks * (factor / output.format.fmt.max), fmt)
            least = torch.minimum(least, squared_errors(reference, scales, output.format, blocks))
    counts = output.is_judged & output.peaks.isfinite()

    def total(each: Tensor) -> float:
        return float(each[counts].sum())

    return Powers(total(blocks.sums(reference.square())), total(noise), total(least))
