"""The check of an op or a module: draw a sample, run the subject, ask the oracle, judge, and probe."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from ...errors import CaseError, Problem, show
from ...inputs.derived import large_alone, scaled_within
from ...inputs.sample import Sample, Where
from ...oracle.plain import TooLarge
from ...plan.execution import Actor
from ...results.opening import TOO_LARGE
from ...spec import grid, vocabulary
from ...subjects.devices import is_fatal
from ...subjects.settings import default_device
from ..common.execute import Context
from ..common.reference_device import NeedsRoom, OffDevice
from ..result.faults import EDGE_HINT, Fault, StageError, StartAgain
from . import second_upstream, underflow
from .all_rows import AllRows
from .cache import ReferenceCache
from .calling import Op
from .costs import Costs
from .judge import NearlyClear, OpJudge
from .memory import Footprints, refusal
from .one_sample import OnlyOneSize, SampleCheck
from .overflow import Overflow
from .parts import Rowless, Splitter
from .probes import PROBES
from .probes.base import Judged, Probe
from .reference import OpReference
from .row_plans import Unaffordable
from .rowless import RowlessCheck
from .smaller_call import IF_ONE_SIZE, shapes_in
from .subject import OpSubject, Outputs
from .undifferentiable import Undifferentiable

# How autograd refuses a write to an input that the case has not listed in `mutates`.
_WRITE_TO_INPUT = "leaf Variable that requires grad is being used in an in-place"
_IF_ROWS_MEET = "if rows affect each other in a large batch, raise the limit on memory until all are judged together"
# Of a device's free memory. Other workers' subjects need some too.
_SHARE_OF_A_WORKER = 0.5


class _Outcome(NamedTuple):
    """What is kept of a part once it is judged."""

    part: Sample
    forward: Outputs  # the reference's, if the part is the whole sample
    overflow: Overflow | None
    stray_row: int | None = None  # one that no part holds, in which the subject is not finite


class OpCheck:
    def __init__(
        self, context: Context, op: Op, subject: OpSubject | None = None, cache: ReferenceCache | None = None
    ) -> None:
        self._context, self._op = context, op
        self._check, self._builder, self._running = context.check, context.builder, context.stages.running
        if op.reference_backend != "eager" and context.reference_device != "cpu":
            raise OffDevice("only a reference in torch can run")
        self.subject = subject or OpSubject(context, op)
        with self._running(Actor.REFERENCE):
            self.reference = OpReference(op)
        self._judge = OpJudge(context, self.subject, self.reference)
        self._probes: list[Probe] = []
        if not self._check.compares_devices:
            self._probes = [PROBES[name](context, self.subject, self._judge) for name in context.protocol.probes]
        self._sample_check = SampleCheck(context, self.subject, self.reference, self._judge, cache)
        self._splitter = self._new_splitter(cache.footprints if cache else None)
        self._undifferentiable = Undifferentiable(context, self.subject, self.reference)
        self._fewest_rows: tuple[float, str] | None = None  # their share of all rows, and the note on them
        self._spares_second_upstream = False
        self._with_loss_scale: Sample | None = None  # the first sample that needs one
        self._all_rows = AllRows(context, self.subject, self.reference)
        self._has_autodiff = self._check.traits.gradients and vocabulary.traits(op.reference_backend).gradients
        if self._check.settings.backward and not self._has_autodiff:
            self._builder.note("NumPy has no autodiff, so no gradient was checked")

    def _new_splitter(self, footprints: Footprints | None = None) -> Splitter:
        context = self._context
        share = 1.0 if context.how.worker is None else _SHARE_OF_A_WORKER
        is_recorded = context.how.recorded is not None
        costs = Costs(self._check, self.reference, context.protocol.max_memory, footprints, is_recorded=is_recorded)
        return Splitter(costs, context.reference_device, share)

    def run(self, samples: Iterable[Sample]) -> None:
        remaining = iter(samples)
        try:
            while (sample := self._draw(remaining)) is not None:
                self.run_sample(sample)
            self._run_with_loss_scale()
        finally:
            if self._fewest_rows is not None:
                self._builder.note(self._fewest_rows[1])
        self._sample_check.forget()
        self._all_rows.finish()
        for probe in self._probes:
            probe.finish()
        self._builder.judge_biases()
        self._builder.judge_pools()

    def _run_with_loss_scale(self) -> None:
        if self._with_loss_scale is None or self._builder.will_fail or not self._builder.has_vague_gradient:
            return
        with self._context.log.optional():
            self.run_sample(self._with_loss_scale)
            self._builder.note(underflow.JUDGED_AGAIN)
            self._builder.hint(underflow.IF_STORED_EARLY)

    def _draw(self, remaining: Iterator[Sample]) -> Sample | None:
        self._context.stages.where = Where()
        with self._running(Actor.DRAWING):
            return next(remaining, None)

    def run_sample(self, drawn: Sample) -> Outputs | None:
        """The reference's forward outputs, or None after an exception that has a meaning. Any other is raised."""
        try:
            return self._run_sample(
                self._undifferentiable.left_out(drawn) if self._has_autodiff else drawn.forward_only()
            )
        except StartAgain as why:
            self._builder.leave_out(str(why))
        # Its plans were made for the old outputs and gradients.
        self._splitter = self._new_splitter()
        self._all_rows = AllRows(self._context, self.subject, self.reference)
        return self.run_sample(drawn)

    def _run_sample(self, sample: Sample) -> Outputs | None:
        if sample.repeats_forward and self._spares_second_upstream:
            return None
        if (parts := self._parts(sample)) is None:
            return None
        self._context.begin(sample.where)
        try:
            return self._run_parts(sample, parts)
        except StageError as error:
            if not isinstance(error.cause, TooLarge):
                raise
            is_suspect = not isinstance(error.cause, NearlyClear)
        # It did not clearly pass, and the whole ensemble needs more room.
        self._sample_check.forget()
        parts = self._parts(sample, with_ensemble=True)
        if isinstance(parts, Rowless) and is_suspect:
            self._builder.cannot_pass("it did not clearly pass at full size; raise the limit on memory")
        return None if parts is None else self._run_parts(sample, parts)

    def _parts(self, sample: Sample, *, with_ensemble: bool = False) -> Iterator[Sample] | Rowless | None:
        """None for a sample that the harness has chosen, and cannot afford."""
        where = self._context.stages.where = sample.where
        is_on_device = self._context.reference_device != "cpu"
        actor = Actor.REFERENCE if self._op.has_reference or is_on_device else Actor.SUBJECT
        is_optional = where.focus is not None or (where.example is None and not where.typical)
        is_optional = is_optional and self._builder.has_outputs and not with_ensemble
        # A recording would have to store all of a sample that has no rows.
        needs_rows = is_optional or not where.typical or self._context.how.may_take_more or self._context.log.is_stored
        split = self._splitter.parts if needs_rows else self._splitter.parts_or_rowless
        with self._running(actor), default_device("cpu"):
            try:
                return split(sample, with_ensemble=with_ensemble)
            except Unaffordable as error:
                if self._context.how.may_take_more:
                    raise NeedsRoom from None
                if not all(tensor.is_cpu for tensor in sample.tensors.values()):
                    # The search for rows takes any exception, and so any that the device causes, for a no.
                    raise OffDevice("no rows of a large sample could be judged") from None
                why = refusal(self._check, self._context.protocol.max_memory, str(error), error.needed)
        if is_optional:
            self._builder.note(f"some samples were left out: one {why}")
            return None
        if with_ensemble:
            why = f"did not clearly pass, so the subject may be wrong, and a closer look {why}"
        at = f" at {show(dict(where.sizes))}" if where.sizes else ""
        with self._running(Actor.HARNESS):
            raise CaseError([Problem(f"a sample{at} {why}", ("inputs",))])

    def _run_parts(self, sample: Sample, parts: Iterator[Sample] | Rowless) -> Outputs | None:
        """A sample that fits in memory is its own only part."""
        try:
            self._all_rows.begin()
            if isinstance(parts, Rowless):
                judge = partial(self._judged, parts.sample)
                RowlessCheck(self._context, self.subject, self.reference, judge, self._sample_check.forget).run(parts)
                return None
            outcomes = []
            for part in parts:
                outcomes += self._run_smaller_call(sample, part) if part.cut_inputs else [self._run_part(sample, part)]
            self._note_rows(outcomes[0].part)
            stray = next((outcome for outcome in outcomes if outcome.stray_row is not None), None)
            if stray is not None and stray.stray_row is not None and sample.where.typical:
                outcomes += self._run_more_rows(sample, stray.part, [stray.stray_row])
            if self._all_rows.is_due:
                self._sample_check.forget()
                self._all_rows.compare(sample, partial(self._run_more_rows, sample, outcomes[0].part))
            self._run_scaled_down(sample, [outcome.overflow for outcome in outcomes if outcome.overflow is not None])
            return outcomes[0].forward
        except StageError as error:
            if isinstance(error.cause, TooLarge | CaseError):
                raise
            self._undifferentiable.look_into(error, sample)
            if error.actor is Actor.SUBJECT and _WRITE_TO_INPUT in str(error.cause):
                detail = "the op writes to an input that is not listed in mutates or scratch"
                self._builder.fail(Fault("mutation", detail=detail))
            elif not self._builder.accepts(error):
                self._builder.hint(*self._hints_after(error, sample))
                raise
        return None

    def _run_more_rows(self, sample: Sample, like: Sample, rows: list[int]) -> list[_Outcome]:
        try:
            with self._running(Actor.REFERENCE), default_device("cpu"):
                parts = self._splitter.around(sample, like, rows)
        except StageError as error:
            if not isinstance(error.cause, Unaffordable):
                raise
            self._builder.cannot_pass(f"row {rows[0]} looks wrong, and cannot be judged; raise the limit on memory")
            return []
        return [self._run_part(sample, part) for part in parts]

    def _run_scaled_down(self, sample: Sample, overflows: list[Overflow]) -> None:
        """In place of a sample that overflows in eager torch too."""
        if not (limits := [overflow.safe_within for overflow in overflows if overflow.safe_within is not None]):
            return
        self._builder.overflows(min(limits))
        with self._context.log.optional():
            self.run_sample(scaled_within(sample, min(limits)))
        for name in overflows[0].alone:
            with self._context.log.optional():
                # The gradient of a saturated softmax may be huge or zero by chance, so eager torch cannot vouch for it.
                self.run_sample(large_alone(sample, name).forward_only())

    def _note_rows(self, part: Sample) -> None:
        """Another layout or a closer look leaves room for fewer rows. The fewest are noted."""
        if (rows := part.rows) is None:
            return
        self._builder.hint(_IF_ROWS_MEET)
        share = len(rows.chosen) / rows.cut.length
        if self._fewest_rows is None or share < self._fewest_rows[0]:
            self._fewest_rows = share, rows.note()

    def _run_smaller_call(self, sample: Sample, part: Sample) -> list[_Outcome]:
        """Nothing if the subject is not meant for that size, or if a recording lacks the call for that reason."""
        names = ", ".join(f"grad.{name}" for name in part.signature.gradients)
        shapes = shapes_in(part)
        note = f"{TOO_LARGE} the reference, so {names} came from a smaller call, with {shapes}"
        try:
            with self._context.log.optional():
                outcome = self._run_part(sample, part)
                self._builder.note(note)
                self._builder.hint(IF_ONE_SIZE)
                return [outcome]
        except OnlyOneSize:
            how = "gave wrong outputs"
        except StageError as error:
            if not error.actor.is_subject or is_fatal(error.cause):
                raise
            self._undifferentiable.look_into(error, part)
            how = f"raised {error.summary}"
        else:
            return []
        self._builder.note(f"the subject may be meant for only one size: in a call with {shapes}, it {how}")
        return []

    def _judged(self, sample: Sample, part: Sample) -> Judged:
        judged = self._sample_check.run(part)
        self._all_rows.saw(sample, judged)
        for probe in self._probes:
            if probe.suits_random_ops or not judged.is_random:
                probe.after(judged)
        if self._with_loss_scale is None and sample.where.ordinary:
            with self._running(Actor.REFERENCE):
                self._with_loss_scale = underflow.with_loss_scale(sample, judged.found.expected)
        if sample.shares_forward:
            self._spares_second_upstream = second_upstream.is_needless(self._context, self.subject, sample, judged)
        return judged

    def _run_part(self, sample: Sample, part: Sample) -> _Outcome:
        judged = self._judged(sample, part)
        if part.rows is None:
            return _Outcome(part, judged.found.expected.forward, judged.overflow)
        is_stray = judged.nonfinite_row is not None and judged.nonfinite_row not in part.rows.chosen
        return _Outcome(part, {}, judged.overflow, judged.nonfinite_row if is_stray else None)

    def _hints_after(self, error: StageError, sample: Sample) -> Iterator[str]:
        if error.actor is Actor.REFERENCE and not self._op.has_reference:
            yield "the reference is the op itself in float64; if the op cannot run so, give a reference"
        if error.actor is Actor.REFERENCE and self._op.has_reference and self._check.traits.framework:
            yield "a reference is written in torch, whatever the backend of the subject is"
        if error.actor is Actor.SUBJECT_ON_CPU:
            yield f"if the op has no CPU kernel, write devices: [{self._check.device}]"
        if any(sample.names[name] < grid.SHORT for name in sample.where.free):
            yield "if the op is not meant for this size, limit it, as in sweep: {N: {min: 3}}, or use where"
        if sample.where.edge:
            yield EDGE_HINT
        if not sample.where.is_contiguous:
            yield "if the op is not meant for this layout, write layouts: [contiguous]"
