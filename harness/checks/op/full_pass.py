"""Runs the subject and the reference on all rows of a large sample, with an upstream gradient for each, and no bounds.

That is what a hand-written test does. It gives the gradients that sum over the rows, and the rows that look worst.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.rows import Group, Rows
from ...inputs.sample import Sample, Upstream
from ...inputs.upstream import upstream_for
from ...numerics.formats import widened
from ...oracle.plain import TooLarge
from ...plan.check import OutputKey, gradient_key
from ...plan.execution import Actor
from ...subjects.settings import default_device
from ...verdict.sums import Sum
from ...verdict.suspects import Suspects
from ..common.execute import Context
from .memory import PlainResult, run_plainly
from .reference import OpReference
from .subject import OpSubject, Outputs, SubjectRun

_MOST_SUSPECTS = 3


class Found(NamedTuple):
    sums: dict[OutputKey, tuple[Tensor, Sum]]  # the subject's, and the reference's
    suspects: list[int] | None  # None if no rows were compared


class FullPass:
    """For the sample of which this is the first `part`, and for the `summed` gradients beside that part's own."""

    def __init__(
        self, context: Context, subject: OpSubject, reference: OpReference, part: Sample, summed: Sequence[str]
    ) -> None:
        self._context, self._subject, self._reference, self._summed = context, subject, reference, summed
        self._rows = None if part.rows is None else replace(part.rows, repeats_upstream=True)
        names = dict.fromkeys([*part.signature.gradients, *summed] if has_unjudged_rows(context, part) else summed)
        # A table of values takes no float64 copy of a large output.
        upstream = Upstream("normal", is_tabulated=True)
        self._part = replace(part.with_gradients(names), upstream=upstream, rows=self._rows)
        self._whole = part.tensors if self._rows is None else self._rows.whole
        self._suspects = Suspects(part.rows.cut.length) if part.rows and has_unjudged_rows(context, part) else None

    def run(self, differentiable: Sequence[OutputKey] | None) -> Found | None:
        """None if it is too large. Only the `differentiable` outputs get an upstream gradient, if those are known."""
        running = self._context.stages.running
        with running(Actor.SUBJECT):
            run = self._subject.start(self._part, "all rows")
            keys = run.differentiable() if differentiable is None else differentiable
            upstream = upstream_for(self._context.check, self._part, {key: run.outputs[key] for key in keys})
            gradients = self._subject.backward(run, upstream) if upstream else {}
        totals = {name: Sum(self._whole[name]) for name in self._summed if upstream}
        with running(Actor.REFERENCE), default_device("cpu"):
            try:
                for group in [None] if self._rows is None else self._rows.groups:
                    self._add(group, run, upstream, totals)
            except TooLarge:
                return None
        sums = {key: (got, totals[key.path]) for key, got in gradients.items() if key.path in totals}
        if self._rows is None or self._suspects is None:
            return Found(sums, None)
        return Found(sums, self._suspects.worst(self._rows.chosen, _MOST_SUSPECTS))

    def _add(self, group: Group | None, run: SubjectRun, upstream: Outputs, totals: dict[str, Sum]) -> None:
        """Those rows, or all where the sample has none."""
        if self._rows is None or group is None:
            weights = {key.path: widened(values, values.device) for key, values in upstream.items()}
            for name, gradient in self._plain(self._part).gradients(weights).items():
                totals[name].add(gradient, totals[name].values)
            return
        cut, rows = self._rows.cut, group.indices
        plain = self._plain(replace(self._part, tensors=cut.take(self._whole, rows), rows=None))
        gradients = plain.gradients(_upstream_of(group, self._rows, upstream))
        for name, total in totals.items():
            key = gradient_key(name)
            place = None if (dim := cut.dim_of(key)) is None else (dim, cut.positions(key, rows))
            total.add(gradients[name], cut.entry_of(key, total.values, int(rows[0])), place)
        if self._suspects is not None:
            for key, got in run.results_of(rows).items():
                want = (gradients if key.is_gradient else plain.outputs).get(key.path)
                if want is not None and want.shape == got.shape and (dim := cut.dim_of(key)) is not None:
                    self._suspects.add(key, rows, got, want, dim)

    def _plain(self, sample: Sample) -> PlainResult:
        return run_plainly(self._reference, sample, self._context.protocol.max_memory, may_fuse=True).with_mutated()


def has_unjudged_rows(context: Context, part: Sample) -> bool:
    """That can be compared. A recording would have to store them all."""
    return part.rows is not None and len(part.rows.chosen) < part.rows.cut.length and not context.log.is_stored


def _upstream_of(group: Group, rows: Rows, upstream: Outputs) -> dict[str, Tensor]:
    """A group that adds nothing to a loss may have NaN for it."""
    found = {}
    for key, values in upstream.items():
        if key.path not in group.losses:
            found[key.path] = widened(rows.repeated(key, values, group.indices), values.device)
        elif share := group.losses[key.path].share:
            found[key.path] = values.to(torch.float64) * share
    return found
