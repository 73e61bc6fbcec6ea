"""Keeps a check within `--max-memory`: a sample is judged whole, or by some of its rows, or it is refused."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.rows import Cut, Group, Loss, Rows, choose
from ...inputs.sample import Sample
from ...numerics.formats import torch_dtype
from ...oracle.plain import TooLarge
from ...plan.check import Check
from ...subjects import devices
from ..common.reference_device import OffDevice
from . import memory
from .cutting import RowRunner
from .losses import relate
from .memory import Footprint, Footprints
from .reference import OpReference
from .row_search import RowSearch
from .smaller_call import LEAST_ROWS, TwoCalls, two_calls

# Every row is judged if so many parts hold them all.
_PARTS_FOR_ALL = 4
# Otherwise this many parts hold a choice of them: so many rows, or more if those have fewer elements than this.
_PARTS_FOR_SOME = 2
_SOME_ROWS = 128
_SOME_ELEMENTS = 2**20
_SCANTY_ONE_IN = 8


class Unaffordable(Exception):
    """Its text says why judging some rows is no way out."""

    def __init__(self, why: str, needed: float = math.inf) -> None:
        super().__init__(why)
        self.needed = needed  # the limit that would be enough, in bytes. Infinite if it is unknown


class _Plan(NamedTuple):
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
        return self.rows < min(LEAST_ROWS, self.cut.length / _SCANTY_ONE_IN)


class Splitter:
    """It plans where a sample lies, so a case's plan is the same on every machine. The parts lie on `device`.

    They may take that `share` of the device's free memory. It adds to the `footprints` of earlier checks. If the
    subject `is_recorded`, a comparison of devices runs it only once, and gets the plan of the check that was recorded.
    """

    def __init__(
        self,
        check: Check,
        reference: OpReference,
        max_memory: int,
        device: str = "cpu",
        share: float = 1.0,
        footprints: Footprints | None = None,
        *,
        is_recorded: bool = False,
    ) -> None:
        self._is_recorded = is_recorded
        self._check, self._reference, self._max_memory = check, reference, max_memory
        self._device, self._share = device, share
        # These go by the shapes, so that each is found once for all the suites.
        self._footprints: Footprints = {} if footprints is None else footprints
        self._plans: dict[object, _Plan | TwoCalls] = {}
        self._losses: tuple[object, list[dict[str, Loss]] | None] = (None, None)

    def parts(self, sample: Sample, *, with_ensemble: bool = False) -> Iterator[Sample]:
        """The sample itself if it fits. This call refuses at once, and each part is made when it is asked for."""
        if self.fits(sample, with_ensemble=True):
            return iter([self._placed(sample)])
        if not with_ensemble and self.fits(sample, with_ensemble=False):
            return iter([replace(self._placed(sample), affords_ensemble=False)])
        key = (_shapes(sample), self._room(sample), with_ensemble)
        if key not in self._plans:
            self._plans[key] = self._plan(sample, with_ensemble)
        if isinstance(plan := self._plans[key], _Plan):
            return self._made(sample, plan)
        at_full_size = self.parts(plan.at_full_size(sample), with_ensemble=with_ensemble)
        return itertools.chain(at_full_size, self.parts(plan.smaller(sample)) if plan.gradients else ())

    def around(self, sample: Sample, part: Sample, row: int) -> Iterator[Sample]:
        """One more part, for a row that none of the others holds."""
        assert part.rows is not None
        indices = part.rows.indices
        group = torch.tensor(sorted([row, *indices[:-1][:1].tolist()]))
        sample = replace(sample, signature=part.signature)
        return self._made(sample, _Plan(part.rows.cut, [group], len(indices), part.affords_ensemble))

    def fits(self, sample: Sample, *, with_ensemble: bool) -> bool:
        if memory.is_surely_small(sample, self._max_memory):
            return True
        footprint = self._footprint(sample)
        return footprint is not None and footprint.to_judge(with_ensemble=with_ensemble) <= self._room(sample)

    def _placed(self, sample: Sample) -> Sample:
        """Raises `OffDevice` rather than fill the device, which may make a subject fail for lack of memory."""
        if self._device == "cpu":
            return sample
        if not memory.is_surely_small(sample, self._max_memory):
            footprint, room = self._footprint(sample), self._room(sample)
            to_judge = room if footprint is None else min(room, footprint.to_judge(with_ensemble=True))
            needed, free = self._bytes_to_run(sample) + to_judge, self._share * devices.free_memory(self._device)
            if needed > free:
                raise OffDevice(f"a sample may need {needed / 2**30:.2g} GiB, and {free / 2**30:.2g} GiB are to spare")
        return sample.on(self._device)

    def _room(self, sample: Sample) -> int:
        """The bytes that are left beside the subject's inputs."""
        return self._max_memory - self._bytes_to_run(sample)

    def _bytes_to_run(self, sample: Sample) -> int:
        runs = 2 if self._check.compares_devices and not self._is_recorded else 1
        not_contiguous = [sample.tensors[name] for name, layout in sample.layouts.items() if layout is not None]
        return runs * memory.to_run(sample.tensors.values(), not_contiguous)

    def _footprint(self, sample: Sample) -> Footprint | None:
        """None if it is beyond the limit by far."""
        key = _shapes(sample), self._max_memory
        if key not in self._footprints:
            self._footprints[key] = self._measured(sample)
        return self._footprints[key]

    def _measured(self, sample: Sample) -> Footprint | None:
        known = memory.footprint_of_inputs(sample)
        if known.to_judge(with_ensemble=False) > self._max_memory:
            return None
        try:
            # What takes half the limit without its bounds cannot fit with them.
            return memory.run_plainly(self._reference, sample, self._max_memory // 2).footprint
        except TooLarge:
            return None
        except Exception:
            # The check itself meets this exception too, and reports it.
            return known

    def _plan(self, sample: Sample, with_ensemble: bool) -> _Plan | TwoCalls:
        if self._room(sample) <= 0:
            raise Unaffordable("even to run the subject")
        if sample.where.example is not None:
            raise Unaffordable("and an example is only judged whole")
        search = RowSearch(self._reference, sample, self._max_memory)
        cuts, scanty = [], []
        for cut in search.likely_cuts():
            # A float64 loss cannot be put together from parts as exactly as it is judged.
            if cut.losses and self._check.dtype == "fp64":
                continue
            if not (groups := self._groups(sample, cut, with_ensemble=True)):
                cuts.append(cut)
            elif (plan := _Plan(cut, groups, len(groups[0]), affords_ensemble=True)).is_scanty:
                scanty.append(plan)
            elif search.holds(cut):
                return plan
        for plan in sorted(scanty, key=lambda plan: -plan.rows / plan.cut.length):
            if search.holds(plan.cut):
                return plan
        for cut in [] if with_ensemble else cuts:
            if (groups := self._groups(sample, cut, with_ensemble=False)) and search.holds(cut):
                return _Plan(cut, groups, len(groups[0]), affords_ensemble=False)
        return self._without_rows(sample, search, cuts)

    def _without_rows(self, sample: Sample, search: RowSearch, cuts: list[Cut]) -> TwoCalls:
        """Where not one row fits along any of these `cuts`."""
        # The tokens mostly lie in the first input. A last weight's rows are independent too.
        cuts.sort(key=lambda cut: next(iter(sample.tensors)) not in cut.inputs)
        needed = [self._bytes_for_rows(sample, cut, 1, with_ensemble=True) for cut in cuts]
        if (whole := self._footprint(sample)) is not None:
            needed.append(self._bytes_to_run(sample) + whole.to_judge(with_ensemble=True))
        enough = min(needed, default=math.inf)
        if (calls := self._two_calls(sample, cuts or search.cuts_of_forward(), enough)) is not None:
            return calls
        why = "even for one row" if cuts else "and no rows were found that can be judged on their own"
        raise Unaffordable(why, enough)

    def _two_calls(self, sample: Sample, cuts: Iterable[Cut], enough: float) -> TwoCalls | None:
        """None if no gradient is a sum over the rows."""
        if not sample.signature.gradients:
            return None
        gradients = set(sample.signature.gradients)
        with_sums = (cut for cut in cuts if not gradients <= cut.inputs.keys())
        if (first := next(with_sums, None)) is None:
            return None
        # The tokens of one batch entry may be too many.
        alike = (cut for cut in with_sums if gradients - cut.inputs.keys() == gradients - first.inputs.keys())
        fits = partial(self.fits, with_ensemble=True)
        calls = two_calls(self._reference, sample, itertools.chain([first], alike), fits, self._max_memory)
        if not calls.gradients and first.losses and gradients.isdisjoint(first.inputs):
            # Nothing would show how much its gradients may err.
            summed = " and ".join(sample.signature.gradients)
            raise Unaffordable(
                f"even for {min(LEAST_ROWS, first.length)} rows, because of the gradient of {summed}", enough
            )
        return calls

    def _groups(self, sample: Sample, cut: Cut, *, with_ensemble: bool) -> Sequence[Tensor]:
        """Empty if not even one row fits."""

        def fit(count: int) -> bool:
            return self._bytes_for_rows(sample, cut, count, with_ensemble) <= self._max_memory

        count = math.ceil(cut.length / _PARTS_FOR_ALL)
        if fit(count):
            return torch.arange(cut.length).tensor_split(math.ceil(cut.length / count))
        # Where the rows share most of the work, each halving below would take nearly a whole run of the reference.
        if math.isinf(self._bytes_for_rows(sample, cut, 1, with_ensemble)):
            return []
        in_a_row = sum(sample.tensors[name].numel() for name in cut.inputs) // cut.length
        wanted = max(_SOME_ROWS, _SOME_ELEMENTS // max(in_a_row, 1))
        count = min(wanted, count // 2)
        while count and not fit(count):
            count //= 2
        return choose(cut, sample.tensors, min(wanted, _PARTS_FOR_SOME * count)).split(count) if count else []

    def _bytes_for_rows(self, sample: Sample, cut: Cut, count: int, with_ensemble: bool) -> float:
        """To run the subject, and judge so many rows at a time. Infinite if that is beyond the limit by far."""
        tensors = dict(sample.tensors)
        for name, dim in cut.inputs.items():
            tensors[name] = tensors[name].narrow(dim, 0, count * cut.input_widths.get(name, 1))
        footprint = self._footprint(replace(sample, tensors=tensors))
        if footprint is None:
            return math.inf
        dtype, scale = torch_dtype(self._check.dtype), cut.length / count
        for_all_rows = memory.to_return(math.ceil(footprint.outputs * scale), dtype)
        # On the CPU, a subject that is not fused makes what the reference makes, for all rows.
        if self._check.device == "cpu" and footprint.largest > footprint.inputs:
            for_all_rows += math.ceil(footprint.largest * scale) * dtype.itemsize
        return footprint.to_judge(with_ensemble=with_ensemble) + for_all_rows + self._bytes_to_run(sample)

    def _made(self, sample: Sample, plan: _Plan) -> Iterator[Sample]:
        sample = self._placed(sample)
        chosen = torch.cat(list(plan.groups))
        is_left = torch.ones(plan.cut.length, dtype=torch.bool).index_fill(0, chosen, False)
        indices = [*plan.groups, *(group for group in is_left.nonzero().flatten().split(plan.size) if len(group))]
        losses = self._related(sample, plan.cut, indices) if plan.cut.losses else [{} for _ in indices]
        groups = list(map(Group, indices, losses))
        all_rows = []
        for own in groups[: len(plan.groups)]:
            all_rows.append(Rows(plan.cut, own.indices, chosen, sample.tensors, sample.layouts, own.losses, groups))
        return (_part(sample, rows, plan.affords_ensemble) for rows in all_rows)

    def _related(self, sample: Sample, cut: Cut, groups: Sequence[Tensor]) -> list[dict[str, Loss]]:
        """This runs the reference on every row, so it is kept for the next sample, if that has the same values."""
        values = sample.identity if sample.where.upstream is None else None
        key = (values, sample.where.within, [group.tolist() for group in groups])
        if self._losses[0] != key:
            runner = RowRunner(self._reference, sample, cut, self._max_memory)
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


def _shapes(sample: Sample) -> object:
    """With all else that decides what the reference makes."""
    shapes = tuple(tensor.shape for tensor in sample.tensors.values())
    return shapes, sample.signature.gradients, repr(sample.names), sample.where.example
