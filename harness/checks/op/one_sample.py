"""Runs the subject and the reference on one sample, forward and backward, and hands the results to the judge."""

from collections.abc import Sequence
from typing import Any

from ...inputs.rows import Rows
from ...inputs.sample import Sample
from ...inputs.upstream import upstream_for
from ...oracle.expectation import Forward
from ...plan.check import GRADIENTS, OutputKey
from ...plan.execution import Actor
from ..common.execute import Context
from ..result.faults import StageError
from .audit import Audit
from .cache import ReferenceCache
from .judge import Comparand, OpJudge
from .masks.recovery import MaskRecovery
from .own_upstream import doubt_upstream
from .pairing import Paired, report_pairs
from .probes.base import Judged
from .reference import OpExpectation, OpReference
from .states import as_promised
from .subject import OpSubject, Outputs, SubjectRun, gradient_keys
from .unjudged import UnjudgedGradients


class OnlyOneSize(Exception):
    """The subject's outputs are wrong in a smaller call, and are not known to be so at full size."""

    def __init__(self, found: Comparand, wrong: Sequence[OutputKey]) -> None:
        self.found, self.wrong = found, wrong


class SampleCheck:
    def __init__(
        self, context: Context, subject: OpSubject, reference: OpReference, judge: OpJudge, cache: ReferenceCache | None
    ) -> None:
        self._context, self._check, self._builder = context, context.check, context.builder
        self._running = context.stages.running
        self._subject, self._reference, self._judge, self._cache = subject, reference, judge, cache
        self._latest: tuple[tuple[Any, ...], OpExpectation] | None = None
        self._forwards_of_parts: dict[str, Forward[OutputKey] | None] = {}  # for the next upstream gradient
        self._audit = Audit(context, reference)
        self._unjudged = UnjudgedGradients(context)
        self._masks = MaskRecovery(context, subject, reference)
        self._seen_parts: set[str] = set()
        self._reported: Paired | None = None

    def forget(self) -> None:
        """Frees the latest expectation."""
        self._latest = None
        self._judge.forget(keep_forward=False)

    def run(self, drawn: Sample) -> Judged:
        sample = drawn.forward_only() if drawn.special else drawn
        # The first sample with these inputs met two other kinds of junk: in its own run, and in its repeat.
        sample, run = self._masks.start(sample, junk=-1 if sample.repeats_forward else 0)
        cpu_run = None
        if self._check.compares_devices:
            with self._running(Actor.SUBJECT_ON_CPU):
                cpu_run = self._subject.start_on_cpu(sample)
        with self._running(Actor.REFERENCE):
            expected, is_new = self._expectation(sample, run.outputs)
            expected = as_promised(self._check, expected, run.outputs, is_own_reference=self._reference.is_the_subject)
            if sample.shares_forward and self._latest is not None:
                self._latest = self._latest[0], expected
            starts_over = self._masks.turns_on(expected.findings.random_note is not None)
        if starts_over:
            del run, expected
            return self.run(drawn)
        self._look_for_extras(sample, run.outputs, expected.forward)
        with self._running(Actor.REFERENCE):
            self._look_at_pairs(sample)
            differentiable = run.differentiable()
            self._unjudged.look_at(sample, run.outputs, differentiable, expected)
            doubt_upstream(self._context, self._reference, sample, expected)
        on_cpu = None if cpu_run is None else dict(cpu_run.outputs)
        found = Comparand(sample, expected, is_new, dict(run.outputs), on_cpu, has_backward=bool(differentiable))
        forward = list(expected.forward)
        if sample.cut_inputs and not sample.is_size_cleared and not self._builder.has_faults:
            self._require_any_size(found)
        sound = self._judge.well_formed(found, dict.fromkeys([*forward, *run.outputs]))
        # Gradients mean nothing once an output is malformed.
        upstream = expected.upstream if len(sound) == len(forward) else {}
        if upstream and self._lacks_recorded_backward(forward):
            upstream = {}
        if upstream:
            try:
                self._backward(found, run, cpu_run)
            except StageError:
                # A wrong forward is worth knowing even if the backward raises. Half a check must not pass, though.
                self._judge.judge(found, sound)
                raise
            sound += self._judge.well_formed(found, gradient_keys(sample, forward))
        with self._running(Actor.SUBJECT, calls_code=False):
            damage = run.damage()
        for fault in damage:
            self._builder.fail(fault)
        nonfinite_row = run.nonfinite_row()
        # The guarded copies would otherwise add to the peak of memory.
        del run, cpu_run
        if nonfinite_row is not None:
            sound = [key for key in sound if not self._is_spoilt(found, key, nonfinite_row)]
        overflow = self._judge.judge(found, sound)
        self._keep_forward_of_part(sample, expected)
        sound = [key for key in sound if overflow is None or key not in overflow.outputs]
        return Judged(drawn, found, sound, upstream, overflow, nonfinite_row, self._masks)

    def _require_any_size(self, found: Comparand) -> None:
        """Raises `OnlyOneSize`. No size explains a wrong dtype."""
        faults = {key: self._judge.fault_in(found, key) for key in found.expected.forward}
        if wrong := [key for key, fault in faults.items() if fault is not None and fault.kind != "dtype"]:
            raise OnlyOneSize(found, wrong)

    def _look_at_pairs(self, sample: Sample) -> None:
        if self._reference.is_the_subject or (paired := self._reference.paired(sample)) is None:
            return
        if paired is not self._reported:
            self._reported = paired
            report_pairs(self._builder, paired, self._subject.module(sample.names))

    def _look_for_extras(self, sample: Sample, got: Outputs, wanted: Outputs) -> None:
        op, mutable = self._subject.op, sample.signature.mutable
        if op.may_return_more and not op.is_own_reference and got.keys() != wanted.keys():
            op.extras.look_for(
                {key.path: out for key, out in got.items() if key.path not in mutable},
                {key.path: out for key, out in wanted.items() if key.path not in mutable},
            )

    def _is_spoilt(self, found: Comparand, key: OutputKey, nonfinite_row: int) -> bool:
        """A sum over all rows takes a NaN even from a row whose upstream gradient is zero."""
        rows = found.sample.rows
        if rows is None or rows.cut.separates(key) or found.outputs[key].float().isfinite().all():
            return False
        if found.sample.where.typical:
            self._builder.cannot_pass(f"{key} cannot be judged, since row {nonfinite_row} is not finite")
        return True

    def _backward(self, found: Comparand, run: SubjectRun, cpu_run: SubjectRun | None) -> None:
        with self._running(Actor.SUBJECT):
            found.outputs.update(run.early_gradients or self._subject.backward(run, found.expected.upstream))
        if cpu_run is not None and found.on_cpu is not None:
            with self._running(Actor.SUBJECT_ON_CPU):
                found.on_cpu.update(cpu_run.backward(found.expected.upstream))

    def _lacks_recorded_backward(self, forward: Sequence[OutputKey]) -> bool:
        """Protocol 1 ran none where an output had a name that is shown as gradients are."""
        if self._context.protocol.number > 1 or not any(key.is_named_by(GRADIENTS) for key in forward):
            return False
        self._builder.cannot_pass("the recording has no gradients, since an output is called grad; record it again")
        return True

    def _expectation(self, sample: Sample, outputs: Outputs) -> tuple[OpExpectation, bool]:
        """The expectation, and whether no earlier sample had it."""
        device, returned = self._context.reference_device, list(outputs)
        kinds = [(name, out.shape, out.dtype) for name, out in outputs.items()]
        learnt = (self._subject.op.extras.first, sample.signature.gradients)
        key = (sample.identity, sample.where.within, kinds, device, sample.chance and sample.chance.digest, learnt)
        if self._latest is not None and self._latest[0] == key:
            return self._latest[1], False
        forward = self._earlier_forward(sample, key)
        # The old one goes first, so that two are never in memory together.
        self._latest = None
        self._judge.forget(keep_forward=sample.repeats_forward and sample.rows is None)
        cache = self._cache if sample.rows is None and not sample.encoded else None
        expected = None if cache is None else cache.find(key, sample)
        if expected is None:
            upstream = upstream_for(self._check, sample, outputs)
            expected = OpExpectation(
                self._check, self._reference, sample, returned, upstream, rough=True, device=device, forward=forward
            )
            if cache is not None:
                cache.keep(key, sample, expected)
        self._audit.require_sound(sample, returned, expected)
        self._latest = key, expected
        # Another layout of a sample goes through the same parts again.
        is_new = repr(key) not in self._seen_parts
        if sample.rows is not None:
            self._seen_parts.add(repr(key))
        return expected, is_new

    def _earlier_forward(self, sample: Sample, key: tuple[Any, ...]) -> Forward[OutputKey] | None:
        """Of an earlier sample, from which this one differs only in the upstream gradients."""
        if sample.repeats_forward and sample.rows is not None:
            return self._forwards_of_parts.pop(_name_of_part(sample.rows, key), None)
        if self._latest is None or not sample.repeats_forward:
            return None
        latest_key, latest = self._latest
        return latest.hand_on() if latest_key[1:] == key[1:] and latest.is_of(sample) else None

    def _keep_forward_of_part(self, sample: Sample, expected: OpExpectation) -> None:
        """Other parts come in between, so that takes memory. Only a loop's tape saves enough time to be worth it."""
        if sample.shares_forward and sample.rows is not None and expected.has_long_tape and self._latest is not None:
            self._forwards_of_parts[_name_of_part(sample.rows, self._latest[0])] = expected.hand_on()


def _name_of_part(rows: Rows, key: tuple[Any, ...]) -> str:
    """The same for each upstream gradient. `key` is that of the part's expectation."""
    return repr((rows.cut, rows.indices.tolist(), key[1:]))
