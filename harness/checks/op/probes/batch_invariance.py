"""Whether a row's bits stay the same in another batch. It is a fact to report, and a failure only if promised."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ....inputs.rows import Cut
from ....inputs.sample import Sample
from ....numerics.spacing import flat
from ....plan.check import OutputKey
from ....plan.execution import Actor
from ....results.records import Batch
from ....subjects.devices import is_fatal
from ....verdict.misses import index_of
from ....verdict.ratios import same
from ...common.compare import identical
from ...common.execute import Context
from ...result.faults import Fault, StageError
from ..batches import candidate_cuts, smaller_lengths
from ..cutting import RowRunner
from ..judge import OpJudge
from ..subject import OpSubject, Outputs
from .base import Judged, Probe

NAME = "batch_invariance"
# For these, each further shape costs a compilation.
_COMPILING = ("compile", "jax")
# A kernel splits a sum in another way only if the sum is long, or the batch is.
_LONG = 128
# Two orders of a sum often round alike, so other rows are tried until so many elements have been compared.
_ENOUGH_ELEMENTS = 32
_MOST_TRIES, _MOST_TRIES_OF_A_PROMISE = 3, 8


class _Other(NamedTuple):
    """Another batch: the rows are rotated by `shift`, and the last `length` are kept."""

    length: int
    shift: int

    def rows(self, cut: Cut) -> Tensor:
        return torch.arange(cut.length).roll(self.shift)[-self.length :]


class _Change(NamedTuple):
    """An output's rows in the sample's own batch, and in the other."""

    key: OutputKey
    before: Tensor
    after: Tensor


class BatchInvariance(Probe):
    def __init__(self, context: Context, subject: OpSubject, judge: OpJudge) -> None:
        super().__init__(context, subject, judge)
        check = context.check
        self._is_promised = bool(check.settings.batch_invariant)
        self._is_done = not self._is_promised and (check.stochastic or check.backend in _COMPILING)
        self._cuts: dict[str, Cut | None] = {}  # for each row of the sweep
        self._seen: set[str] = set()
        self._lengths: set[int] = set()

    def after(self, judged: Judged) -> None:
        if self._is_done or not self._takes(judged):
            return
        try:
            with self.context.log.optional():
                self._probe(judged)
        except StageError as error:
            if self._is_promised or is_fatal(error.cause):
                raise
            # Nothing says that the subject is meant for another batch.
            self._is_done = True

    def _takes(self, judged: Judged) -> bool:
        sample = judged.found.sample
        where = sample.where
        if sample.special or sample.repeats_forward or where.input or where.is_rescaled or where.example:
            return False
        if self._is_promised:
            return True
        is_short = where.focus is not None and sample.names[where.focus] < _LONG
        if is_short or not where.typical or not judged.is_small or repr(where.sizes) in self._seen:
            return False
        self._seen.add(repr(where.sizes))
        return True

    def _probe(self, judged: Judged) -> None:
        whole = judged.found.sample
        sample = replace(whole, rows=None)
        if (cut := self._cut_of(sample)) is None:
            return
        wanted = (1, 2, cut.length // 2) if self._is_promised else (1,)
        lengths = smaller_lengths(self.context.check, sample, cut, wanted)
        has_layout = any(sample.layouts.get(name) for name in cut.inputs)
        if not self._is_promised and (has_layout or not lengths):
            return
        # Another layout may take another kernel, whatever the batch.
        first = self._run(sample, cut, torch.arange(cut.length)) if has_layout else judged.found.outputs
        first = {key: first[key] for key in judged.sound if not key.is_gradient and cut.dim_of(key) is not None}
        own_length = cut.length if whole.rows is None or has_layout else whole.rows.cut.length
        if not (per_row := sum(tensor.numel() for tensor in first.values()) // cut.length):
            return
        for other in self._others(cut, lengths, per_row):
            rows = other.rows(cut)
            if change := _first_change(cut, rows, first, self._run(sample, cut, rows)):
                return self._changed(sample, cut, other, change, own_length)
        self._lengths |= {*lengths, own_length}
        span = f"{min(self._lengths):,} to {max(self._lengths):,} rows"
        detail = f"a row's result is the same, bit for bit, in batches of {span} ({_axis(cut)})"
        self.context.builder.add_batch(Batch(invariant=True, detail=detail))

    def _others(self, cut: Cut, lengths: Sequence[int], per_row: int) -> Iterator[_Other]:
        most = _MOST_TRIES_OF_A_PROMISE if self._is_promised else _MOST_TRIES
        tries = min(math.ceil(_ENOUGH_ELEMENTS / per_row), most)
        for length in lengths:
            for shift in range(0, cut.length, length)[:tries]:
                yield _Other(length, shift)
        for shift in range(1, cut.length)[: tries if self._is_promised else 1]:
            yield _Other(cut.length, shift)

    def _cut_of(self, sample: Sample) -> Cut | None:
        """The reference is asked once for each row of the sweep."""
        pinned = repr({name: value for name, value in sample.names.items() if name not in sample.where.free})
        if pinned not in self._cuts:
            self._cuts[pinned] = self._find_cut(sample)
        if (cut := self._cuts[pinned]) is None or not cut.inputs.keys() <= sample.tensors.keys():
            return None
        lengths = {sample.tensors[name].shape[dim] for name, dim in cut.inputs.items()}
        return replace(cut, length=min(lengths)) if len(lengths) == 1 and min(lengths) > 1 else None

    def _find_cut(self, sample: Sample) -> Cut | None:
        check = self.context.check
        for cut in candidate_cuts(check, sample):
            is_usable = self._is_promised or smaller_lengths(check, sample, cut, (1,))
            if is_usable and (outputs := self._kept_by_the_reference(sample, cut, torch.arange(1, cut.length, 2))):
                return replace(cut, outputs=outputs)
        return None

    def _kept_by_the_reference(self, sample: Sample, cut: Cut, rows: Tensor) -> dict[str, int]:
        runner = RowRunner(self.judge.reference, sample.forward_only(), cut, self.context.protocol.max_memory)
        with self.context.stages.running(Actor.REFERENCE):
            return runner.kept_outputs(rows)

    def _run(self, sample: Sample, cut: Cut, rows: Tensor) -> Outputs:
        layouts = {name: layout for name, layout in sample.layouts.items() if name not in cut.inputs}
        other = replace(sample, tensors=cut.take(sample.tensors, rows), layouts=layouts)
        with self.context.stages.running(Actor.SUBJECT):
            return self.subject.start(other, "batch").outputs

    def _changed(self, sample: Sample, cut: Cut, other: _Other, change: _Change, own_length: int) -> None:
        rows = other.rows(cut)
        # Rows that are apart in one sample may meet in another, as tokens do at an expert's capacity.
        if not self._kept_by_the_reference(sample, cut, rows[1:] if other.length == cut.length else rows):
            return
        self._is_done = True
        key, before, after = change
        if not identical(after, self._run(sample, cut, rows)[key]):
            how = "even from one run to the next"
        elif len(rows) == own_length:
            how = "when it moves to another place in its batch"
        else:
            how = f"in a batch of {len(rows):,} than in one of {own_length:,}"
        detail = f"a row of {key} has other bits {how} ({_axis(cut)})"
        self.context.builder.add_batch(Batch(invariant=False, detail=detail))
        if self._is_promised:
            at = int(same(flat(after), flat(before)).byte().argmin())
            worst = index_of(at, after.shape), float(flat(after)[at]), float(flat(before)[at])
            setup = {"inputs": dict(cut.inputs), "dim": cut.outputs[key.path], **other._asdict()}
            detail += ", though the case says batch_invariant"
            self.context.builder.fail(Fault("batch", key, detail, *worst, probe=NAME, setup=setup))


def _first_change(
    cut: Cut, rows: Tensor, first: Mapping[OutputKey, Tensor], other: Mapping[OutputKey, Tensor]
) -> _Change | None:
    for key, tensor in first.items():
        before = tensor.index_select(cut.outputs[key.path], rows.to(tensor.device))
        # A wrong shape is for the main loop to find.
        if key in other and other[key].shape == before.shape and not identical(before, other[key]):
            return _Change(key, before, other[key])
    return None


def _axis(cut: Cut) -> str:
    name, dim = next(iter(cut.inputs.items()))
    return f"dimension {dim} of {name}"
