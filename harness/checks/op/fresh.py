"""Runs fresh samples beside one whose statistics are marginal, so that chance alone does not fail a kernel."""

from collections.abc import Collection

from ...inputs.derived import nearby
from ...inputs.sample import Sample
from ...inputs.upstream import upstream_for
from ...oracle.plain import TooLarge
from ...plan.check import OutputKey
from ...plan.execution import Actor
from ...subjects.devices import is_fatal
from ...verdict.statistics import FRESH_SAMPLES, Evidence, evidence_of
from ..common.execute import Context
from ..result.faults import StageError
from .reference import OpExpectation, OpReference
from .subject import OpSubject

# A kernel that is always near a limit would otherwise make its check five times as long.
_MOST_ROUNDS = 16


class FreshSamples:
    def __init__(self, context: Context, subject: OpSubject, reference: OpReference) -> None:
        self._context, self._subject, self._reference = context, subject, reference
        self._rounds = 0
        self._sample: Sample | None = None
        self._found: list[dict[OutputKey, Evidence]] = []

    def evidence(self, sample: Sample, key: OutputKey, keys: Collection[OutputKey]) -> list[Evidence]:
        """For one of the sample's outputs, which are `keys`. Empty unless every fresh sample gave some."""
        if self._context.builder.has_failed(key) or (sample.rows is not None and not sample.rows.can_change):
            return []
        if sample is not self._sample:
            self._sample, self._found = sample, self._round(sample, keys)
        found = [one[key] for one in self._found if key in one]
        return found if len(found) == FRESH_SAMPLES else []

    def _round(self, sample: Sample, keys: Collection[OutputKey]) -> list[dict[OutputKey, Evidence]]:
        self._rounds += 1
        if self._rounds > _MOST_ROUNDS:
            return []
        try:
            with self._context.log.optional():
                return [self._one(nearby(sample, number), keys) for number in range(FRESH_SAMPLES)]
        except StageError as error:
            # The subject or the reference may need exactly the values that it was given.
            if is_fatal(error.cause) or isinstance(error.cause, TooLarge):
                raise
        return []

    def _one(self, sample: Sample, keys: Collection[OutputKey]) -> dict[OutputKey, Evidence]:
        check, running = self._context.check, self._context.stages.running
        with running(Actor.SUBJECT):
            run = self._subject.start(sample, "fresh")
        outputs = dict(run.outputs)
        with running(Actor.REFERENCE):
            upstream, device = upstream_for(check, sample, outputs), self._context.reference_device
            expected = OpExpectation(check, self._reference, sample, list(outputs), upstream, device=device)
        has_backward = any(key.is_gradient for key in keys)
        with running(Actor.SUBJECT):
            outputs |= self._subject.backward(run, expected.upstream) if has_backward else {}
        on_cpu = {}
        if check.compares_devices:
            with running(Actor.SUBJECT_ON_CPU):
                cpu_run = self._subject.start_on_cpu(sample)
                on_cpu = cpu_run.outputs | (cpu_run.backward(expected.upstream) if has_backward else {})
        found = {}
        with running(Actor.REFERENCE):
            for key in keys:
                is_float = outputs[key].is_floating_point()
                if is_float and (evidence := evidence_of(outputs[key], on_cpu.get(key), key, expected)):
                    found[key] = evidence
        return found
