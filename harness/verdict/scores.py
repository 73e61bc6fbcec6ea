"""Sums up errors that are counted in standard deviations: their rms, their worst slice and their gain."""

import math
from functools import reduce
from operator import truediv
from typing import NamedTuple

import torch
from torch import Tensor

from ..oracle.blocks import Index, SliceSums, part_of

# No one element may count for more than so many standard deviations. The bound is there for single elements.
CLIP = 8.0
LEAST_SLICE = 16


class Scores(NamedTuple):
    rms: float
    slice: float  # the largest rms of a row, a column or the like
    gain: float  # the factor that best explains the error, less 1
    gain_error: float  # the standard error of the gain, if all elements err independently
    noise: float = 0.0  # an element's standard deviation, as a share of its value


class Slice(NamedTuple):
    dim: int
    position: int


class Scorer:
    """Scores a stack of errors in one output, a block at a time. Only the scores leave the device."""

    def __init__(self, reference: Tensor, clip: float = CLIP) -> None:
        self._reference, self._clip = reference, clip
        self._sums: list[Tensor] = []  # of each block
        self._slices = SliceSums(reference.shape, LEAST_SLICE)

    def add(self, index: Index, errors: Tensor, sigmas: Tensor) -> None:
        """The errors are finite. An element with an infinite sigma counts as right, and has no weight in the gain."""
        rows = len(errors)
        z = (errors / sigmas).clamp_(-self._clip, self._clip)
        weights = (part_of(self._reference, index) / sigmas).nan_to_num_(0.0)
        # All rows may share their sigmas.
        weights = weights.reshape(-1, z.numel() // rows)
        along = torch.linalg.vecdot(z.reshape(rows, -1), weights)
        weighted = weights[0].count_nonzero().double().expand(rows)
        power = weights.mul_(weights).sum(1).expand(rows)
        self._slices.add(index, z.mul_(z))
        self._sums.append(torch.stack([z.reshape(rows, -1).sum(1), along, power, weighted], 1))

    def scores(self) -> list[Scores]:
        shape, elements = self._reference.shape, self._reference.numel()
        worst = [sums.flatten(1).amax(1, keepdim=True) for sums in self._slices.by_dim.values()]
        sizes = [elements // shape[dim] for dim in self._slices.by_dim]
        summary = torch.cat([reduce(torch.add, self._sums), *worst], 1)
        found = []
        for squares, along, power, weighted, *slices in summary.tolist():
            rms = math.sqrt(squares / elements)
            worst_slice = math.sqrt(max(map(truediv, slices, sizes), default=0.0))
            if power:
                found.append(Scores(rms, worst_slice, along / power, power**-0.5, math.sqrt(weighted / power)))
            else:
                found.append(Scores(rms, worst_slice, 0.0, math.inf))
        return found

    def worst_slice(self) -> Slice:
        """Of the first errors in the stack."""
        shape, by_dim = self._reference.shape, self._slices.by_dim
        dim = max(by_dim, key=lambda dim: float(by_dim[dim][0].max()) * shape[dim])
        return Slice(dim, int(by_dim[dim][0].argmax()))
