"""Calls the subject as training and serving do: again and again, with several calls alive, and for some gradients."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from ....inputs.sample import GIVEN, Sample
from ....plan.check import CaseCheck, OutputKey
from ....plan.execution import Actor
from ....subjects.autotuning import without_tuning
from ....subjects.call_sequence import OWN, without_recompiling
from ....subjects.settings import default_device
from ...common.compare import identical
from ...common.execute import Context
from ...result.faults import Fault
from ..judge import OpJudge
from ..reference import OpExpectation
from ..subject import OpSubject, Outputs
from .base import Judged, OnFewSamples
from .calls import aliases, backwards, stale
from .calls.samples import HALVED, OTHER, RESIZED, Around, Shapes, TrialSamples
from .calls.trial import FIRST, Trial, raised_by

# The slots: sets of inputs, each at addresses of its own.
_SECOND, _THIRD = "second", "third"
# The trial of a caller's sample with more elements than this waits until the check has freed its reference.
_MOST_AT_ONCE = 2**22


class _Wanted(NamedTuple):
    """What a trial needs of a sample that has been judged."""

    sample: Sample  # with its upstream gradients given
    shapes: Shapes  # of its outputs
    trusted: list[OutputKey]
    is_random: bool
    expected: OpExpectation | None


class _Start(NamedTuple):
    """What is kept of a check's first trial, to call it again at the end."""

    samples: Mapping[str, Sample]
    results: Outputs
    trusted: list[OutputKey]


class BetweenCalls(OnFewSamples):
    suits_random_ops = True

    def __init__(self, context: Context, subject: OpSubject, judge: OpJudge) -> None:
        super().__init__(context, subject, judge)
        self._samples = TrialSamples(context.check, context.protocol, judge.reference, subject.module)
        self._start: _Start | None = None
        self._waiting: _Wanted | None = None
        self._has_failed = self._has_frozen = False
        self._cuts = 0  # along how many dimensions the latest trial's sample could be cut
        # The sizes at which each free size was longest, and under None those of the latest row of the sweep.
        self._longest: dict[str | None, Mapping[str, Any]] = {}

    def after(self, judged: Judged) -> None:
        where = judged.drawn.where
        if where.sizes and where.example is None:
            known = self._longest.setdefault(where.focus, where.sizes)
            if where.focus is None or where.sizes[where.focus] > known[where.focus]:
                self._longest[where.focus] = where.sizes
        super().after(judged)
        sample = judged.found.sample
        if sample.cut_inputs and sample.signature.unjudged and not (self._has_frozen or judged.is_random):
            self._has_frozen = True
            with self.context.log.optional(), self._compiling():
                raised_by(lambda: self._call_with_one_weight(judged))

    def _call_with_one_weight(self, judged: Judged) -> None:
        """Of a large sample's smaller call. The trial was of the call at full size, which judges no weight."""
        name = judged.found.sample.signature.gradients[0]
        with self.context.stages.running(Actor.SUBJECT):
            run = self.subject.start(judged.found.sample.with_gradients([name]), "one weight")
            gradients = self.subject.backward(run, judged.upstream)
        for fault in self.newly_wrong(judged, gradients):
            self.context.builder.fail(backwards.ONE_INPUT.fault(fault, input=name))

    def probe(self, judged: Judged) -> None:
        builder = self.context.builder
        # A subject that writes to its inputs has failed for that, and would fail again here for nothing else.
        if self._has_failed or builder.has_fault_of(("mutation", "overwrite")):
            return
        trusted = [key for key in judged.sound if not builder.has_failed(key)]
        if not trusted:
            return
        found = judged.found
        sample = replace(found.sample, upstream=replace(found.sample.upstream, given=judged.upstream), chance=None)
        shapes = {key: out.shape for key, out in found.expected.forward.items()}
        wanted = _Wanted(sample, shapes, trusted, judged.is_random, found.expected)
        if not (isinstance(self.context.check, CaseCheck) or judged.is_within(_MOST_AT_ONCE)):
            self._waiting = wanted._replace(expected=None)
        elif (trial := self._tried(wanted)) and self._start is None and judged.is_small and not trial.is_random:
            self._start = _Start(trial.samples, trial.first, trusted)

    def _tried(self, wanted: _Wanted) -> Trial | None:
        # What is called next depends on the verdicts so far.
        with self.context.log.optional(), self._compiling():
            if (trial := self._begin(wanted)) is not None:
                for fault in self._faults(trial):
                    self._fail(fault, trial, wanted.sample)
            return trial
        return None

    def finish(self) -> None:
        if self._waiting is not None:
            self.context.stages.where = self._waiting.sample.where
            self._tried(self._waiting)
        self._call_first_again()

    def _call_first_again(self) -> None:
        """Now that the subject has met every shape and many values."""
        start, builder = self._start, self.context.builder
        if start is None or self._has_failed or not isinstance(self.context.check, CaseCheck):
            return
        own = start.samples[OWN]
        sizes = [dict(names) for names in self._longest.values() if names != own.names]
        is_suspect = builder.has_fault_of(("accuracy", "nonfinite")) and self._has_many_values(own)
        if not (sizes or is_suspect):
            return
        self.context.stages.where = own.where
        with self.context.log.optional(), self._compiling():
            trial = Trial(self.context, self.subject, self.judge, start.samples, start.trusted)
            trial.first = start.results
            trial.place(FIRST)
            fault = stale.EARLIER_SHAPES.tried(trial, lambda: trial.fault_in(trial.call(FIRST)), sizes=sizes)
            # A cache by address spoils this call too, where the allocator has handed out an old one.
            ignored = None
            if is_suspect and raised_by(trial.begin) is None:
                ignored = stale.ignored_values(trial)
            if fault := ignored or (fault if sizes else None):
                builder.fail(replace(fault, setup={**fault.setup, "values": trial.other, "is_late": True}), own.where)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        check = self.context.check
        has_time = isinstance(check, CaseCheck) and check.depth == "full" and check.backend == "compile"
        with nullcontext() if has_time else without_recompiling(), without_tuning():
            yield

    def _begin(self, wanted: _Wanted) -> Trial | None:
        """A trial that has made its first call. A subject may refuse a smaller sample, and then gets a larger one."""
        context, sample = self.context, wanted.sample
        for cuts in (2, 1, 0):
            self._cuts = cuts
            samples, shapes = self._around(sample, wanted.shapes)
            if not samples:
                continue
            is_whole = samples[OWN] is sample
            expected = wanted.expected if is_whole else None
            trial = Trial(context, self.subject, self.judge, samples, wanted.trusted, expected)
            trial.is_random = wanted.is_random
            has_run = raised_by(trial.begin) is None
            if has_run and all(key in trial.first and trial.first[key].shape == shapes[key] for key in shapes):
                return trial
            if is_whole:
                return None
        if sample.rows is not None:
            context.builder.note("a sample is too large to try what the subject keeps between calls")
        return None

    def _around(self, sample: Sample, shapes: Shapes) -> Around:
        """No samples if drawing them raises."""
        found = [Around({}, {})]

        def make() -> None:
            with self.context.stages.running(Actor.DRAWING), default_device("cpu"):
                found.append(self._samples.around(sample, shapes, self._cuts))

        raised_by(make)
        return found[-1]

    def _faults(self, trial: Trial) -> Iterator[Fault]:
        """One fault of state spoils the calls after it, so those are not made."""
        yield from aliases.aliases_within(trial, FIRST)
        held = trial.outputs(FIRST) | trial.gradients(FIRST)
        is_repeatable = not trial.is_random or self._repeats(trial)
        moved = None
        if has_other := self._call_other(trial):
            moved = stale.new_address(trial, _SECOND, trial.outputs(_SECOND), _THIRD)
            has_other = raised_by(lambda: trial.backward(_THIRD)) is None
            now = trial.outputs(FIRST) | trial.gradients(FIRST)
            if lost := [*aliases.overwritten(trial, held, now)] or [*aliases.kept_buffers(trial, FIRST, _SECOND)]:
                yield from lost
                return
        if not is_repeatable:
            yield from filter(None, [backwards.second_backward(trial, FIRST)])
        elif fault := moved or next(filter(None, self._faults_of_state(trial, has_other)), None):
            yield fault
        elif trial.has_backward:
            yield from backwards.each_input_alone(trial, FIRST)
            yield from backwards.each_output_alone(trial, FIRST)

    def _faults_of_state(self, trial: Trial, has_other: bool) -> Iterator[Fault | None]:
        has_resized = RESIZED in trial.samples
        if has_resized:
            trial.place(_SECOND, RESIZED)
        is_well = has_other and backwards.all_at_once(trial, _THIRD, _SECOND if has_resized else None)
        if has_other and not is_well:
            yield stale.same_storage(trial)
        if has_other and not trial.is_random and not (is_well and self._has_many_values(trial.own)):
            yield stale.ignored_values(trial)
        if has_resized := has_resized and trial.disturb(_SECOND):
            yield stale.other_shape(trial, _SECOND)
        if not is_well:
            yield backwards.second_backward(trial, FIRST)
        if has_other and not is_well:
            yield backwards.interleaved(trial, RESIZED if has_resized else trial.other)
        if trial.has_backward and not self.context.check.traits.framework:
            yield backwards.checkpointed(trial, FIRST)

    def _has_many_values(self, sample: Sample) -> bool:
        """Whether the check goes on to other values in these shapes, and so fails a subject that ignores them."""
        check = self.context.check
        if not isinstance(check, CaseCheck) or sample.where.values in (None, GIVEN):
            return False
        chosen = [check.case.values, *(spec.values for spec in check.case.inputs.values())]
        return all(suites is None or len(suites) > 1 for suites in chosen)

    def _call_other(self, trial: Trial) -> bool:
        """Says whether the subject takes any other values."""
        for values in (OTHER, HALVED):
            if values in trial.samples:
                trial.other = values
                trial.place(_SECOND, values)
                if raised_by(lambda: trial.forward(_SECOND)) is None:
                    return True
        return False

    def _repeats(self, trial: Trial) -> bool:
        """Whether a random subject draws from nothing but the global generators."""
        again: Outputs = {}
        trial.place(_SECOND)
        raised_by(lambda: again.update(trial.call(_SECOND)))
        return all(key in again and identical(first, again[key]) for key, first in trial.first.items())

    def _fail(self, fault: Fault, trial: Trial, original: Sample) -> None:
        self._has_failed = True
        setup = {**fault.setup, "values": trial.other, "random": trial.is_random, "cuts": self._cuts}
        shapes = {name: list(tensor.shape) for name, tensor in trial.own.tensors.items()}
        whole = original.tensors if original.rows is None else original.rows.whole
        if cut := [f"{name} of shape {shape}" for name, shape in shapes.items() if shape != list(whole[name].shape)]:
            fault = replace(fault, hint=f"this was found on a part of the sample, with {' and '.join(cut)}")
        self.context.builder.fail(replace(fault, setup=setup), original.where)
