"""Runs the subject and the reference on all rows of a large sample, with an upstream gradient for each, and no bounds.

That is what a hand-written test does. It gives the gradients that sum over the rows, and the rows that look worst.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...inputs.rows import Rows
from ...inputs.sample import Sample, Upstream
from ...inputs.upstream import named_in, takes_upstream, upstream_for
from ...oracle.plain import TooLarge
from ...plan.check import OutputKey, output_key
from ...plan.execution import Actor
from ...subjects.settings import default_device
from ...verdict.sums import Comparison, Sizes, Sum
from ...verdict.suspects import Suspects
from ..common.execute import Context
from ..result.faults import StageError
from .group_runs import GroupRuns, RowGroup
from .group_size import group_size
from .memory import PlainResult, run_plainly
from .reference import OpReference, differentiable
from .subject import OpSubject, Outputs, SubjectRun

# Of the suspect rows that are judged: as many as one part holds, within these limits.
_FEWEST_SUSPECTS, _MOST_SUSPECTS = 3, 16


class Found(NamedTuple):
    sums: dict[OutputKey, Comparison]
    compared: list[OutputKey]  # in all their rows
    suspects: list[int]


class FullPass:
    """For the sample of which this is the first `part`, and for the `summed` gradients beside that part's own."""

    def __init__(
        self, context: Context, subject: OpSubject, reference: OpReference, part: Sample, summed: Sequence[str]
    ) -> None:
        self._context, self._subject, self._reference, self._summed = context, subject, reference, summed
        rows = None if part.rows is None else replace(part.rows, repeats_upstream=True)
        self._rows = rows or Rows.as_one(part.tensors)
        self._suspects = Suspects(self._rows.chosen) if has_unjudged_rows(context, part) else None
        names = dict.fromkeys([*part.signature.gradients, *summed] if self._suspects else summed)
        upstream = Upstream("normal", part.upstream.literal, is_tabulated=not context.log.is_stored)
        self._part = replace(part.judging_only(names), upstream=upstream, rows=rows)
        self._own_upstream = part.upstream.own
        self._returned: list[OutputKey] = []
        self._upstream: Outputs = {}
        self._group_size = 1

    def run(self) -> Found | None:
        """None if it is too large."""
        try:
            return self._run()
        except StageError as error:
            if isinstance(error.cause, TooLarge):
                return None
            raise

    def _run(self) -> Found:
        running = self._context.stages.running
        with running(Actor.SUBJECT):
            run = self._subject.start(self._part, "all rows")
            self._returned = list(run.outputs)
        with running(Actor.REFERENCE), default_device("cpu"):
            plain = run_plainly(self._reference, self._part, self._context.protocol.max_memory, may_fuse=True)
            outputs = {key: run.outputs[key] for key in self._differentiable(run.outputs, plain)}
            footprint = plain.footprint
            del plain
            if self._part.rows is not None:
                self._group_size = group_size(self._context, self._reference, self._part, footprint)
            self._upstream = upstream_for(self._context.check, self._part, outputs)
        with running(Actor.SUBJECT):
            gradients = self._subject.backward(run, self._upstream) if self._upstream else {}
        totals = {key: Sum(self._rows.whole[key.path]) for key in gradients if key.path in self._summed}
        with running(Actor.REFERENCE), default_device("cpu"):
            for group in self._groups():
                self._compare(group, run, totals)
            sums = {key: self._runs.comparison(key, gradients[key], total) for key, total in totals.items()}
        sums = {key: comparison for key, comparison in sums.items() if comparison.is_possible}
        if self._suspects is None:
            return Found(sums, [], [])
        count = min(max(len(self._rows.indices), _FEWEST_SUSPECTS), _MOST_SUSPECTS)
        return Found(sums, self._suspects.compared, self._suspects.worst(count))

    def _differentiable(self, returned: Outputs, plain: PlainResult) -> list[OutputKey]:
        """Those of the subject's outputs that get an upstream gradient."""
        keys = takes_upstream(self._context.check, returned)
        if self._own_upstream is not None:
            keys = named_in(self._own_upstream, keys)
        outputs = {output_key(name): out for name, out in plain.with_mutated().outputs.items()}
        return list(differentiable({key: out for key, out in outputs.items() if key in keys}, self._part))

    def emulated_noise(self, keys: Sequence[OutputKey]) -> dict[OutputKey, Sizes]:
        """After `run`: how far off a kernel that rounds every step would be in those sums, if that is known."""
        return self._runs.emulated_noise({key: self._rows.whole[key.path] for key in keys})

    @property
    def _runs(self) -> GroupRuns:
        first_input = next(iter(self._rows.whole.values()))
        return GroupRuns(self._context, self._reference, self._rows.cut, self._groups, self._returned, first_input)

    def _groups(self) -> Iterator[RowGroup]:
        rows = self._rows
        for group in rows.groups(self._group_size):
            sample = replace(self._part, tensors=rows.cut.take(rows.whole, group.indices), rows=None)
            upstream = {key: rows.repeated(key, values, group.indices) for key, values in self._upstream.items()}
            yield RowGroup.of(group, sample, upstream)

    def _compare(self, group: RowGroup, run: SubjectRun, totals: dict[OutputKey, Sum]) -> None:
        wanted = self._runs.results(group)
        for key, total in totals.items():
            self._runs.add(total, key, group, wanted[key])
        if self._suspects is None:
            return
        cut = self._rows.cut
        for key, got in run.results_of(group.indices).items():
            want, dim = wanted.get(key), cut.dim_of(key)
            if want is None or dim is None or want.shape != got.shape or self._context.check.output(key).quantisation:
                continue
            self._suspects.add(key, group.indices, cut.without_spare(key, got), cut.without_spare(key, want), dim)


def has_unjudged_rows(context: Context, part: Sample) -> bool:
    """That can be compared. A recording would have to store them all."""
    return part.rows is not None and len(part.rows.chosen) < part.rows.cut.length and not context.log.is_stored
