"""Keeps a check within `--max-memory`: a sample is judged whole, by some rows, in a smaller call, or not at all."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.rows import Cut, Group, Loss, Rows
from ...inputs.sample import Sample
from ...oracle.plain import TooLarge
from ...subjects import devices
from ..common.reference_device import OffDevice
from . import memory
from .costs import Costs, shapes_of
from .cutting import RowRunner
from .losses import relate
from .row_plans import RowPlan, RowPlanner, Unaffordable
from .rowless_plan import RowlessPlan, plan_rowless
from .smaller_call import TwoCalls


class Rowless(NamedTuple):
    sample: Sample
    plan: RowlessPlan
    groups: Sequence[Group]  # of the plan's rows. There are none if only the smaller call is due


class Splitter:
    """The parts lie on `device`, and may take that `share` of its free memory."""

    def __init__(self, costs: Costs, device: str = "cpu", share: float = 1.0) -> None:
        self._costs, self._device, self._share = costs, device, share
        self._plans: dict[object, RowPlan | TwoCalls] = {}
        self._rowless: dict[object, RowlessPlan] = {}
        self._losses: tuple[object, list[dict[str, Loss]] | None] = (None, None)

    def parts(self, sample: Sample, *, with_ensemble: bool = False) -> Iterator[Sample]:
        """The sample itself if it fits. This call refuses at once, and each part is made when it is asked for."""
        if self._costs.fits(sample):
            return iter([self._placed(sample)])
        if not with_ensemble and self._costs.fits(sample, with_ensemble=False):
            return iter([replace(self._placed(sample), affords_ensemble=False)])
        if (key := self._key(sample, with_ensemble)) not in self._plans:
            self._plans[key] = RowPlanner(self._costs, sample).plan(with_ensemble=with_ensemble)
        if isinstance(plan := self._plans[key], RowPlan):
            return self._made(sample, plan)
        at_full_size = self.parts(plan.at_full_size(sample), with_ensemble=with_ensemble)
        return itertools.chain(at_full_size, self.parts(plan.smaller(sample)) if plan.gradients else ())

    def parts_or_rowless(self, sample: Sample, *, with_ensemble: bool = False) -> Iterator[Sample] | Rowless:
        """It refuses only a sample that cannot be judged without rows either."""
        if (key := self._key(sample, with_ensemble)) not in self._rowless:
            try:
                return self.parts(sample, with_ensemble=with_ensemble)
            except Unaffordable as refusal:
                self._rowless[key] = plan_rowless(self._costs, sample, refusal)
        sample, plan = self._placed(sample), self._rowless[key]
        return Rowless(sample, plan, [] if sample.repeats_forward else self._single_rows(sample, plan.groups))

    def _single_rows(self, sample: Sample, cut: Cut) -> list[Group]:
        rows = torch.arange(cut.length).split(1)
        if not cut.losses:
            return [Group(row, {}) for row in rows]
        try:
            return list(map(Group, rows, self._related(sample, cut, rows)))
        except TooLarge:
            raise Unaffordable("even for two of its rows without tolerances") from None

    def _key(self, sample: Sample, with_ensemble: bool) -> object:
        return shapes_of(sample), self._costs.to_run(sample), with_ensemble

    def around(self, sample: Sample, part: Sample, rows: Sequence[int]) -> Iterator[Sample]:
        """More parts like that one, for rows that none holds."""
        assert part.rows is not None
        cut, size, indices = part.rows.cut, len(part.rows.indices), list(rows)
        if len(indices) == 1 and size > 1 and cut.batch is None:
            # A loss of one ignored token is no number.
            indices.append(int(part.rows.indices[0]))
        groups = cut.in_groups(torch.tensor(sorted(indices)), size)
        plan = RowPlan(cut, groups, size, part.affords_ensemble)
        return self._made(replace(sample, signature=part.signature), plan, are_picked=True)

    def _placed(self, sample: Sample) -> Sample:
        """Raises `OffDevice` rather than fill the device, which may make a subject fail for lack of memory."""
        if self._device == "cpu":
            return sample
        if not memory.is_surely_small(sample, self._costs.max_memory):
            needed = min(self._costs.of_whole(sample), self._costs.max_memory)
            free = self._share * devices.free_memory(self._device)
            if needed > free:
                raise OffDevice(f"a sample may need {needed / 2**30:.2g} GiB, and {free / 2**30:.2g} GiB are to spare")
        return sample.on(self._device)

    def _made(self, sample: Sample, plan: RowPlan, *, are_picked: bool = False) -> Iterator[Sample]:
        sample = self._placed(sample)
        groups = []
        for rows in plan.groups:
            is_enough = len(rows) >= plan.cut.fewest_rows(sample.tensors)
            groups.append(Group(rows if is_enough else plan.cut.with_neighbour(int(rows[0])), {}))
        chosen = torch.cat([group.indices for group in groups]).unique()
        if plan.cut.losses:
            indices = [*plan.groups, *plan.cut.in_groups(plan.cut.other_rows(chosen), plan.size)]
            groups = list(map(Group, indices, self._related(sample, plan.cut, indices)))
        all_rows = []
        for own in groups[: len(plan.groups)]:
            part = Rows(plan.cut, own.indices, chosen, sample.tensors, sample.layouts, own.losses, groups)
            all_rows.append(replace(part, are_picked=are_picked))
        return (_part(sample, rows, plan.affords_ensemble) for rows in all_rows)

    def _related(self, sample: Sample, cut: Cut, groups: Sequence[Tensor]) -> list[dict[str, Loss]]:
        """This runs the reference on every row, so it is kept for the next sample, if that has the same values."""
        values = sample.identity if sample.where.upstream is None else None
        key = (values, sample.where.within, [group.tolist() for group in groups])
        if self._losses[0] != key:
            runner = RowRunner(self._costs.reference, sample, cut, memory.for_values(self._costs.max_memory))
            self._losses = key, relate(groups, runner.losses, cut.counts)
        if self._losses[1] is None:
            raise Unaffordable("and its loss is not a finite sum or mean over its rows")
        return self._losses[1]


def _part(sample: Sample, rows: Rows, affords_ensemble: bool) -> Sample:
    return replace(
        sample,
        tensors=rows.cut.take(sample.tensors, rows.indices),
        layouts={},
        identity=(*sample.identity, "rows", int(rows.indices[0]), int(rows.indices[-1])),
        rows=rows,
        affords_ensemble=affords_ensemble,
    )
