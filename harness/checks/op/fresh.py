"""Runs fresh samples beside one whose statistics are marginal, so that chance alone does not fail a kernel."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from ...inputs.derived import nearby
from ...inputs.sample import Sample
from ...inputs.upstream import upstream_for
from ...oracle.plain import TooLarge
from ...plan.check import OutputKey
from ...plan.execution import Actor
from ...subjects.devices import is_fatal
from ...verdict.statistics import Evidence, evidence_of
from ..common.execute import Context
from ..result.faults import StageError
from .reference import OpExpectation, OpReference
from .states import as_promised
from .subject import OpSubject, Outputs

# A kernel that is always near a limit would otherwise make its check five times as long.
_MOST_SAMPLES = 64
_MOST_KEPT_ELEMENTS = 2**22


@dataclass
class _Run:
    """Of the subject, on one fresh sample. That is quick to make again from its number."""

    number: int
    forward: Outputs
    outputs: Outputs = field(default_factory=dict)  # with the gradients
    on_cpu: Outputs = field(default_factory=dict)
    found: dict[OutputKey, Evidence | None] = field(default_factory=dict)  # for the outputs that have been emulated


class FreshSamples:
    def __init__(self, context: Context, subject: OpSubject, reference: OpReference) -> None:
        self._context, self._subject, self._reference = context, subject, reference
        self._asked_for = 0
        self._sample: Sample | None = None
        self._steps_of: OpExpectation | None = None
        self._differentiable: list[OutputKey] = []  # the outputs that get an upstream gradient
        self._runs: list[_Run] = []
        self._has_no_more = False  # for that sample
        self._has_stopped = False
        self.left_in_doubt: set[OutputKey] = set()  # the outputs that have asked for some since then

    def stop(self) -> None:
        """The check will fail, whatever new ones would show."""
        self._has_stopped = True

    def forget(self) -> None:
        """Frees what was kept for the latest sample's other outputs."""
        self._sample, self._steps_of, self._runs = None, None, []

    def evidence(
        self, sample: Sample, first: OpExpectation, key: OutputKey, keys: Collection[OutputKey], count: int
    ) -> list[Evidence]:
        """For one of the sample's outputs, which are `keys`. Empty unless every fresh sample gave some.

        `first` is the sample's own expectation.
        """
        if self._context.builder.has_failed(key) or (sample.rows is not None and not sample.rows.can_change):
            return []
        if sample.is_drawn_once:
            return []
        if self._has_stopped and not self._has_round_like(sample, key, count):
            self.left_in_doubt.add(key)
            return []
        if sample is not self._sample:
            self._sample, self._runs, self._has_no_more = sample, [], False
            self._steps_of = first if first.replays_at("low") else None
            self._differentiable = list(first.upstream)
        try:
            if len(self._runs) < count and not self._has_no_more:
                self._has_no_more = True
                self._runs += self._round(sample, key, keys, range(len(self._runs), count))
                self._has_no_more = len(self._runs) < count
            for run in self._runs[:count]:
                if key not in run.found:
                    self._judge_another(nearby(sample, run.number), run, key, keys)
        except StageError as error:
            # The subject or the reference may need exactly the values that it was given.
            if is_fatal(error.cause) or isinstance(error.cause, TooLarge):
                raise
            return []
        found = [evidence for run in self._runs[:count] if (evidence := run.found[key])]
        return found if len(found) == count else []

    def _has_round_like(self, sample: Sample, key: OutputKey, count: int) -> bool:
        """Whether so many have been judged already, for another gradient or for another output of the forward."""
        if sample is not self._sample or len(self._runs) < count:
            return False
        return any(other.is_gradient == key.is_gradient for other in self._runs[0].found)

    def _round(self, sample: Sample, key: OutputKey, keys: Collection[OutputKey], numbers: range) -> list[_Run]:
        self._asked_for += len(numbers)
        if self._asked_for > _MOST_SAMPLES:
            return []
        with self._context.log.optional():
            return [self._one(nearby(sample, number), number, key, keys) for number in numbers]
        # A recording lacks them.
        return []

    def _one(self, sample: Sample, number: int, key: OutputKey, keys: Collection[OutputKey]) -> _Run:
        running = self._context.stages.running
        with running(Actor.SUBJECT):
            started = self._subject.start(sample, "fresh")
        run = _Run(number, dict(started.outputs))
        upstream = self._upstream(sample, run) if any(other.is_gradient for other in keys) else {}
        with running(Actor.SUBJECT):
            run.outputs = run.forward | (self._subject.backward(started, upstream) if upstream else {})
        if self._context.check.compares_devices:
            with running(Actor.SUBJECT_ON_CPU):
                on_cpu = self._subject.start_on_cpu(sample)
                run.on_cpu = on_cpu.outputs | (on_cpu.backward(upstream) if upstream else {})
        # The subject's copies and its graph would stay in memory beside the ensemble's.
        del started
        self._judge(sample, run, key, upstream if key.is_gradient else {})
        # A recording holds each run only once.
        if sum(out.numel() for out in run.outputs.values()) > _MOST_KEPT_ELEMENTS and not self._context.log.is_stored:
            return _Run(number, {}, found=run.found)
        return run

    def _judge_another(self, sample: Sample, run: _Run, key: OutputKey, keys: Collection[OutputKey]) -> None:
        """Of that run's outputs. The subject runs again if those were too large to keep."""
        if run.outputs:
            self._judge(sample, run, key, self._upstream(sample, run) if key.is_gradient else {})
        else:
            run.found |= self._one(sample, run.number, key, keys).found

    def _upstream(self, sample: Sample, run: _Run) -> Outputs:
        with self._context.stages.running(Actor.REFERENCE):
            drawn = upstream_for(self._context.check, sample, run.forward)
        return {key: drawn[key] for key in self._differentiable if key in drawn}

    def _judge(self, sample: Sample, run: _Run, key: OutputKey, upstream: Outputs) -> None:
        """With the other outputs whose spreads then cost nothing. Without `upstream`, no backward is emulated.

        The expectation is not kept, since each would take as much memory as the first.
        """
        check, device = self._context.check, self._context.reference_device
        with self._context.stages.running(Actor.REFERENCE):
            expected = OpExpectation(
                check, self._reference, sample, list(run.forward), upstream, device=device, steps_of=self._steps_of
            )
            expected = as_promised(check, expected, run.forward, is_own_reference=self._reference.is_the_subject)
            for other in dict.fromkeys([key, *expected.emulated_with(key)]):
                run.found[other] = None
                if (got := run.outputs.get(other)) is None or not got.is_floating_point():
                    continue
                if (found := evidence_of(got, run.on_cpu.get(other), other, expected)) is not None:
                    run.found[other] = replace(found, size=_size(other, expected))


def _size(key: OutputKey, expected: OpExpectation) -> float:
    """An upstream gradient's own size scales a gradient and its noise alike, so that is left out."""
    size = expected.extent(key).rms
    return size / (expected.upstream_rms or 1.0) if key.is_gradient else size
