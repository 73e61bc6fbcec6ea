"""An op's check on the samples and the examples that its case describes."""

from collections.abc import Mapping
from typing import Any

import torch

from ...inputs.sample import Sample
from ...inputs.schedule import Schedule
from ...inputs.upstream import upstream_for
from ...inputs.where import Where
from ...numerics.formats import torch_dtype
from ...plan.check import CaseCheck
from ...plan.stage import Actor
from ...spec import grid
from ...spec.parts import Example
from ...subjects.default_device import default_device
from ..common import examples
from ..common.context import Context
from ..result.faults import StageError
from .from_case import op_of
from .loop import OpCheck
from .reference import OpExpectation
from .reference_cache import ReferenceCache
from .sizing import work_at
from .subject import OpSubject


class OpCaseCheck:
    def __init__(
        self, context: Context, check: CaseCheck, subject: OpSubject | None = None, cache: ReferenceCache | None = None
    ) -> None:
        self._context, self._check, self._running = context, check, context.stages.running
        case = check.case
        self.loop = OpCheck(context, op_of(check, context.protocol), subject, cache)
        self.schedule = Schedule(check, context.protocol, self._module_at, self.work_at, context.how.max_memory)
        if case.reference is None and check.subject == check.reference and not check.overrides.args:
            context.note_own_reference(has_examples=bool(case.examples))

    def run(self) -> None:
        case, builder = self._check.case, self._context.builder
        try:
            self.loop.run(self.schedule.samples())
            for index in range(len(case.examples)):
                self._example(index)
        except StageError:
            if any(spec.data is not None and spec.dtype is None for spec in case.inputs.values()):
                builder.hint("whole numbers in data count as floats; for indices, add dtype: int64")
            raise
        builder.require_named_outputs(case.inputs)

    def _module_at(self, names: Mapping[str, Any]) -> torch.nn.Module | None:
        self._context.stages.where = Where(sizes=names)
        with self._running(Actor.SUBJECT), default_device("cpu"):
            return self.loop.subject.module(names)

    def work_at(self, point: grid.Point) -> tuple[int, bool]:
        self._context.stages.where = Where(sizes=point.names)
        with self._running(Actor.REFERENCE if self._check.case.reference else Actor.SUBJECT), default_device("cpu"):
            return work_at(self._check.case, self.loop.reference, self.loop.subject.module, point)

    def _example(self, index: int) -> None:
        check, example = self._check, self._check.case.examples[index]
        with self._running(Actor.DRAWING):
            sample = self.schedule.example(index, torch_dtype(check.dtype))
            unrounded = self.schedule.example(index, torch.float64)
        if example.raises is not None:
            return self._raising_example(example, sample)
        if (outputs := self.loop.run_sample(sample)) is None:
            return
        with self._running(Actor.REFERENCE):
            upstream = upstream_for(check, unrounded, outputs)
            expected = OpExpectation(check, self.loop.reference, unrounded, list(outputs), upstream)
            bounds = {key: expected.bound(key, "fp32") for key in expected.outputs}
            for fault in examples.missed_answers(check.case, example, expected.outputs, bounds):
                self._context.builder.fail(fault)

    def _raising_example(self, example: Example, sample: Sample) -> None:
        builder = self._context.builder
        self._context.begin(sample.where)
        try:
            with self._running(Actor.SUBJECT):
                self.loop.subject.start(sample.forward_only())
        except StageError as error:
            if not (error.missing_kernel(self._check) and builder.accepts(error)):
                examples.judge_raising(builder, example, error)
        else:
            examples.judge_raising(builder, example, None)
