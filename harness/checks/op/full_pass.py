"""Runs the subject and the reference on all rows of a large sample, with an upstream gradient for each, and no bounds.

That is what a hand-written test does. It gives the gradients that sum over the rows, and the rows that look worst.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.rows import Group, Rows
from ...inputs.sample import Sample, Upstream
from ...inputs.undefined import Undefined
from ...inputs.upstream import named_in, takes_upstream, upstream_for
from ...numerics.formats import Format, torch_dtype, widened
from ...oracle.emulators import Rounder
from ...oracle.plain import TooLarge, Unbounded
from ...oracle.roundoff import Roundoff
from ...oracle.tracing import Tracer
from ...oracle.tracker import Tracker
from ...plan.check import OutputKey, output_key
from ...plan.execution import Actor
from ...subjects.settings import default_device
from ...verdict.sums import Comparison, Sizes, Sum, noise_of
from ...verdict.suspects import Suspects
from ..common.execute import Context
from ..result.faults import StageError
from .memory import run_plainly
from .reference import OpReference, Program, differentiable
from .subject import OpSubject, Outputs, SubjectRun

# Of the suspect rows that are judged: as many as one part holds, within these limits.
_FEWEST_SUSPECTS, _MOST_SUSPECTS = 3, 16
_SEED = 0


class Found(NamedTuple):
    sums: dict[OutputKey, Comparison]
    compared: list[OutputKey]  # in all their rows
    suspects: list[int]


class _Group(NamedTuple):
    indices: Tensor
    sample: Sample
    upstream: Outputs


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
        upstream = Upstream("normal", is_tabulated=not context.log.is_stored)
        self._part = replace(part.judging_only(names), upstream=upstream, rows=rows)
        self._own_upstream = part.upstream.own
        self._returned: list[OutputKey] = []
        self._upstream: Outputs = {}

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
            outputs = {key: run.outputs[key] for key in self._differentiable(run.outputs)}
            self._upstream = upstream_for(self._context.check, self._part, outputs)
        with running(Actor.SUBJECT):
            gradients = self._subject.backward(run, self._upstream) if self._upstream else {}
        totals = {key: Sum(self._rows.whole[key.path]) for key in gradients if key.path in self._summed}
        with running(Actor.REFERENCE), default_device("cpu"):
            for group in self._groups():
                self._compare(group, run, totals)
            sums, fmt = {}, Format.of(self._rounds_to)
            for key, total in totals.items():
                sums[key] = Comparison(gradients[key], total, fmt, self._tokens, self._context.check.tolerance(key))
        sums = {key: comparison for key, comparison in sums.items() if comparison.is_possible}
        if self._suspects is None:
            return Found(sums, [], [])
        count = min(max(len(self._rows.indices), _FEWEST_SUSPECTS), _MOST_SUSPECTS)
        return Found(sums, self._suspects.compared, self._suspects.worst(count))

    def _differentiable(self, returned: Outputs) -> list[OutputKey]:
        """Those of the subject's outputs that get an upstream gradient."""
        if not self._part.signature.gradients:
            return []
        keys = takes_upstream(self._context.check, returned)
        if self._own_upstream is not None:
            keys = named_in(self._own_upstream, keys)
        plain = run_plainly(self._reference, self._part, self._context.protocol.max_memory, may_fuse=True)
        outputs = {output_key(name): out for name, out in plain.with_mutated().outputs.items()}
        return list(differentiable({key: out for key, out in outputs.items() if key in keys}, self._part))

    def emulated_noise(self, keys: Sequence[OutputKey]) -> dict[OutputKey, Sizes]:
        """After `run`: how far off a kernel that rounds every step would be in those sums, if that is known."""
        totals = {key: Sum(self._rows.whole[key.path]) for key in keys}
        # float64 is emulated by fp32, whose errors are then scaled down.
        dtype = torch.float32 if self._rounds_to == torch.float64 else self._rounds_to
        scale = torch.finfo(self._rounds_to).eps / torch.finfo(dtype).eps / Rounder.magnified
        with default_device("cpu"):
            for group in self._groups() if keys else ():
                sample = group.sample.with_gradients(key.path for key in keys)
                exact = self._results(sample, group.upstream, Unbounded(Roundoff.at("fp32", dtype)))
                # With the same seed, all groups round a weight's products alike, as a real kernel does.
                rounder = Rounder(Roundoff.at("low", dtype), 0.0, _SEED, None, is_alone=True)
                rounded = self._results(sample, group.upstream, rounder)
                if not rounder.is_faithful:
                    return {}
                for key in totals.keys() & exact.keys():
                    self._add(totals[key], key, group, rounded.pop(key).sub(exact.pop(key)).mul_(scale))
        noises = {key: noise_of(total) for key, total in totals.items()}
        return {key: noise for key, noise in noises.items() if math.isfinite(noise.peak)}

    @property
    def _rounds_to(self) -> torch.dtype:
        check = self._context.check
        return torch.float16 if check.tf32 and check.float_dtype == "fp32" else torch_dtype(check.float_dtype)

    @property
    def _tokens(self) -> int:
        """Of the first input, if all its dimensions but the last count them."""
        in_first = math.prod(next(iter(self._rows.whole.values())).shape[:-1])
        return max(in_first, self._rows.cut.length)

    def _groups(self) -> Iterator[_Group]:
        rows = self._rows
        for group in rows.groups():
            sample = replace(self._part, tensors=rows.cut.take(rows.whole, group.indices), rows=None)
            yield _Group(group.indices, sample, _upstream_of(group, rows, self._upstream))

    def _compare(self, group: _Group, run: SubjectRun, totals: dict[OutputKey, Sum]) -> None:
        limit = self._context.protocol.max_memory
        plain = run_plainly(self._reference, group.sample, limit, may_fuse=True).with_mutated()
        gradients = plain.gradients({key.path: widened(one, one.device) for key, one in group.upstream.items()})
        for key, total in totals.items():
            self._add(total, key, group, gradients[key.path])
        if self._suspects is None:
            return
        cut = self._rows.cut
        for key, got in run.results_of(group.indices).items():
            want, dim = (gradients if key.is_gradient else plain.outputs).get(key.path), cut.dim_of(key)
            if want is None or dim is None or want.shape != got.shape or self._context.check.output(key).quantisation:
                continue
            self._suspects.add(key, group.indices, cut.without_spare(key, got), cut.without_spare(key, want), dim)

    def _add(self, total: Sum, key: OutputKey, group: _Group, gradient: Tensor) -> None:
        cut = self._rows.cut
        place = None if (dim := cut.dim_of(key)) is None else (dim, cut.positions(key, group.indices))
        total.add(gradient, cut.entry_of(key, total.values, int(group.indices[0])), place)

    def _results(self, sample: Sample, upstream: Outputs, tracker: Tracker) -> Outputs:
        check, device = self._context.check, torch.device(self._context.reference_device)
        program = Program(self._reference, sample, self._returned, upstream, Undefined(check, sample))
        return Tracer(program, sample.tensors, torch_dtype(check.float_dtype), device, prepare=program.prepare).run(
            tracker
        )


def has_unjudged_rows(context: Context, part: Sample) -> bool:
    """That can be compared. A recording would have to store them all."""
    return part.rows is not None and len(part.rows.chosen) < part.rows.cut.length and not context.log.is_stored


def _upstream_of(group: Group, rows: Rows, upstream: Outputs) -> Outputs:
    """A group that adds nothing to a loss may have NaN for it."""
    found = {}
    for key, values in upstream.items():
        if key.path not in group.losses:
            found[key] = rows.repeated(key, values, group.indices)
        elif share := group.losses[key.path].share:
            found[key] = values.double() * share
    return found
