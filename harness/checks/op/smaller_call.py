"""Plans a second, smaller call of the subject, for what cannot get bounds at the size of a large sample.

No upstream gradient keeps other rows out of a loss's sum, and a weight may be too large to judge by itself. A sample
may also have no rows at all.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.choice import choose
from ...inputs.rows import Cut, may_index
from ...inputs.sample import Sample, Upstream
from .cutting import Place, candidates
from .memory import try_plainly
from .reference import OpReference

IF_ONE_SIZE = "if the op is meant only for the given sizes, raise the limit on memory, or check fewer gradients"
# With fewer rows, a loss may have only ignored tokens.
LEAST_ROWS = 16
# Of a call whose weights are cut too. That is a sum over a few tiles.
ROWS_IF_NARROWER = 256
# A kernel may count on whole tiles, so a shorter length keeps the factors that it shares with this, and is no shorter.
_TILE = 128
# A bias or a norm's weight, beside a matrix.
_FAR_SMALLER = 16

Fits = Callable[[Sample], bool]


class Selection(NamedTuple):
    cut: Cut
    kept: Tensor  # the positions along it
    offsets: Sequence[str] = ()  # the inputs that say where sequences start along it
    further: Sequence[tuple[Place, Tensor]] = ()  # other dimensions that go with it, and what each of them keeps

    def take(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        taken = self.cut.take(tensors, self.kept)
        for (name, dim), kept in self.further:
            taken[name] = taken[name].index_select(dim, kept.to(taken[name].device))
        for name in self.offsets:
            taken[name] = torch.searchsorted(self.kept, tensors[name].cpu().long()).to(tensors[name])
        return taken


class TwoCalls(NamedTuple):
    selections: Sequence[Selection]  # they make the smaller call. The first is of its rows
    gradients: Sequence[str]  # of the smaller call. A weight that is too large for it is left out

    @classmethod
    def without_smaller(cls, rows: Cut) -> "TwoCalls":
        return cls([Selection(rows, torch.arange(0))], [])

    def at_full_size(self, sample: Sample) -> Sample:
        """For the rows' own gradients."""
        with_rows = self.selections[0].cut.inputs
        sample = replace(sample, shares_forward=False, repeats_forward=False)
        return sample.judging_only([name for name in sample.signature.gradients if name in with_rows])

    def smaller(self, sample: Sample) -> Sample:
        tensors = sample.tensors
        for selection in self.selections:
            tensors = selection.take(tensors)
        return replace(
            sample.judging_only(self.gradients),
            tensors=tensors,
            layouts={},
            upstream=Upstream(
                sample.upstream.suite, sample.upstream.literal, is_tabulated=sample.upstream.is_tabulated
            ),
            identity=(*sample.identity, "fewer rows"),
            cut_inputs=[name for name, tensor in tensors.items() if tensor is not sample.tensors[name]],
            shares_forward=False,
            repeats_forward=False,
        )


def shapes_in(smaller_call: Sample) -> str:
    """In words."""
    by_shape: dict[torch.Size, list[str]] = {}
    for name in smaller_call.cut_inputs:
        by_shape.setdefault(smaller_call.tensors[name].shape, []).append(name)
    return " and ".join(f"{', '.join(names)} of shape {list(shape)}" for shape, names in by_shape.items())


def two_calls(reference: OpReference, sample: Sample, cuts: Iterable[Cut], fits: Fits, max_memory: int) -> TwoCalls:
    """Along the first of the `cuts` for which a smaller call `fits`. If none does, the largest weights stay out."""

    def along(rows: Cut, gradients: Sequence[str]) -> TwoCalls | None:
        def select(count: int) -> Selection:
            return Selection(rows, choose(rows, sample.tensors, count))

        planner = CallPlanner(reference, sample, select, gradients, fits, max_memory)
        return planner.plan(rows.length, min(rows.length, ROWS_IF_NARROWER))

    tried = []
    for rows in cuts:
        summed = [name for name in sample.signature.gradients if name not in rows.inputs]
        if (calls := along(rows, summed)) is not None:
            return calls
        tried.append(rows)
    largest = max(sample.tensors[name].numel() for name in summed)
    small = [name for name in summed if sample.tensors[name].numel() * _FAR_SMALLER <= largest]
    for rows in tried if small else ():
        if (calls := along(rows, small)) is not None:
            return calls
    return TwoCalls.without_smaller(tried[0])


def power_below(length: int) -> int:
    """A power of two suits a kernel that takes only whole tiles."""
    return int(2 ** ((length - 1).bit_length() - 1))


@dataclass(frozen=True)
class CallPlanner:
    reference: OpReference
    sample: Sample
    select: Callable[[int], Selection]  # so many rows
    gradients: Sequence[str]
    fits: Fits
    max_memory: int

    def plan(self, all_rows: int, rows_if_narrower: int) -> TwoCalls | None:
        """With as many rows as fit, or else with narrower weights."""
        most = power_below(all_rows)
        if (calls := self._first_that_fits(most, [])) is not None:
            return calls
        narrower: list[Selection] = []
        while not self.fits(smaller := self._with_rows(rows_if_narrower, narrower).smaller(self.sample)):
            if (selection := _narrower(self.reference, smaller, self.max_memory)) is None:
                return self._first_that_fits(min(most, rows_if_narrower), self._of_weights(narrower))
            narrower.append(selection)
        return self._with_rows(rows_if_narrower, narrower)

    def _of_weights(self, narrower: Sequence[Selection]) -> list[Selection]:
        """The rows may have been the longest dimension too. Fewer rows would no longer fit such a selection."""
        of_rows = self.select(LEAST_ROWS).cut.inputs.items()
        return [one for one in narrower if of_rows.isdisjoint(one.cut.inputs.items())]

    def _with_rows(self, count: int, narrower: Sequence[Selection]) -> TwoCalls:
        return TwoCalls([self.select(count), *narrower], self.gradients)

    def _first_that_fits(self, count: int, narrower: Sequence[Selection]) -> TwoCalls | None:
        while count >= LEAST_ROWS:
            if self.fits((calls := self._with_rows(count, narrower)).smaller(self.sample)):
                return calls
            count //= 2
        return None


def _narrower(reference: OpReference, sample: Sample, max_memory: int) -> Selection | None:
    """About half of the longest dimension of a weight along which the reference takes that."""
    for cut in sorted(candidates(sample), key=lambda cut: -cut.length):
        unit = math.gcd(cut.length, _TILE)
        count = math.ceil(cut.length / 2 / unit) * unit
        is_of_weight = any(name in sample.signature.gradients for name in cut.inputs)
        if not is_of_weight or not _TILE <= count < cut.length or may_point_into(sample, count, cut.length):
            continue
        selection = Selection(cut, torch.arange(count))
        if try_plainly(reference, replace(sample, tensors=selection.take(sample.tensors)), max_memory) is not None:
            return selection
    return None


def may_point_into(sample: Sample, start: int, end: int) -> bool:
    """Whether an input may be indices of those positions. A reference may forgive that, where a kernel crashes."""
    indices = filter(may_index, sample.tensors.values())
    return any(tensor.numel() and start <= int(tensor.max()) <= end for tensor in indices)
