"""Chooses which rows of a large sample are judged, and in which parts."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ...inputs.choice import choose
from ...inputs.rows import Cut
from ...inputs.sample import Sample
from .costs import Costs
from .row_search import RowSearch
from .smaller_call import LEAST_ROWS, TwoCalls, two_calls

# A row's bounds take many times as long as its values, so at most one row in so many gets them.
_ONE_IN = 8
# No more than so many rows do, unless those have fewer elements than this.
_SOME_ROWS = 128
_SOME_ELEMENTS = 2**20
# Each part takes a run of the subject at full size.
_MOST_PARTS = 2
# Of the cuts that are tried as a batch, within whose entries the rows lie.
_MOST_BATCHES = 2


class Unaffordable(Exception):
    """Its text says why judging some rows is no way out."""

    def __init__(self, why: str, needed: float = math.inf, coarse: Iterable[Cut] | None = None) -> None:
        super().__init__(why)
        self.coarse = coarse  # the cuts whose rows are too large. None if rows are not what it lacks
        self.needed = needed  # the limit that would be enough, in bytes. Infinite if it is unknown


class RowPlan(NamedTuple):
    cut: Cut
    groups: Sequence[Tensor]  # the rows of each part
    size: int  # so many rows are known to fit in one
    affords_ensemble: bool

    @property
    def rows(self) -> int:
        return sum(map(len, self.groups))

    @property
    def is_scanty(self) -> bool:
        """Whether it judges so little that other dimensions are worth a try."""
        return self.rows < min(LEAST_ROWS, self.cut.length / _ONE_IN)


class RowPlanner:
    """For one sample. It plans where that lies, so a case's plan is the same on every machine."""

    def __init__(self, costs: Costs, sample: Sample) -> None:
        self._costs, self._sample = costs, sample
        self._search = RowSearch(costs.reference, sample, costs.max_memory)
        self._coarse: list[Cut] = []  # those along which not even one row fits with the ensemble
        self._nested: list[Cut] = []  # likewise, within the entries of a batch

    def plan(self, *, with_ensemble: bool) -> RowPlan | TwoCalls:
        """Raises `Unaffordable`."""
        if self._costs.to_run(self._sample) >= self._costs.max_memory:
            raise Unaffordable("even to run the subject")
        if self._sample.where.example is not None:
            raise Unaffordable("and an example is only judged whole")
        for plan in self._plans(with_ensemble):
            if (cut := self._search.confirmed(plan.cut)) is not None:
                return plan._replace(cut=cut)
        return self._without_rows()

    def _plans(self, with_ensemble: bool) -> Iterator[RowPlan]:
        """The best come first."""
        scanty = []
        for cut in self._search.likely_cuts():
            # A float64 loss cannot be put together from parts as exactly as it is judged.
            if cut.losses and self._costs.check.dtype == "fp64":
                continue
            if (plan := self._along(cut, with_ensemble=True)) is None:
                self._coarse.append(cut)
            elif plan.is_scanty:
                scanty.append(plan)
            else:
                yield plan
        yield from sorted(scanty, key=lambda plan: -plan.rows / plan.cut.length)
        for cut in self._cuts_within_entries():
            if (plan := self._along(cut, with_ensemble=True)) is None:
                self._nested.append(cut)
            else:
                yield plan
        for cut in [] if with_ensemble else [*self._coarse, *self._nested]:
            if (plan := self._along(cut, with_ensemble=False)) is not None:
                yield plan

    def _cuts_within_entries(self) -> Iterator[Cut]:
        """Such as the heads of each sequence, where one head of all sequences is too much."""
        first = next(iter(self._sample.tensors))
        batches = [cut for cut in self._coarse if first in cut.inputs and not cut.losses]
        for batch in sorted(batches, key=lambda cut: cut.inputs[first])[:_MOST_BATCHES]:
            yield from (cut for cut in self._search.likely_cuts_within(batch) if first in cut.inputs)

    def _along(self, cut: Cut, *, with_ensemble: bool) -> RowPlan | None:
        """None if not even one row fits."""

        def fit(count: int) -> bool:
            return self._costs.of_rows(self._sample, cut, count, with_ensemble=with_ensemble) <= self._costs.max_memory

        # Where the rows share most of the work, each trial below would take nearly a whole run of the reference.
        fewest = cut.fewest_rows(self._sample.tensors)
        if not fit(fewest):
            return None
        in_a_row = sum(self._sample.tensors[name].numel() for name in cut.inputs) // cut.length
        wanted = max(_SOME_ROWS, _SOME_ELEMENTS // max(in_a_row, 1))
        wanted = max(2, min(wanted, math.ceil(cut.length / _ONE_IN), cut.inner.length))
        count = wanted if cut.batch is None else math.ceil(wanted / _MOST_PARTS)
        count = max(count, fewest)
        while not fit(count):
            count = math.ceil(count / 2)
        chosen = choose(cut, self._sample.tensors, min(wanted, _MOST_PARTS * count))
        return RowPlan(cut, cut.in_groups(chosen, count), count, with_ensemble)

    def _without_rows(self) -> TwoCalls:
        # The tokens mostly lie in the first input. A last weight's rows are independent too.
        cuts = sorted(self._coarse, key=lambda cut: next(iter(self._sample.tensors)) not in cut.inputs)
        if (calls := self._two_calls(cuts or self._search.cuts_of_forward())) is not None:
            return calls
        raise self._refusal(
            "even for one row beside the subject's run at full size" if cuts else f"and {self._search.why_none()}"
        )

    def _refusal(self, why: str) -> Unaffordable:
        needed = [self._costs.of_rows(self._sample, cut, 1, beyond=True) for cut in self._nested or self._coarse]
        enough = min(needed) if needed else self._costs.of_whole(self._sample, beyond=True)
        # A loss with a weight has rows only in its forward.
        of_losses = (cut for cut in self._search.cuts_of_forward() if cut.losses)
        return Unaffordable(why, enough, [*self._coarse, *self._nested] or of_losses)

    def _two_calls(self, cuts: Iterable[Cut]) -> TwoCalls | None:
        """None if no gradient is a sum over the rows, or if the others cannot be judged either."""
        sample, costs = self._sample, self._costs
        gradients = set(sample.signature.gradients)
        with_sums = (cut for cut in cuts if not gradients <= cut.inputs.keys())
        if not gradients or (first := next(with_sums, None)) is None:
            return None
        at_full_size = TwoCalls.without_smaller(first).at_full_size(sample)
        if first in self._coarse and costs.of_rows(at_full_size, first, 1, with_ensemble=False) > costs.max_memory:
            return None
        # The tokens of one batch entry may be too many.
        alike = (cut for cut in with_sums if gradients - cut.inputs.keys() == gradients - first.inputs.keys())
        return two_calls(costs.reference, sample, itertools.chain([first], alike), costs.fits, costs.max_memory)
