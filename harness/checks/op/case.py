"""An op's check as a case describes it: its subject and reference, its samples and its examples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...inputs.draw import takes_suite
from ...inputs.protocol import CheckProtocol
from ...inputs.sample import Sample, Where, assemble
from ...inputs.schedule import ModuleAt, Schedule, as_given
from ...inputs.upstream import upstream_for
from ...inputs.work import Work
from ...numerics.formats import torch_dtype
from ...oracle.sizing import work_of
from ...plan.check import GRADIENTS, CaseCheck
from ...plan.execution import Actor
from ...spec import grid, resolve
from ...spec.case import Case, folder
from ...spec.fields import listed
from ...spec.parts import Example
from ...subjects.settings import default_device
from ..common import examples
from ..common.arguments import arguments
from ..common.execute import Context
from ..result.faults import StageError
from .cache import ReferenceCache
from .calling import Caller, Op, is_module_class
from .encodings import Encodings
from .interpreted import within_reach
from .loop import OpCheck
from .reference import OpExpectation, OpReference
from .subject import OpSubject

# Keeps a module that was built without values from being reused for a real sample.
_SIZING = {"sizing only": True}


class OpCaseCheck:
    def __init__(
        self, context: Context, check: CaseCheck, subject: OpSubject | None = None, cache: ReferenceCache | None = None
    ) -> None:
        self._context, self._check, self._running = context, check, context.stages.running
        case = check.case
        self.loop = OpCheck(context, subject.op if subject else op_of(check, context.protocol), subject, cache)
        self._recall = cache.drawn if cache else None
        if case.reference is None and check.subject == check.reference and not check.overrides.args:
            context.note_own_reference(has_examples=bool(case.examples))

    @property
    def schedule(self) -> Schedule:
        """It is not kept, since a cycle of references would hold the check's tensors until the next collection."""
        return Schedule(self._check, self._context.protocol, self._module_at, self.work_at, self._recall)

    def run(self) -> None:
        case, builder = self._check.case, self._context.builder
        try:
            self.loop.run(within_reach(self.schedule.samples(), self._context))
            for index in range(len(case.examples)):
                self._example(index)
        except StageError:
            if any(spec.data is not None and spec.dtype is None for spec in case.inputs.values()):
                builder.hint("whole numbers in data count as floats; for indices, add dtype: int64")
            raise
        builder.require_named_outputs(case.inputs, self.loop.subject.op.extras.names)

    def _module_at(self, names: Mapping[str, Any]) -> torch.nn.Module | None:
        self._context.stages.where = Where(sizes=names)
        with self._running(Actor.SUBJECT), default_device("cpu"):
            return self.loop.subject.module(names)

    def work_at(self, point: grid.Point) -> Work:
        self._context.stages.where = Where(sizes=point.names)
        with self._running(Actor.REFERENCE if self._check.case.reference else Actor.SUBJECT), default_device("cpu"):
            return work_at(self._check.case, self.loop.reference, self.loop.subject.module, point)

    def _example(self, index: int) -> None:
        check, example = self._check, self._check.case.examples[index]
        with self._running(Actor.DRAWING):
            sample = self.schedule.example(index, torch_dtype(check.dtype))
            unrounded = sample if check.is_integer else self.schedule.example(index, torch.float64)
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


def op_of(check: CaseCheck, protocol: CheckProtocol) -> Op:
    def load(is_reference: bool) -> Caller:
        caller = CaseCaller(check, is_reference=is_reference)
        if protocol.number == 1:
            # It never took this for the name of a result.
            caller.names = [name for name in caller.names if name != GRADIENTS]
        return caller

    case = check.case
    fixed = [name for name, spec in case.inputs.items() if spec.dtype]
    return Op(
        subject=lambda: load(False),
        reference=lambda: load(True),
        reference_backend=check.reference_backend,
        has_reference=case.reference is not None,
        is_own_reference=check.subject == check.reference,
        fixed_dtypes=fixed,
    )


class CaseCaller(Caller):
    def __init__(self, check: CaseCheck, *, is_reference: bool) -> None:
        case = self._case = check.case
        target = resolve.target(
            check.reference if is_reference else check.subject, folder(case), is_subject=not is_reference
        )
        self._args = dict(case.args if is_reference else {**case.args, **check.overrides.args})
        is_other_code = is_reference and case.reference is not None
        self._builds = check.kind == "module" and (is_module_class(target) or not is_other_code)
        if is_module_class(target) and not self._builds:
            raise TypeError(f"{target.__name__} is a module class; name it with 'module', not 'op'")
        quantised = {name: how for name, spec in case.inputs.items() if (how := spec.quantisation)}
        widened = [name for name, spec in case.inputs.items() if spec.dtype is None and name not in case.mutates]
        encodings = Encodings(check, quantised, widened)
        is_formula = is_other_code and not self._builds
        super().__init__(check, target, is_reference=is_reference, is_formula=is_formula, encodings=encodings)
        self._built: tuple[Mapping[str, Any], torch.nn.Module] | None = None

    @property
    def is_module(self) -> bool:
        return self._builds or super().is_module

    def module(self, names: Mapping[str, Any]) -> torch.nn.Module | None:
        if super().is_module or not self._builds:
            return super().module(names)
        if self._built is None or self._built[0] != names:
            init = self.init(names)
            # The same seed gives the subject and its reference the same random buffers.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                module = self._target(**init) if isinstance(init, dict) else self._target(*listed(init))
            if not isinstance(module, torch.nn.Module):
                raise TypeError(f"module must build a torch.nn.Module, not a {type(module).__name__}")
            self._built = names, module.train(self._case.train)
        return self._built[1]

    def init(self, names: Mapping[str, Any]) -> Any:
        """The arguments that build the module. Quantised weights cannot be cast later, so it may ask for the dtype."""
        init = arguments({} if self._case.init is None else self._case.init, names)
        dtype = resolve.parameters(self._target).get("dtype")
        if isinstance(init, dict) and dtype is not None and dtype.default is dtype.empty:
            init.setdefault("dtype", self._dtype)
        return init

    def arguments(self, sample: Sample, inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        keywords = sample.signature.keywords
        order = self._case.call or [name for name in inputs if name not in keywords]
        kwargs = arguments({**self._args, **sample.args}, sample.names)
        kwargs |= {name: inputs[name] for name in inputs if name in keywords}
        return arguments(list(order), sample.names, inputs), kwargs

    def _state_arguments(self, sample: Sample, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """It also gets the `init` arguments that it asks for."""
        found = {}
        if isinstance(self._case.init, dict):
            wanted = resolve.parameters(self._target).keys() - {"bias"}
            found = {name: value for name, value in arguments(self._case.init, sample.names).items() if name in wanted}
        return found | super()._state_arguments(sample, state)


def work_at(case: Case, reference: OpReference, module_at: ModuleAt, point: grid.Point) -> Work:
    values: dict[str, Tensor | list[Tensor]] = {}
    for name, spec in case.inputs.items():
        is_float = takes_suite(spec) or spec.quantisation or (spec.integers is None and spec.dtype is None)
        dtype = torch.float64 if is_float else torch_dtype(spec.dtype or "int64")
        shape = grid.shape_of(spec.shape, point.names) if spec.shape is not None else ()
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        values[name] = tensor if spec.count is None else [tensor] * grid.size_of(spec.count, point.names)

    def run() -> None:
        names = {**point.names, **_SIZING}
        with torch.device("meta"):
            module = module_at(names)
            reference.module(names)
        sample = assemble(case, Where(), names, as_given(case.inputs, values), module, _on_meta)
        reference(sample, sample.tensors)

    elements, completed, steps = work_of(run)
    return Work(max([elements, *grid.input_elements(case, point.names)]), completed, steps)


def _on_meta(name: str, tensor: Tensor, is_parameter: bool) -> Tensor:
    return tensor.to("meta", torch.float64 if tensor.is_floating_point() else tensor.dtype)
