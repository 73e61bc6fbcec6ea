"""The check of an op or a module: draw a sample, run the subject, ask the oracle, judge, and probe."""

from collections.abc import Iterable, Iterator, Sequence

from ...inputs.derived import scaled_within
from ...inputs.sample import Sample, Where
from ...inputs.upstream import takes_upstream, upstream_for
from ...plan.check import GRADIENTS, OutputKey
from ...plan.execution import Actor
from ...spec import grid, vocabulary
from ..common.execute import Context
from ..result.faults import Fault, StageError
from .calling import Op
from .judge import Comparand, OpJudge
from .probes import PROBES
from .probes.base import Judged, Probe
from .reference import OpExpectation, OpReference, ReferenceCache
from .subject import OpSubject, Outputs, SubjectRun, gradient_keys

# How autograd refuses a write to an input that the case has not listed in `mutates`.
_WRITE_TO_INPUT = "leaf Variable that requires grad is being used in an in-place"


class OpCheck:
    def __init__(
        self, context: Context, op: Op, subject: OpSubject | None = None, cache: ReferenceCache | None = None
    ) -> None:
        self._context, self._op, self._cache = context, op, cache
        self._check, self._builder, self._running = context.check, context.builder, context.stages.running
        self.subject = subject or OpSubject(context, op)
        with self._running(Actor.REFERENCE):
            self.reference = OpReference(op)
        self._judge = OpJudge(context, self.subject, self.reference)
        self._probes: list[Probe] = []
        if not self._check.compares_devices:
            self._probes = [PROBES[name](context, self.subject, self._judge) for name in context.protocol.probes]
        self._latest: tuple[object, OpExpectation] | None = None
        self._has_autodiff = self._check.traits.gradients and vocabulary.traits(op.reference_backend).gradients
        if self._check.settings.backward and not self._has_autodiff:
            self._builder.note("NumPy has no autodiff, so no gradient was checked")

    def run(self, samples: Iterable[Sample]) -> None:
        remaining = iter(samples)
        while (sample := self._draw(remaining)) is not None:
            self.run_sample(sample)
        self._builder.judge_biases()
        self._builder.judge_pools()

    def _draw(self, remaining: Iterator[Sample]) -> Sample | None:
        self._context.stages.where = Where()
        with self._running(Actor.DRAWING):
            return next(remaining, None)

    def run_sample(self, sample: Sample) -> Outputs | None:
        """The reference's forward outputs, or None after an exception that has a meaning. Any other is raised."""
        self._context.begin(sample.where)
        try:
            judged = self._run_and_judge(sample if self._has_autodiff else sample.forward_only())
            for probe in self._probes:
                probe.after(judged)
            if judged.overflow is not None:
                self._builder.overflows(judged.overflow.safe_within)
                with self._context.log.optional():
                    self.run_sample(scaled_within(sample, judged.overflow.safe_within))
            return _forward(judged.found.expected)
        except StageError as error:
            if error.actor is Actor.SUBJECT and _WRITE_TO_INPUT in str(error.cause):
                self._builder.fail(Fault("mutation", detail="the op writes to an input that is not listed in mutates"))
            elif not self._builder.accepts(error):
                self._builder.hint(*self._hints_after(error, sample))
                raise
        return None

    def _run_and_judge(self, drawn: Sample) -> Judged:
        sample = drawn.forward_only() if drawn.special else drawn
        with self._running(Actor.SUBJECT):
            run = self.subject.start(sample)
        cpu_run = None
        if self._check.compares_devices:
            with self._running(Actor.SUBJECT_ON_CPU):
                cpu_run = self.subject.start_on_cpu(sample)
        with self._running(Actor.REFERENCE):
            expected, is_new = self._expectation(sample, run.outputs)
            self._require_gradients(sample, run, expected)
        on_cpu = None if cpu_run is None else dict(cpu_run.outputs)
        found = Comparand(sample, expected, is_new, dict(run.outputs), on_cpu)
        forward = list(_forward(expected))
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
        with self._running(Actor.SUBJECT):
            damage = run.damage()
        for fault in damage:
            self._builder.fail(fault)
        overflow = self._judge.judge(found, sound)
        sound = [key for key in sound if overflow is None or key not in overflow.outputs]
        return Judged(drawn, found, sound, upstream, overflow)

    def _backward(self, found: Comparand, run: SubjectRun, cpu_run: SubjectRun | None) -> None:
        with self._running(Actor.SUBJECT):
            found.outputs.update(self.subject.backward(run, found.expected.upstream))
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
        """The expectation, and whether the sample before this one had another."""
        key = (sample.identity, sample.where.within, [(name, out.shape, out.dtype) for name, out in outputs.items()])
        if self._latest is not None and self._latest[0] == key:
            return self._latest[1], False
        # The old one goes first, so that two are never in memory together.
        self._latest = None
        self._judge.forget(keep_forward=sample.repeats_forward)
        expected = None if self._cache is None else self._cache.find(key, sample)
        if expected is None:
            upstream = upstream_for(self._check, sample, outputs)
            expected = OpExpectation(self._check, self.reference, sample, list(outputs), upstream, rough=True)
            if self._cache is not None:
                self._cache.keep(key, sample, expected)
        self._latest = key, expected
        return expected, True

    def _require_gradients(self, sample: Sample, run: SubjectRun, expected: OpExpectation) -> None:
        floats, differentiable = takes_upstream(self._check, run.outputs), run.differentiable()
        is_alike = all(
            key in expected.outputs and expected.outputs[key].shape == run.outputs[key].shape for key in floats
        )
        if sample.signature.gradients and floats and is_alike and not expected.upstream:
            if any(key in differentiable for key in floats):
                raise ValueError(
                    "it has no gradient, though the subject has; write it in torch, or set backward: false"
                )
            self._builder.note("neither the subject nor the reference has a gradient, so none was checked")
        for key in expected.upstream:
            if key not in differentiable:
                fix = f"outputs: {{{key}: {{grad: false}}}}" if differentiable else "backward: false"
                self._builder.hint(
                    f"the subject's {key} has no gradient, which counts as zeros; if intended, write {fix}"
                )

    def _hints_after(self, error: StageError, sample: Sample) -> Iterator[str]:
        if error.actor is Actor.REFERENCE and not self._op.has_reference:
            yield "the reference is the op itself in float64; if the op cannot run so, give a reference"
        if error.actor is Actor.REFERENCE and self._op.has_reference and self._check.traits.framework:
            yield "a reference is written in torch, whatever the backend of the subject is"
        if error.actor is Actor.SUBJECT_ON_CPU:
            yield f"if the op has no CPU kernel, write devices: [{self._check.device}]"
        if any(sample.names[name] < grid.SHORT for name in sample.where.free):
            yield "if the op is not meant for this size, limit it, as in sweep: {N: {min: 3}}, or use where"
        if not sample.where.is_contiguous:
            yield "if the op is not meant for this layout, write layouts: [contiguous]"


def _forward(expected: OpExpectation) -> Outputs:
    return {key: out for key, out in expected.outputs.items() if not key.is_gradient}
