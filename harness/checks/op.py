"""The check of an op or a module: every sample through the subject and the reference, and each output judged."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from numpy.random import RandomState
from torch import Tensor

from ..backends.devices import is_missing_kernel
from ..backends.eager import EagerRun
from ..inputs import draw, layouts
from ..inputs.sample import Sample
from ..inputs.schedule import Schedule
from ..oracle.formats import torch_dtype
from ..oracle.judge import Verdict
from ..plan import Check, is_within
from ..spec import grid
from . import compare, examples
from .calling import Caller
from .indices import judge_indices
from .op_reference import OpExpectation, work_at
from .stages import StageError, Stages
from .tally import Tally

# How autograd and torch refuse a write to an input that the case has not listed in `mutates`.
_WRITE_TO_INPUT = re.compile(r"leaf Variable that requires grad is being used in an in-place")


class OpCheck:
    def __init__(self, check: Check, tally: Tally, stages: Stages, *, control: bool = True) -> None:
        self._check, self._tally, self._stages = check, tally, stages
        self._dtype = torch_dtype(check.dtype)
        self._control = control and check.comparison == "precision" and self._dtype.itemsize == 2
        with stages.running("subject"):
            self.subject = Caller(check, is_reference=False)
        with stages.running("reference"):
            self._reference = Caller(check, is_reference=True)
        self._latest: tuple[Any, OpExpectation] | None = None
        if check.case.reference is None and check.subject == check.reference and not check.overrides.args:
            tally.is_own_reference()

    def run(self) -> None:
        """The case's own samples, then its examples."""
        check, case = self._check, self._check.case
        schedule = Schedule(check, self._module_at, self._work_at)
        self.run_samples(schedule.samples())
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

    def _module_at(self, names: Mapping[str, Any]) -> torch.nn.Module | None:
        self._stages.at({"sizes": names})
        with self._stages.running("subject"):
            return self.subject.module(names)

    def _work_at(self, point: grid.Point) -> tuple[int, bool]:
        self._stages.at({"sizes": point.names})
        with self._stages.running("reference" if self._check.case.reference else "subject"):
            return work_at(self._check, self._reference, self.subject, point)

    def _begin(self, sample: Sample) -> None:
        self._stages.at(sample.where.coordinates)
        self._tally.begin(sample.where)

    def _guarded(self, sample: Sample) -> None:
        """Runs a sample. An exception ends the check, unless it has a meaning of its own."""
        tally = self._tally
        self._begin(sample)
        try:
            self._sample(replace(sample, gradients=()) if sample.special else sample)
        except StageError as error:
            if error.who == "subject" and _WRITE_TO_INPUT.search(str(error.cause)):
                tally.fail("mutation", None, detail="the op writes to an input that is not listed in mutates")
            elif not tally.accepts(error):
                self._explain(error, sample)
                raise

    def _explain(self, error: StageError, sample: Sample) -> None:
        if any(spec.data is not None and spec.dtype is None for spec in self._check.case.inputs.values()):
            self._tally.hint("whole numbers in data count as floats; for indices, add dtype: int64")
        if error.who == "reference" and self._check.case.reference is None:
            self._tally.hint("the reference is the op itself in float64; if the op cannot run so, give a reference")
        if any(sample.names[name] < grid.SHORT for name in sample.where.free):
            self._tally.hint("if the op is not meant for this size, limit it, as in sweep: {N: {min: 3}}, or use where")
        if sample.where.coordinates.get("layout", "contiguous") != "contiguous":
            self._tally.hint("if the op is not meant for this layout, write layouts: [contiguous]")

    def _forward(self, sample: Sample, device: str, *, in_fp32: bool = False) -> EagerRun:
        return EagerRun(functools.partial(self.subject, sample), sample, device, in_fp32=in_fp32)

    def _upstream(self, sample: Sample, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        floats = [name for name, out in outputs.items() if out.is_floating_point() and self._check.output(name).grad]
        if not sample.gradients:
            return {}
        if not isinstance(sample.upstream, str):
            given = examples.by_output(sample.upstream, floats)
            literals = {name: draw.literal(given.get(name, 0.0), None, outputs[name].dtype) for name in floats}
            return {name: values.expand(outputs[name].shape).contiguous() for name, values in literals.items()}
        rng = RandomState(self._check.sample_seed(*sample.identity, "upstream"))
        upstream = {}
        for name in floats:
            values = draw.upstream(sample.upstream, tuple(outputs[name].shape), self._dtype, rng)
            upstream[name] = layouts.fitted(values.to(outputs[name].dtype), sample.upstream_layout)[0]
        return upstream

    def _expectation(self, sample: Sample, outputs: Mapping[str, Tensor]) -> tuple[OpExpectation, bool]:
        """The expectation, and whether these values are new."""
        key = (sample.identity, [(name, out.shape, out.dtype) for name, out in outputs.items()])
        if self._latest is not None and self._latest[0] == key:
            return self._latest[1], False
        self._latest = None
        expected = OpExpectation(self._check, self._reference, sample, outputs, self._upstream(sample, outputs))
        self._latest = key, expected
        return expected, True

    def _sample(self, sample: Sample) -> None:
        check, tally, running = self._check, self._tally, self._stages.running
        sides = {"subject": check.device, **({"subject on cpu": "cpu"} if check.comparison == "device" else {})}
        runs = {}
        for who, device in sides.items():
            with running(who):
                runs[who] = self._forward(sample, device)
        run = runs["subject"]
        with running("reference"):
            expected, is_new = self._expectation(sample, run.outputs)
            self._require_gradients(sample, run, expected)
        results = {who: dict(side.outputs) for who, side in runs.items()}
        forward = [name for name in expected.outputs if not is_within(name, "grad")]
        names = dict.fromkeys([*forward, *run.outputs])
        sound = [name for name in names if self._sound(sample, name, results, expected)]
        try:
            # Gradients mean nothing once an output is malformed.
            if expected.upstream and len(sound) == len(forward):
                for who, side in runs.items():
                    with running(who):
                        results[who] |= side.backward(expected.upstream)
                gradients = [f"grad.{name}" for name in sample.gradients]
                sound += [name for name in gradients if self._sound(sample, name, results, expected)]
        except StageError as error:
            # A wrong forward is worth knowing even if the backward raises. Half a check must not pass, though.
            if not is_missing_kernel(error.cause, check.dtype):
                self._judge(sample, [self._observed(name, results) for name in sound], expected, is_new)
            raise
        for kind, name, detail in run.damage():
            tally.fail(kind, name, detail=detail)
        self._judge(sample, [self._observed(name, results) for name in sound], expected, is_new)

    def _judge(self, sample: Sample, seen: list[compare.Observed], expected: OpExpectation, is_new: bool) -> None:
        with self._stages.running("reference"):
            verdicts = [self._assess(sample, output, expected, is_new) for output in seen]
        wants_control = self._control and (is_new or any(verdict.misses for verdict in verdicts))
        control = self._run_control(sample, expected) if wants_control else {}
        with self._stages.running("reference"):
            for output, verdict in zip(seen, verdicts, strict=True):
                compare.record(self._tally, replace(output, control=control.get(output.name)), expected, verdict)
        self._tally.note(*expected.findings.notes)

    def _require_gradients(self, sample: Sample, run: EagerRun, expected: OpExpectation) -> None:
        floats = [
            name for name, out in run.outputs.items() if out.is_floating_point() and self._check.output(name).grad
        ]
        shaped = [n for n in floats if n in expected.outputs and expected.outputs[n].shape == run.outputs[n].shape]
        if sample.gradients and shaped and shaped == floats and not expected.upstream:
            if any(name in run.differentiable for name in floats):
                raise ValueError(
                    "it has no gradient, though the subject has; write it in torch, or set backward: false"
                )
            self._tally.note("neither the subject nor the reference has a gradient, so none was checked")
        for name in expected.upstream:
            if name not in run.differentiable:
                fix = f"outputs: {{{name}: {{grad: false}}}}" if run.differentiable else "backward: false"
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
        dtypes = dict.fromkeys([self._dtype, *inputs] if inputs else [])
        return compare.well_formed(self._tally, self._observed(name, results), expected.outputs[name], dtypes)

    def _assess(self, sample: Sample, seen: compare.Observed, expected: OpExpectation, is_new: bool) -> Verdict:
        settings = self._check.output(seen.name)
        if settings.indexes is None:
            bias = is_new and sample.where.typical and not sample.repeats_forward and not is_within(seen.name, "grad")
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
                run = self._forward(sample, self._check.device, in_fp32=True)
                return run.outputs | (run.backward(expected.upstream) if expected.upstream else {})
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
                    self._forward(replace(sample, gradients=()), self._check.device)
            except StageError as error:
                raised = error
            if raised is None or not (
                is_missing_kernel(raised.cause, self._check.dtype) and self._tally.accepts(raised)
            ):
                examples.meets_raises(self._tally, example, raised)
            return
        before, self._latest = self._tally.samples, None
        self._guarded(sample)
        if self._tally.samples > before and self._latest is not None:
            with running("reference"):
                names = [name for name in self._latest[1].outputs if not is_within(name, "grad")]
                upstream = self._upstream(unrounded, {name: self._latest[1].outputs[name] for name in names})
                expected = OpExpectation(self._check, self._reference, unrounded, names, upstream)
                bounds = {name: expected.bound(name, "fp32") for name in expected.outputs}
                examples.meets_expectation(self._tally, example, expected.outputs, bounds, names)
