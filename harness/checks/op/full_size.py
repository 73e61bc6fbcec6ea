"""Compares a sample without rows at full size, as a hand-written test does, once its smaller call has been judged."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.upstream import upstream_for
from ...numerics.formats import dtype_name
from ...oracle.roundoff import UNVERIFIED_ABOVE
from ...plan.check import OutputKey
from ...plan.execution import Actor
from ...results.figures import percent
from ...subjects.settings import default_device
from ...verdict.sums import Comparison, Finding, Sizes, Sum
from ..common.execute import Context
from ..result.faults import Fault
from .group_runs import GroupRuns, RowGroup
from .judge import Comparand
from .parts import Rowless
from .reference import OpReference, Ties
from .subject import OpSubject, Outputs

_IF_ONLY_LARGE = "it is right in the smaller call, so look at how the chunks are added up, and at the later tiles"
# A subject that errs so many times as much in the smaller call as at full size may be meant for one size.
_FAR_WORSE = 10.0


class SmallerCall(NamedTuple):
    """What is kept of one."""

    differentiable: list[OutputKey]
    is_comparable: bool  # so that another run of the reference shows what is right
    dtypes: Mapping[OutputKey, torch.dtype]  # of the subject's outputs that were right
    ties: Ties
    wrong: Mapping[OutputKey, float]  # the outputs that may be so only at that size, with their relative rms errors

    @classmethod
    def of(cls, found: Comparand, wrong: Collection[OutputKey] = ()) -> "SmallerCall":
        expected, findings = found.expected, found.expected.findings
        errors = {key: _relative_error(found.outputs.get(key), expected.forward[key]) for key in wrong}
        is_random = bool(findings.random_note or findings.has_mask)
        right = [key for key in expected.forward if key in found.outputs and key not in wrong]
        dtypes = {key: found.outputs[key].dtype for key in right}
        return cls(list(expected.upstream), not is_random, dtypes, expected.ties, errors)

    @property
    def flaw(self) -> str:
        """In words."""
        key, error = next(iter(self.wrong.items()))
        return f"{key} is off by {percent(error)}" if math.isfinite(error) else f"{key} is wrong"


class FullSize:
    def __init__(self, context: Context, subject: OpSubject, reference: OpReference, rowless: Rowless) -> None:
        self._context, self._builder, self._running = context, context.builder, context.stages.running
        self._subject, self._reference = subject, reference
        self._sample, self._plan, self._rows = rowless
        self._upstream: Outputs = {}
        self._comparisons: dict[OutputKey, Comparison] = {}

    def judge(self, smaller: SmallerCall) -> None:
        got = self.run_subject(smaller.differentiable)
        for key, dtype in smaller.dtypes.items():
            self._builder.admit(key, _other_form(key, got.get(key), dtype))
        if self._builder.will_fail:
            return
        returned = [key for key in got if not key.is_gradient]
        first_input = next(iter(self._sample.tensors.values()))
        runs = GroupRuns(self._context, self._reference, self._plan.groups, self._groups, returned, first_input)
        with self._running(Actor.REFERENCE), default_device("cpu"):
            for key, total in self._totals(runs, got).items():
                values = self._where_finite(key, got[key], total.values)
                may_have_ties = smaller.ties.may_change(key)
                self._comparisons[key] = runs.comparison(key, values, total, of_elements=not may_have_ties)
            findings = {key: one.plain_finding() for key, one in self._comparisons.items() if one.is_possible}
            doubtful = {key: got[key] for key in findings if findings[key] is None}
            noises = runs.emulated_noise(doubtful) if self._plan.affords_emulation else {}
        if not findings:
            self._builder.cannot_pass("no result could be judged at full size; raise the limit on memory")
        for key in doubtful:
            findings[key] = self._beside(key, noises.get(key), may_have_ties=smaller.ties.may_change(key))
        self._report({key: findings.get(key) for key in got}, "" if smaller.wrong else _IF_ONLY_LARGE)

    def _beside(self, key: OutputKey, noise: Sizes | None, *, may_have_ties: bool) -> Finding | None:
        """None, and no pass, if there is no emulated kernel or if that would let nearly anything pass."""
        comparison = self._comparisons[key]
        finding = None if noise is None else comparison.beside(noise, may_have_ties=may_have_ties)
        if finding is not None and (finding.share < UNVERIFIED_ABOVE or not comparison.is_far_off):
            return finding
        why = f"{key} may be wrong at full size, since {comparison.suspicion}"
        way_out = "raise the limit on memory" if noise is None else "a correct kernel may be as far off"
        self._builder.cannot_pass(f"{why}; {way_out}")
        return None

    def errs_as_in(self, smaller: SmallerCall) -> bool:
        """After `judge`: whether an output that was wrong there is about as far off at full size.

        A loss averages its errors out as it grows, so a gradient that is far off may stand in for it.
        """
        at_full_size = {key: one for key, one in self._comparisons.items() if one.is_possible}
        of_gradients = [one.relative_error for key, one in at_full_size.items() if key.is_gradient and one.is_far_off]
        for key in smaller.wrong.keys() & at_full_size.keys():
            errors = [at_full_size[key].relative_error, *of_gradients]
            if any(smaller.wrong[key] <= _FAR_WORSE * error < math.inf for error in errors):
                return True
        return False

    def run_subject(self, differentiable: Collection[OutputKey] | None = None) -> Outputs:
        """Its outputs and gradients. By default, all float outputs get an upstream gradient."""
        with self._running(Actor.SUBJECT):
            run = self._subject.start(self._sample, "full size")
        with self._running(Actor.REFERENCE), default_device("cpu"):
            upstream = upstream_for(self._context.check, self._sample, run.outputs)
        self._upstream = {key: upstream[key] for key in upstream if differentiable is None or key in differentiable}
        with self._running(Actor.SUBJECT):
            gradients = self._subject.backward(run, self._upstream) if self._upstream else {}
        with self._running(Actor.SUBJECT, calls_code=False):
            damage = run.damage()
        for fault in damage:
            self._builder.fail(fault)
        return run.outputs | gradients

    def _groups(self) -> Iterator[RowGroup]:
        cut, sample = self._plan.groups, self._sample
        for row in self._rows:
            upstream = {key: cut.of_result(key, values, row.indices) for key, values in self._upstream.items()}
            yield RowGroup.of(row, replace(sample, tensors=cut.take(sample.tensors, row.indices)), upstream)

    def _totals(self, runs: GroupRuns, got: Outputs) -> dict[OutputKey, Sum]:
        """The reference's results. One that has another shape than the subject's fails."""
        totals = {key: Sum(values) for key, values in got.items() if _is_comparable(values)}
        keys = list(got)
        for group in self._groups():
            wanted = runs.results(group)
            keys = [key for key in keys if key in wanted and self._has_shape(key, got[key], wanted[key])]
            totals = {key: totals[key] for key in keys if key in totals}
            for key, total in totals.items():
                runs.add(total, key, group, wanted.pop(key))
        return totals

    def _where_finite(self, key: OutputKey, got: Tensor, want: Tensor) -> Tensor:
        """It puts zeros elsewhere, in `want` too. An infinity, such as a masked row's logsumexp, must be the same."""
        if want.sum().isfinite():
            return got
        if len(missed := (want.isinf() & (want != got)).nonzero()):
            at = missed[0].tolist()
            detail = f"at full size, {key}{at} is {float(got[tuple(at)]):g}, not {float(want[tuple(at)]):g}"
            self._builder.admit(key, Fault("nonfinite", key, detail))
        is_nonfinite = ~want.isfinite()
        want.masked_fill_(is_nonfinite, 0.0)
        return got.masked_fill(is_nonfinite, 0.0)

    def _has_shape(self, key: OutputKey, got: Tensor, of_one_row: Tensor) -> bool:
        shape, cut = list(of_one_row.shape), self._plan.groups
        for level in (cut.inner, cut.batch):
            if level is not None and (dim := level.dim_of(key)) is not None:
                shape[dim] *= level.length
        detail = f"at full size, {key} has shape {list(got.shape)}, where the reference's has {shape}"
        return self._builder.admit(key, None if list(got.shape) == shape else Fault("shape", key, detail))

    def _report(self, findings: Mapping[OutputKey, Finding | None], hint: str) -> None:
        passed = {}
        for key, finding in findings.items():
            if finding is not None and finding.ratio <= 1:
                passed[key] = finding.share
            elif finding is not None:
                kind = "accuracy" if math.isfinite(finding.ratio) else "nonfinite"
                detail = f"{key} is wrong at full size: {finding.flaw}"
                self._builder.admit(key, Fault(kind, key, detail, ratio=finding.ratio, pooled="rms", hint=hint))
        if passed:
            names, share = ", ".join(map(str, passed)), percent(max(passed.values()))
            self._builder.note(f"at full size, {names} got only a coarse tolerance, of {share} in rms")
        if left := [str(key) for key, finding in findings.items() if finding is None]:
            self._builder.note(f"at full size, there is no verdict on {', '.join(left)}")


def _relative_error(got: Tensor | None, want: Tensor) -> float:
    """In rms, where the reference is finite."""
    if got is None or got.shape != want.shape or not _is_comparable(got):
        return math.inf
    is_finite = want.isfinite()
    return float((got.to(want) - want)[is_finite].norm() / want[is_finite].norm())


def _is_comparable(result: Tensor) -> bool:
    """Integers are mostly indices, which a tie may change."""
    return result.is_floating_point() and result.element_size() > 1 and result.numel() > 0


def _other_form(key: OutputKey, got: Tensor | None, dtype: torch.dtype) -> Fault | None:
    if got is None:
        return Fault("shape", key, f"at full size, the subject has no output {key}")
    if got.dtype != dtype:
        return Fault("dtype", key, f"at full size, {key} is {dtype_name(got.dtype)}, not {dtype_name(dtype)}")
    return None
