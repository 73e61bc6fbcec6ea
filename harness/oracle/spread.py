"""How the emulated kernels err in one output, and the standard deviations that follow from that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.formats import Array, Format
from ..numerics.spacing import ulp
from .blocks import Index, block_indices, other_dims, span_along

# A slice of fewer elements says too little about its noise.
_LEAST_POOLED = 8
# The median of so many variances is right to a percent.
_MOST_FOR_MEDIAN = 2**15


class Block(NamedTuple):
    """A part of an output. Both tensors are stacks of it, in float64."""

    place: Index
    errors: Tensor  # of each emulated kernel
    sigmas: Tensor


@dataclass(frozen=True, eq=False)
class Spread:
    """Each tensor has the output's shape, with a last 2 if it is complex."""

    reference: Tensor
    errors: list[Tensor]  # of each emulated kernel
    jumps: Tensor  # how far decisions moved an element, as a 2-norm over the kernels. Infinite if one gave no number
    stored_as: Format | None  # if the output's own rounding counts too
    # Where an input's rows are all equal, whole rows of errors cancel by chance, and other ones in another algorithm.
    is_vague: bool = False

    @cached_property
    def sigma(self) -> Tensor:
        """Each element's standard deviation, in float64. It is infinite where a run gave no number."""
        sigma = torch.empty_like(self.reference, memory_format=torch.contiguous_format)
        for block in self.blocks(leave_out=False):
            sigma[block.place] = block.sigmas[0]
        return sigma

    @property
    def old_sigma(self) -> Array:
        return self.sigma.numpy(force=True)

    def blocks(self, *, leave_out: bool) -> Iterator[Block]:
        """With one sigma that all kernels show or, if each is to be left out in turn, with one for each of them."""
        variances = _Variances(self, leave_out)
        for index in variances.indices:
            errors, variance = variances.at(index)
            jumps = self.jumps[index].double()
            variance += (jumps * jumps).div_(len(self.errors))
            if self.stored_as is not None:
                gaps = ulp(self.reference[index], self.stored_as)
                variance.addcmul_(gaps, gaps, value=1 / 12)
            yield Block(index, errors, variance.sqrt_())


class _Variances:
    """The mean squares of the kernels' errors, with the floors that keep a few runs from agreeing by chance.

    Each result is a stack, with a row for each choice of kernels. Squares of errors need the range of float64.
    """

    def __init__(self, spread: Spread, leave_out: bool) -> None:
        self._spread, self._leave_out = spread, leave_out
        self.indices = list(block_indices(spread.reference, copies=len(spread.errors)))
        self._only: tuple[Tensor, Tensor] | None = None  # the errors and mean squares of an output of one block
        self._floor: Tensor | None = None
        self._for_zeros: Tensor | None = None
        self._overall, self._profiles = self._pool()
        if self._has_zeros():
            self._for_zeros = self._median()
        if spread.is_vague:
            self._floor = self._mean()

    def at(self, index: Index) -> tuple[Tensor, Tensor]:
        """The kernels' errors in a block, and its variances."""
        errors, squares = self._mean_squares(index)
        # No element counts on much less than its rows and columns show.
        pooled = self._overall / 2
        for dim, profile in self._profiles.items():
            pooled = pooled * profile[(slice(None),) * (dim + 1) + (span_along(index, dim),)]
        variance = torch.maximum(squares, pooled)
        if self._for_zeros is not None:
            # Where the reference is zero by mathematics, another algorithm leaves the noise of a sum that cancels.
            variance = torch.where(variance == 0, self._for_zeros, variance)
        if self._floor is not None:
            variance = variance.clamp_(min=self._floor).mul_(4)
        return errors, variance

    def _mean_squares(self, index: Index) -> tuple[Tensor, Tensor]:
        if self._only is not None:
            return self._only
        errors = torch.stack([error[index] for error in self._spread.errors]).mul_(self._is_known(index)).double()
        squares, count = errors * errors, len(errors)
        if self._leave_out:
            # A subtraction from the sum of all would cancel.
            others = (1 - torch.eye(count, dtype=torch.float64, device=errors.device)) / (count - 1)
            squares = (others @ squares.reshape(count, -1)).view(errors.shape)
        elif count > 1:
            squares = squares.mean(0, keepdim=True)
        if len(self.indices) == 1:
            self._only = errors, squares
        return errors, squares

    def _pool(self) -> tuple[Tensor, dict[int, Tensor]]:
        """The mean of all elements, and by dimension each slice's mean as a share of that. They broadcast."""
        reference = self._spread.reference
        rows, size = len(self._spread.errors) if self._leave_out else 1, reference.numel()
        total = reference.new_zeros((rows, *[1] * reference.dim()))
        sums = {}
        for dim, length in enumerate(reference.shape):
            if length > 1 and size // length >= _LEAST_POOLED:
                sums[dim] = reference.new_zeros((rows, *[1] * dim, length, *[1] * (reference.dim() - dim - 1)))
        for index in self.indices:
            squares = self._mean_squares(index)[1]
            total += _sum_of_each(squares)
            for dim, along in sums.items():
                part = along[(slice(None),) * (dim + 1) + (span_along(index, dim),)]
                part += squares.sum(other_dims(squares, dim), keepdim=True)
        shares = {dim: (along / total).mul_(reference.shape[dim]).nan_to_num_(0.0) for dim, along in sums.items()}
        return total / size, shares

    def _has_zeros(self) -> bool:
        """Whether a whole slice has no error. No other variance can be zero, unless all are."""
        if not self._profiles:
            return False
        return not torch.cat([profile.view(-1) for profile in self._profiles.values()]).all()

    def _median(self) -> Tensor:
        """Of the variances that are known and not zero."""
        stride = self._spread.reference.numel() // _MOST_FOR_MEDIAN | 1
        chosen = []
        for index in self.indices:
            variance = self.at(index)[1].flatten(1)
            counts = (variance.amax(0) > 0) & self._is_known(index).reshape(-1)
            chosen.append(variance[:, counts.nonzero()[::stride, 0]])
        values = torch.cat(chosen, 1)
        if not values.numel():
            return torch.zeros_like(self._overall)
        values.masked_fill_(values == 0, math.nan)
        # torch gives the lower of two middle values.
        middle = (values.nanmedian(1).values - (-values).nanmedian(1).values) / 2
        return middle.nan_to_num_(0.0).view(self._overall.shape)

    def _mean(self) -> Tensor:
        """Of the variances that are known."""
        total, count = torch.zeros_like(self._overall), torch.zeros_like(self._overall)
        for index in self.indices:
            is_known = self._is_known(index)
            total += _sum_of_each(self.at(index)[1] * is_known)
            count += is_known.sum()
        return total / count.clamp_(min=1)

    def _is_known(self, index: Index) -> Tensor:
        return self._spread.jumps[index] < math.inf


def _sum_of_each(stack: Tensor) -> Tensor:
    """In a shape that broadcasts against the stack."""
    return stack.sum(list(range(1, stack.dim())), keepdim=True) if stack.dim() > 1 else stack
