"""How the emulated kernels err in one output, and the standard deviations that follow from that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.formats import Format
from ..numerics.memory import unwritten
from ..numerics.spacing import ulp
from .blocks import Index, SliceSums, block_indices, matching_views, part_of, slices_in
from .sizes import square_root_

# A slice of fewer elements says too little about its noise.
_LEAST_POOLED = 8
# The median of so many variances is right to a percent.
_MOST_FOR_MEDIAN = 2**15


class Block(NamedTuple):
    """A part of an output, in float64."""

    place: Index
    errors: Tensor  # a stack, with a row for each emulated kernel
    sigmas: Tensor  # such a stack too, if each kernel is left out in turn


@dataclass(frozen=True, eq=False)
class Spread:
    """Each tensor has the output's shape, with a last 2 if it is complex."""

    reference: Tensor
    errors: list[Tensor]  # of each emulated kernel
    # How far decisions moved an element, as a 2-norm over the kernels. Infinite if one gave no number. None is zero.
    jumps: Tensor | None
    stored_as: Format | None  # if the output's own rounding counts too
    # Where an input's rows are all equal, whole rows of errors cancel by chance, and other ones in another algorithm.
    # So they do in a delta rule whose keys lie along one line.
    is_vague: bool = False
    # A real kernel may break ties as no emulated one has. A tensor spares the wait for a device.
    may_miss_choices: Tensor | bool = False

    @cached_property
    def has_unknown(self) -> bool:
        """Whether some run gave no number for some element."""
        return self.jumps is not None and math.isinf(self.jumps.amax())

    @cached_property
    def sigma(self) -> Tensor:
        """Each element's standard deviation, which is infinite where a run gave no number.

        That of a large output is kept in the dtype of the errors, and any other in float64.
        """
        sigma = unwritten(self.reference.shape, self.errors[0].dtype, self.reference.device)
        for block in self.blocks(leave_out=False):
            if not block.place:
                return block.sigmas
            sigma[block.place] = block.sigmas
        return sigma

    def gain_of_ties(self) -> float:
        """How far a kernel's own order among many equal values may scale the output, since their jumps may add up."""
        if self.jumps is None or not self.may_miss_choices:
            return 0.0
        along, power = self.reference.new_zeros(2)
        for reference, jumps, sigma in matching_views(self.reference, self.jumps, self.sigma):
            weights = (reference / sigma).nan_to_num_(0.0, 0.0, 0.0).abs_()
            along += (weights * jumps / sigma).nansum()
            power += weights.square_().sum()
        return float((along / power).nan_to_num_(0.0)) / math.sqrt(len(self.errors))

    def blocks(self, *, leave_out: bool) -> Iterator[Block]:
        """With one sigma that all kernels show or, if each is to be left out in turn, with one for each of them."""
        variances = _Variances(self, leave_out)
        for index in variances.indices:
            errors, variance = variances.at(index)
            if self.jumps is not None:
                jumps = part_of(self.jumps, index).double()
                variance.addcmul_(jumps, jumps, value=1 / len(self.errors))
            if self.stored_as is not None:
                gaps = ulp(part_of(self.reference, index), self.stored_as)
                variance.addcmul_(gaps, gaps, value=1 / 12)
            sigmas = square_root_(variance)
            yield Block(index, errors, sigmas if leave_out else sigmas[0])


class _Variances:
    """The mean squares of the kernels' errors, with the floors that keep a few runs from agreeing by chance.

    Each result is a stack, with a row for each choice of kernels. Squares of errors need the range of float64.
    """

    def __init__(self, spread: Spread, leave_out: bool) -> None:
        self._spread, self._leave_out = spread, leave_out
        self.indices = list(block_indices(spread.reference, copies=max(2, len(spread.errors))))
        self._only: tuple[Tensor, Tensor] | None = None  # the errors and squares of an output of one block
        # A lone kernel's errors are zero already where they are unknown.
        self._has_unknown = len(spread.errors) > 1 and spread.has_unknown
        self._floor: Tensor | None = None
        self._for_zeros: Tensor | None = None
        self._least, self._profiles = self._pool()
        if self._has_zeros():
            self._for_zeros = self._median()
        if spread.is_vague:
            self._floor = self._mean()

    def at(self, index: Index) -> tuple[Tensor, Tensor]:
        """The kernels' errors in a block, and its variances."""
        errors, squares = self._squares(index)
        pooled = self._least
        for dim, profile in self._profiles.items():
            pooled = pooled * slices_in(profile, dim, index)
        variance = torch.clamp(self._means(squares), min=pooled)
        if self._for_zeros is not None:
            # Where the reference is zero by mathematics, another algorithm leaves the noise of a sum that cancels.
            variance = torch.where(variance == 0, self._for_zeros, variance)
        if self._floor is not None:
            variance = variance.clamp_(min=self._floor).mul_(4)
        return errors, variance

    def _squares(self, index: Index) -> tuple[Tensor, Tensor]:
        """The errors, and their squares. Those are summed, unless each kernel is to be left out."""
        if self._only is not None:
            return self._only
        rows = [part_of(error, index) for error in self._spread.errors]
        errors = (torch.stack(rows) if len(rows) > 1 else rows[0][None]).double()
        if self._has_unknown:
            errors *= self._is_known(index)
        squares = errors * errors
        if len(rows) > 1 and not self._leave_out:
            squares = squares.sum(0, keepdim=True)
        if not index:
            self._only = errors, squares
        return errors, squares

    def _means(self, squares: Tensor) -> Tensor:
        """For each choice of kernels, of `_squares` or of any sum of them."""
        count = len(self._spread.errors)
        if not self._leave_out:
            return squares / count if count > 1 else squares
        # A subtraction from the sum of all would cancel.
        return (_all_but_one(count, squares.device) @ squares.reshape(count, -1)).view(squares.shape)

    def _pool(self) -> tuple[Tensor, dict[int, Tensor]]:
        """No element counts on much less than its rows and columns show. That is the product of these factors."""
        shape = self._spread.reference.shape
        slices, totals = SliceSums(shape, _LEAST_POOLED), []
        for index in self.indices:
            squares = self._squares(index)[1]
            totals.append(_sum_of_each(squares))
            slices.add(index, squares)
        total = self._means(reduce(torch.add, totals))
        shares = {dim: (self._means(sums) / total).nan_to_num_(0.0) for dim, sums in slices.by_dim.items()}
        return total * (math.prod(shape[dim] for dim in shares) / math.prod(shape) / 2), shares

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
            return torch.zeros_like(self._least)
        values.masked_fill_(values == 0, math.nan)
        # torch gives the lower of two middle values.
        middle = (values.nanmedian(1).values - (-values).nanmedian(1).values) / 2
        return middle.nan_to_num_(0.0).view(self._least.shape)

    def _mean(self) -> Tensor:
        """Of the variances that are known."""
        total, count = torch.zeros_like(self._least), torch.zeros_like(self._least)
        for index in self.indices:
            is_known = self._is_known(index)
            total += _sum_of_each(self.at(index)[1] * is_known)
            count += is_known.sum()
        return total / count.clamp_(min=1)

    def _is_known(self, index: Index) -> Tensor:
        if self._spread.jumps is None:
            return torch.ones_like(part_of(self._spread.reference, index), dtype=torch.bool)
        return part_of(self._spread.jumps, index) < math.inf


@cache
def _all_but_one(count: int, device: torch.device) -> Tensor:
    return (1 - torch.eye(count, dtype=torch.float64, device=device)) / (count - 1)


def _sum_of_each(stack: Tensor) -> Tensor:
    """In a shape that broadcasts against the stack."""
    return stack.sum(list(range(1, stack.dim())), keepdim=True) if stack.dim() > 1 else stack
