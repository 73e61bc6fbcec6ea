"""Sums up errors that are counted in standard deviations: their rms, their worst slice and their gain."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..oracle.blocks import Index, other_dims, span_along

# No one element may count for more than so many standard deviations. The bound is there for single elements.
CLIP = 8.0
LEAST_SLICE = 16


class Scores(NamedTuple):
    rms: float
    slice: float  # the largest rms of a row, a column or the like
    gain: float  # the factor that best explains the error, less 1
    gain_error: float  # the standard error of the gain, if all elements err independently
    noise: float = 0.0  # an element's standard deviation, as a share of its value


class Scorer:
    """Scores a stack of several `rows` of errors in one output, a block at a time. Only the scores leave the device."""

    def __init__(self, reference: Tensor, rows: int) -> None:
        self._reference = reference
        self._sums = reference.new_zeros((4, rows))
        self._slices = {}  # by dimension, the sum of squares in each slice
        for dim, length in enumerate(reference.shape):
            if reference.numel() // length >= LEAST_SLICE:
                self._slices[dim] = reference.new_zeros((rows, length))

    def add(self, index: Index, errors: Tensor, sigmas: Tensor) -> None:
        """An element with an infinite sigma counts as right, and has no weight in the gain."""
        z = (errors / sigmas).nan_to_num_(0.0).clamp_(-CLIP, CLIP)
        weights = (self._reference[index] / sigmas).nan_to_num_(0.0)
        squares = z * z
        for dim, sums in self._slices.items():
            sums[:, span_along(index, dim)].add_(squares.sum(other_dims(squares, dim)))
        terms = (squares, z.mul_(weights), weights * weights, weights.sign_().abs_())
        self._sums += torch.stack([term.reshape(len(z), -1).sum(1) for term in terms])

    def scores(self) -> list[Scores]:
        elements = self._reference.numel()
        worst = [sums.amax(1) * (sums.shape[1] / elements) for sums in self._slices.values()]
        found = []
        for squares, along, power, weighted, *slices in torch.stack([*self._sums, *worst], 1).tolist():
            rms, worst_slice = math.sqrt(squares / elements), math.sqrt(max(slices, default=0.0))
            if power:
                found.append(Scores(rms, worst_slice, along / power, power**-0.5, math.sqrt(weighted / power)))
            else:
                found.append(Scores(rms, worst_slice, 0.0, math.inf))
        return found
