"""`harness mutate`: runs a check with a fault planted in its subject, to see whether it would notice."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...checks.cases import execute_case
from ...checks.common.compare import identical
from ...checks.common.execute import Context
from ...checks.op.cache import ReferenceCache
from ...checks.op.calling import Op
from ...checks.op.case import OpCaseCheck, op_of
from ...checks.op.subject import OpSubject, Outputs, SubjectRun
from ...checks.optimizer.check import OptimizerCheck
from ...checks.optimizer.reference import Grads
from ...checks.optimizer.steps import Setup
from ...checks.result.builder import ResultBuilder
from ...checks.result.faults import Stop
from ...inputs.sample import Sample
from ...numerics.formats import Format, flat_array, rounded_tensor
from ...plan.check import CaseCheck, OutputKey
from ...plan.execution import Execution
from ...results.result import Result
from ...spec.layouts import Layout
from ...subjects.guards import GuardedCopy
from ...subjects.optimizer_run import OptimizerRun
from ..records import Mutant, OpMutant, OptimizerMutant

# The gap above 1 in the next narrower format: of fp64, fp32, fp16, bf16 and fp8.
_NARROWER = {2.0**-52: 2.0**-23, 2.0**-23: 2.0**-10, 2.0**-10: 2.0**-7, 2.0**-7: 2.0**-3, 2.0**-3: 0.5, 0.25: 0.5}

_SHARE_OF_STEP = {OptimizerMutant.NO_STEP: 0.0, OptimizerMutant.HALF_A_STEP: 0.5}


def run_mutant(check: CaseCheck, how: Execution, mutant: Mutant, cache: ReferenceCache | None) -> tuple[Result, bool]:
    """The result at the first failure, and whether the fault changed any value."""
    has_changed = True

    def body(outer: Context) -> Result:
        nonlocal has_changed
        context = replace(outer, builder=ResultBuilder(check, outer.how, stop_at_failure=True))
        with contextlib.suppress(Stop):
            if isinstance(mutant, OptimizerMutant):
                setup = MutantSetup(context, check, mutant)
                OptimizerCheck(context, check, setup).run()
                has_changed = setup.has_changed
            else:
                subject = MutantOp(context, op_of(check, context.protocol), mutant)
                OpCaseCheck(context, check, subject, cache and cache.open_for(check, is_mutant=True)).run()
                has_changed = subject.has_changed
        return context.builder.result()

    result = execute_case(check, body, replace(how, control=False, reference_device="cpu"))
    return result, has_changed


def _without_last(tensor: Tensor) -> Tensor:
    changed = tensor.clone(memory_format=torch.contiguous_format)
    if changed.numel():
        changed[(-1,) * changed.dim()] = 0
    return changed


def _truncated(precise: Tensor, like: Tensor) -> Tensor:
    if not like.is_floating_point() or like.itemsize > 2 or precise.shape != like.shape:
        return like
    values = flat_array(precise)
    gaps = torch.from_numpy(Format.of(like.dtype).ulp(values))
    return ((torch.from_numpy(values) / gaps).trunc() * gaps).view(like.shape).to(like.dtype)


def _scaled(tensor: Tensor) -> Tensor:
    """fp32 kernels may be some ulps off, so there it takes more."""
    if not tensor.is_floating_point():
        return tensor
    ulps = 4 if tensor.itemsize <= 2 else 256
    return (tensor.double() * (1 + ulps * Format.of(tensor.dtype).eps)).to(tensor.dtype)


def _narrower(tensor: Tensor) -> Tensor:
    """With the precision of the next narrower format, and its own range."""
    if not tensor.is_floating_point():
        return tensor
    fmt = Format.of(tensor.dtype)
    values = replace(fmt, eps=_NARROWER.get(fmt.eps, fmt.eps)).round(flat_array(tensor))
    return rounded_tensor(values.reshape(tensor.shape), tensor.dtype)


def _as_if_contiguous(values: Tensor, layout: Layout | None) -> Tensor:
    """What a kernel reads that takes only the input's pointer."""
    view = GuardedCopy(values, layout, "cpu").tensor
    return values if 0 in view.stride() else view.as_strided(view.shape, view.contiguous().stride()).clone()


def _swapped(grads: Outputs) -> Outputs:
    for first, second in itertools.combinations(grads, 2):
        if (grads[first].shape, grads[first].dtype) == (grads[second].shape, grads[second].dtype):
            return {**grads, first: grads[second], second: grads[first]}
    return grads


_ON_INPUTS: dict[OpMutant, Callable[[Tensor, Layout | None], Tensor]] = {
    OpMutant.LAST_INPUT_DROPPED: lambda values, _: _without_last(values) if values.is_floating_point() else values,
    OpMutant.NARROWER: lambda values, _: _narrower(values),
    OpMutant.STRIDES_IGNORED: _as_if_contiguous,
}
_ON_OUTPUTS: dict[OpMutant, Callable[[Tensor], Tensor]] = {
    OpMutant.ZEROS: torch.zeros_like,
    OpMutant.LAST_DROPPED: _without_last,
    OpMutant.SCALED: _scaled,
    OpMutant.NARROWER: _narrower,
}


def _differ(first: Mapping[Any, Tensor], second: Mapping[Any, Tensor]) -> bool:
    return not all(identical(first[key], second[key]) for key in first)


class MutantOp(OpSubject):
    def __init__(self, context: Context, op: Op, mutant: OpMutant) -> None:
        super().__init__(context, op)
        self._mutant, self.has_changed = mutant, False

    def start(self, sample: Sample, label: str = "subject", junk: int = 0) -> SubjectRun:
        mutant, run = self._mutant, super().start(sample, label, junk)
        outputs = run.outputs
        if mutant in _ON_INPUTS:
            change = _ON_INPUTS[mutant]
            tensors = {name: change(values, sample.layouts.get(name)) for name, values in sample.tensors.items()}
            if _differ(tensors, sample.tensors):
                outputs = super().start(replace(sample, tensors=tensors, layouts={}), label).outputs
        if mutant is OpMutant.TRUNCATED and self._context.backend.dtype.itemsize == 2:
            precise = self.start_control(sample).outputs
            outputs = {key: _truncated(precise[key], out) for key, out in outputs.items()}
        if mutant in _ON_OUTPUTS:
            outputs = {key: _ON_OUTPUTS[mutant](out) for key, out in outputs.items()}
        self.has_changed |= _differ(run.outputs, outputs)
        run.outputs = outputs
        return run

    def backward(self, run: SubjectRun, upstream: Mapping[OutputKey, Tensor]) -> Outputs:
        grads = true = super().backward(run, upstream)
        if self._mutant is OpMutant.GRADIENTS_SWAPPED:
            grads = _swapped(true)
        if self._mutant is OpMutant.GRADIENTS_DETACHED:
            grads = {key: torch.zeros_like(grad) for key, grad in true.items()}
        self.has_changed |= _differ(true, grads)
        return grads


class MutantSetup(Setup):
    def __init__(self, context: Context, check: CaseCheck, mutant: OptimizerMutant) -> None:
        super().__init__(context, check)
        self._share, self.has_changed = _SHARE_OF_STEP[mutant], False

    def step(self, run: OptimizerRun, step: int, grads: Grads) -> None:
        starts = run.snapshots()
        super().step(run, step, grads)
        shortened = []
        for before, after in zip(starts, run.snapshots(), strict=True):
            start, end = before["param"], after["param"]
            param = start.double().lerp(end.double(), self._share).to(end.dtype)
            self.has_changed |= not identical(param, end)
            shortened.append({"param": param})
        run.adopt(shortened)
