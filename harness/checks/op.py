"""The check of an op or a module: every sample through the subject and the reference, and each output judged."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..backends.op_run import OpRun
from ..inputs.sample import Sample
from ..inputs.schedule import Schedule
from ..inputs.upstream import takes_upstream, upstream_for
from ..oracle.formats import torch_dtype
from ..oracle.records import Verdict
from ..plan import is_within
from ..spec import grid, vocabulary
from . import compare, examples, hints, repeats
from .context import Context
from .ends import check_ends
from .indices import judge_indices
from .memo import Memo
from .op_reference import OpExpectation, OpReference, work_at
from .op_subject import OpSubject
from .shelf import Shelf
from .stages import StageError

# How autograd and torch refuse a write to an input that the case has not listed in `mutates`.
_WRITE_TO_INPUT = re.compile(r"leaf Variable that requires grad is being used in an in-place")


class OpCheck:
    def __init__(self, context: Context, subject: OpSubject | None = None) -> None:
        check, self._tally, self._stages = context.check, context.tally, context.stages
        self._check, self._dtype, self._control = check, torch_dtype(check.dtype), context.control
        self._context = context
        self.subject = subject or OpSubject(context)
        with self._stages.running("subject"):
            self.subject.load()
        with self._stages.running("reference"):
            self._reference = OpReference(check)
        self._latest: tuple[Any, OpExpectation] | None = None
        self._shelf: Shelf | None = None
        self._memo = Memo()
        self._repeated: list[Mapping[str, Any]] = []
        self._has_autodiff = all(vocabulary.traits(name).gradients for name in (check.backend, check.reference_backend))
        if check.case.backward and not self._has_autodiff:
            self._tally.note("NumPy has no autodiff, so no gradient was checked")
        if check.case.reference is None and check.subject == check.reference and not check.overrides.args:
            self._tally.is_own_reference()

    def run(self, shelf: Shelf | None = None) -> None:
        """The case's own samples, then its examples."""
        check, case = self._check, self._check.case
        schedule = Schedule(check, self._module_at, self._work_at)
        self._shelf = shelf and shelf.open_for(check)
        self.run_samples(schedule.samples())
        self._shelf = None
        for index in range(len(case.examples)):
            self._example(schedule, index)
        self._tally.require_declared_outputs()

    def run_samples(self, samples: Iterable[Sample]) -> None:
        remaining = iter(samples)
        while True:
            with self._stages.running("drawing of the inputs"):
                if (sample := next(remaining, None)) is None:
                    break
            self._guarded(sample)
            self._stages.at({})
        compare.judge_biases(self._tally)
        compare.judge_pools(self._tally)

    def _module_at(self, names: Mapping[str, Any]) -> torch.nn.Module | None:
        self._stages.at({"sizes": names})
        with self._stages.running("subject"):
            return self.subject.module(names)

    def _work_at(self, point: grid.Point) -> tuple[int, bool]:
        self._stages.at({"sizes": point.names})
        with self._stages.running("reference" if self._check.case.reference else "subject"):
            return work_at(self._check, self._reference, self.subject.module, point)

    def _begin(self, sample: Sample) -> None:
        self._stages.at(sample.where.coordinates)
        self._tally.begin(sample.where)

    def _guarded(self, sample: Sample) -> None:
        """Runs a sample. An exception ends the check, unless it has a meaning of its own."""
        tally = self._tally
        self._begin(sample)
        try:
            self._sample(replace(sample, gradients=()) if sample.special or not self._has_autodiff else sample)
            if sample.special and self._has_autodiff and self._latest and self._check.comparison == "precision":
                check_ends(self._context, self.subject, sample, self._latest[1])
        except StageError as error:
            if error.who == "subject" and _WRITE_TO_INPUT.search(str(error.cause)):
                tally.fail("mutation", None, detail="the op writes to an input that is not listed in mutates")
            elif not tally.accepts(error):
                hints.after_exception(tally, error, sample)
                raise

    def _expectation(self, sample: Sample, outputs: Mapping[str, Tensor]) -> tuple[OpExpectation, bool]:
        """The expectation, and whether these values are new."""
        key = (sample.identity, [(name, out.shape, out.dtype) for name, out in outputs.items()])
        if self._latest is not None and self._latest[0] == key:
            return self._latest[1], False
        self._latest = None
        self._memo.turn_to(None, same_forward=sample.repeats_forward)
        if (expected := None if self._shelf is None else self._shelf.find(key, sample)) is None:
            upstream = upstream_for(self._check, sample, outputs)
            expected = OpExpectation(self._check, self._reference, sample, outputs, upstream)
            if self._shelf is not None:
                self._shelf.keep(key, sample, expected)
        self._latest = key, expected
        return expected, True

    def _sample(self, sample: Sample) -> None:
        check, running = self._check, self._stages.running
        starts = {"subject": self.subject.start, "subject on cpu": self.subject.start_on_cpu}
        runs, results = {}, {}
        for who in list(starts)[: 2 if check.comparison == "device" else 1]:
            with running(who):
                runs[who] = starts[who](sample)
                results[who] = runs[who].outputs()
        with running("reference"):
            expected, is_new = self._expectation(sample, results["subject"])
            self._require_gradients(sample, results["subject"], runs["subject"].differentiable(), expected)
        forward = [name for name in expected.outputs if not is_within(name, "grad")]
        names = dict.fromkeys([*forward, *results["subject"]])
        sound = [name for name in names if self._sound(sample, name, results, expected)]
        # Gradients mean nothing once an output is malformed.
        upstream = expected.upstream if len(sound) == len(forward) else {}
        try:
            for who, run in runs.items() if upstream else ():
                with running(who):
                    results[who] |= self.subject.backward(run, upstream)
        except StageError:
            # A wrong forward is worth knowing even if the backward raises. Half a check must not pass, though.
            self._judge(sample, [self._observed(name, results) for name in sound], expected, is_new)
            raise
        gradients = [f"grad.{name}" for name in sample.gradients] if upstream else []
        sound += [name for name in gradients if self._sound(sample, name, results, expected)]
        self._find_damage(runs["subject"])
        self._judge(sample, [self._observed(name, results) for name in sound], expected, is_new)
        if self._is_due_for_repeat(sample):
            self._repeat(sample, {name: results["subject"][name] for name in sound}, upstream, expected)

    def _find_damage(self, run: OpRun) -> None:
        with self._stages.running("subject"):
            damage = run.damage()
        for kind, name, detail in damage:
            self._tally.fail(kind, name, detail=detail)

    def _is_due_for_repeat(self, sample: Sample) -> bool:
        """Once for each size and layout: a race depends on those, and hardly on the values."""
        place = {key: value for key, value in sample.where.coordinates.items() if key not in ("values", "part")}
        if self._check.comparison != "precision" or self._check.stochastic or place in self._repeated[-64:]:
            return False
        self._repeated.append(place)
        return True

    def _repeat(
        self, sample: Sample, first: Mapping[str, Tensor], upstream: Mapping[str, Tensor], expected: OpExpectation
    ) -> None:
        """Runs the sample again. What differs is judged too, so that a race does not pass by its better run."""
        with self._stages.running("subject"):
            run = self.subject.start(sample, "again", junk=1 if len(self._repeated) % 2 else -1)
            results = {"subject": run.outputs()}
            is_alike = all(name in results["subject"] for name in upstream) and all(
                results["subject"][name].shape == gradient.shape for name, gradient in upstream.items()
            )
            results["subject"] |= self.subject.backward(run, upstream) if upstream and is_alike else {}
        self._find_damage(run)
        for name in repeats.differing(self._tally, first, results["subject"]):
            if self._sound(sample, name, results, expected):
                with self._stages.running("reference"):
                    seen = self._observed(name, results)
                    compare.record(self._tally, seen, expected, self._assess(sample, seen, expected, is_new=False))

    def _judge(self, sample: Sample, seen: list[compare.Observed], expected: OpExpectation, is_new: bool) -> None:
        self._memo.turn_to(expected, same_forward=sample.repeats_forward)
        passed = {output.name: verdict for output in seen if (verdict := self._memo.recall(output))}
        with self._stages.running("reference"):
            verdicts = [passed.get(output.name) or self._assess(sample, output, expected, is_new) for output in seen]
        wants_control = self._control and (is_new or any(verdict.misses for verdict in verdicts))
        control = self._run_control(sample, expected) if wants_control else {}
        with self._stages.running("reference"):
            for output, verdict in zip(seen, verdicts, strict=True):
                own = None if is_new and output.name in passed else control.get(output.name)
                compare.record(self._tally, replace(output, control=own), expected, verdict)
                self._memo.note(output, verdict)
        self._tally.note(*expected.findings.notes)

    def _require_gradients(
        self, sample: Sample, outputs: Mapping[str, Tensor], differentiable: list[str], expected: OpExpectation
    ) -> None:
        floats = takes_upstream(self._check, outputs)
        shaped = [n for n in floats if n in expected.outputs and expected.outputs[n].shape == outputs[n].shape]
        if sample.gradients and shaped and shaped == floats and not expected.upstream:
            if any(name in differentiable for name in floats):
                raise ValueError(
                    "it has no gradient, though the subject has; write it in torch, or set backward: false"
                )
            self._tally.note("neither the subject nor the reference has a gradient, so none was checked")
        for name in expected.upstream:
            if name not in differentiable:
                fix = f"outputs: {{{name}: {{grad: false}}}}" if differentiable else "backward: false"
                self._tally.hint(
                    f"the subject's {name} has no gradient, which counts as zeros; if intended, write {fix}"
                )

    def _observed(self, name: str, results: Mapping[str, Mapping[str, Tensor]]) -> compare.Observed:
        return compare.Observed(name, name, results["subject"][name], results.get("subject on cpu", {}).get(name))

    def _sound(
        self, sample: Sample, name: str, results: Mapping[str, Mapping[str, Tensor]], expected: OpExpectation
    ) -> bool:
        """Whether the output exists on every side, with the right dtype and shape."""
        sides: dict[str, Mapping[str, Tensor]] = {**results, "reference": expected.outputs}
        if lacking := [who for who, outputs in sides.items() if name not in outputs]:
            compare.mark_outside(self._tally, name)
            detail = f"the {lacking[0]} has no output {name}; it has {', '.join(list(sides[lacking[0]])[:8]) or 'none'}"
            self._tally.fail("shape", name, detail=detail)
            return False
        inputs = [tensor.dtype for tensor in sample.tensors.values() if tensor.is_floating_point()]
        inputs += [torch.float32] * (self._check.backend == "autocast")
        dtypes = dict.fromkeys([self._dtype, *inputs] if inputs else [])
        return compare.well_formed(self._tally, self._observed(name, results), expected.outputs[name], dtypes)

    def _assess(self, sample: Sample, seen: compare.Observed, expected: OpExpectation, is_new: bool) -> Verdict:
        settings = self._check.output(seen.name)
        if settings.indexes is None:
            bias = is_new and sample.where.typical and (is_within(seen.name, "grad") or not sample.repeats_forward)
            return compare.assess(self._tally, seen, expected, bias=bias)
        dim = (
            expected.findings.selected_dim
            if settings.dim is None
            else grid.size_of(settings.dim, sample.names, signed=True)
        )
        want = expected.outputs[seen.name] if seen.on_cpu is None else seen.on_cpu
        source = sample.tensors[settings.indexes]
        return judge_indices(seen.got, want, source, -1 if dim is None and want.numel() > 1 else dim)

    def _run_control(self, sample: Sample, expected: OpExpectation) -> dict[str, Tensor]:
        try:
            with self._stages.running("fp32 control"):
                run = self.subject.start_control(sample)
                return run.outputs() | (self.subject.backward(run, expected.upstream) if expected.upstream else {})
        except StageError as error:
            if sample.where.coordinates.get("layout", "contiguous") == "contiguous":
                self._control = False
                self._tally.note(f"the fp32 control did not run: {error.summary}")
            return {}

    def _example(self, schedule: Schedule, index: int) -> None:
        example, running = self._check.case.examples[index], self._stages.running
        with running("drawing of the inputs"):
            sample, unrounded = schedule.example(index, self._dtype), schedule.example(index, torch.float64)
        if example.raises is not None:
            self._begin(sample)
            raised = None
            try:
                with running("subject"):
                    self.subject.start(replace(sample, gradients=())).outputs()
            except StageError as error:
                raised = error
            if raised is None or not (self._tally.lacks_kernel(raised) and self._tally.accepts(raised)):
                examples.meets_raises(self._tally, example, raised)
            return
        before, self._latest = self._tally.samples, None
        self._guarded(sample)
        if self._tally.samples > before and self._latest is not None:
            with running("reference"):
                names = [name for name in self._latest[1].outputs if not is_within(name, "grad")]
                upstream = upstream_for(self._check, unrounded, {name: self._latest[1].outputs[name] for name in names})
                expected = OpExpectation(self._check, self._reference, unrounded, names, upstream)
                bounds = {name: expected.bound(name, "fp32") for name in expected.outputs}
                examples.meets_expectation(self._tally, example, expected.outputs, bounds, names)
