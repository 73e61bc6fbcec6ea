"""An op's subject in each of its roles: on the tested device, on the CPU beside it, and in fp32 as the control."""

import functools
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from ...inputs.sample import Sample
from ...inputs.undefined import Undefined
from ...numerics.formats import torch_dtype
from ...numerics.memory import converted
from ...plan.check import OutputKey, Role, gradient_key, output_key
from ...plan.execution import Actor, on_this_machine
from ...subjects import flags
from ...subjects.attention import gets_nonfinite
from ...subjects.backends import load_backend
from ...subjects.backends.base import Backend, Eager
from ...subjects.call_sequence import OWN, CallSequence
from ...subjects.kernels import lacks_dtype
from ...subjects.op_run import Forward, OpRun
from ...subjects.rewinding import Rewinder
from ...subjects.rows_run import RowsRun
from ..common.execute import Context
from ..result.faults import Fault
from .calling import Caller, Op

Outputs = dict[OutputKey, Tensor]
_FLOATS = ("fp32", "bf16", "fp16", "fp64")


class SubjectRun:
    """A forward that has run, or its recording, with keys in place of the names that a call log stores."""

    def __init__(self, context: Context, sample: Sample, run: OpRun) -> None:
        # A recording's tensors come from the CPU.
        self._check, self._device, self._sample, self._run = context.check, context.reference_device, sample, run
        self._undefined = Undefined(context.check, sample)
        self.outputs = {output_key(name): self._taken(output_key(name), out) for name, out in run.outputs().items()}
        self.early_gradients: Outputs | None = None  # if its backward had to run before the reference

    def _taken(self, key: OutputKey, tensor: Tensor) -> Tensor:
        return self._undefined.cleared_where_it_fits(key, tensor.to(self._device))

    def differentiable(self) -> list[OutputKey]:
        return [output_key(name) for name in self._run.differentiable()]

    def backward(self, upstream: Mapping[OutputKey, Tensor]) -> Outputs:
        shortcuts = self._check.shortcuts(backward=True)
        with nullcontext() if shortcuts == self._check.shortcuts() else flags.shortcuts(**shortcuts):
            grads = self._run.backward({str(key): tensor for key, tensor in upstream.items()})
        return {key: self._taken(key, grads[str(key)]) for key in gradient_keys(self._sample, self.outputs)}

    def trial_backward(self, upstream: Mapping[OutputKey, Tensor]) -> Outputs:
        grads = self._run.trial_backward({str(key): tensor for key, tensor in upstream.items()})
        return {key: grads[str(key)] for key in gradient_keys(self._sample, self.outputs) if str(key) in grads}

    def nonfinite_row(self) -> int | None:
        """For a part of a sample: a row outside it in which the subject has a NaN or an infinity."""
        return None if self._sample.rows is None else cast(RowsRun, self._run).nonfinite_row()

    def results_of(self, rows: Tensor) -> Outputs:
        """For a part whose upstream gradients repeat: these rows of the outputs and gradients that have rows."""
        found = cast(RowsRun, self._run).results_of(rows)
        keys = [*self.outputs, *gradient_keys(self._sample, self.outputs)]
        return {key: found[str(key)] for key in keys if str(key) in found}

    def damage(self) -> list[Fault]:
        faults = []
        for kind, name, detail in self._run.damage():
            faults.append(Fault(kind, OutputKey(Role.INPUT, name), detail))
        return faults


def gradient_keys(sample: Sample, outputs: Collection[OutputKey]) -> list[OutputKey]:
    return [gradient_key(name, outputs) for name in sample.signature.gradients]


class OpSubject:
    def __init__(self, context: Context, op: Op) -> None:
        self._context, self._check, self.op = context, context.check, op
        self._control = context.backend.control()
        self._takes_floats = False  # it is known to have a kernel for some float dtype
        is_dispatched = isinstance(context.backend, Eager) or self._check.backend.startswith(("autocast", "cpu:"))
        self._rewinder = Rewinder(self._check.device, watches=is_dispatched)
        # This imports its code, so that a mistake there does not show as one of the first sample. Beside a recording
        # the code is needed only for a module, whose parameters are drawn.
        with context.stages.running(Actor.SUBJECT):
            self._is_module = context.log.take("is a module", None, lambda: self._caller.is_module)

    @functools.cached_property
    def _caller(self) -> Caller:
        return self.op.subject()

    @functools.cached_property
    def _cpu(self) -> Backend:
        local = on_this_machine(self._check, self._context.how.recorded)
        return self._context.backend if local.device == "cpu" else load_backend(local.backend, local.dtype, "cpu")

    @property
    def code(self) -> object:
        return self._caller.target

    def module(self, names: Mapping[str, Any]) -> torch.nn.Module | None:
        return self._caller.module(names) if self._is_module else None

    def _results(
        self, sample: Sample, tensors: Mapping[str, Tensor], backend: Backend, module_of: Sample | None = None
    ) -> dict[str, Tensor]:
        return self.op.extras.of_subject(self._caller(sample, tensors, backend, module_of))

    def start(self, sample: Sample, label: str = "subject", junk: int = 0) -> SubjectRun:
        """Runs the forward on the tested device, or plays that back. Recordings store the `label`."""
        context = self._context
        inputs = (sample.tensors, sample.signature.gradients)
        run = context.log.run(label, inputs, lambda: self._run_as_tested(sample, junk))
        return SubjectRun(context, sample, run)

    def backward(self, run: SubjectRun, upstream: Mapping[OutputKey, Tensor]) -> Outputs:
        """Of a run from `start`. A mutant changes it."""
        return run.backward(upstream)

    def drawn(self) -> list[Tensor]:
        """The masks that the latest forward took from torch, if its sample had a `chance`."""
        return self._context.log.take("drawn", None, lambda: self._rewinder.drawn)

    def takes_seed(self, sample: Sample) -> bool:
        return self._context.log.take("takes a seed", None, lambda: bool(self._caller.seeds(sample)))

    def sequence(self, samples: Mapping[str, Sample]) -> CallSequence:
        """For calls on these samples that are alive together, or their recording."""
        context, backend = self._context, self._context.backend

        def start() -> CallSequence:
            given = {}
            for name, sample in samples.items():
                tested = self.op.in_tested_dtype(sample, backend.dtype)
                tensors = {key: backend.given(sample.tensors[key]) for key in tested}
                given[name] = replace(sample, tensors={**sample.tensors, **tensors})
            forward = functools.partial(self._results, backend=backend, module_of=samples[OWN])
            return CallSequence(given, self._check.device, context.reference_device, forward)

        return context.log.run("calls", {name: sample.tensors for name, sample in samples.items()}, start)

    def start_on_cpu(self, sample: Sample) -> SubjectRun:
        return SubjectRun(self._context, sample, self._run(sample, "cpu", self._cpu))

    def start_control(self, sample: Sample) -> SubjectRun:
        wide = replace(sample, tensors={name: _in_fp32(values) for name, values in sample.tensors.items()})
        return SubjectRun(self._context, sample, self._run(wide, self._check.device, self._control))

    def _run_as_tested(self, sample: Sample, junk: int) -> OpRun:
        try:
            return self._run(sample, self._check.device, self._context.backend, junk)
        except Exception as error:
            if self._takes_floats or not lacks_dtype(error, self._check.dtype):
                raise
            if not all(self._lacks(sample, dtype) for dtype in _FLOATS if dtype != self._check.dtype):
                self._takes_floats = True
                raise
            refusal = str(error).partition("not implemented")[0].strip()
            mistake = TypeError(f"{refusal} takes no float dtype at all, so this is no missing kernel")
            raise mistake.with_traceback(error.__traceback__) from None

    def _lacks(self, sample: Sample, dtype: str) -> bool:
        names = self.op.in_tested_dtype(sample, torch_dtype(self._check.dtype))
        tensors = {**sample.tensors, **{name: sample.tensors[name].to(torch_dtype(dtype)) for name in names}}
        try:
            self._run(replace(sample, tensors=tensors, rows=None), self._check.device, self._control)
        except Exception as error:
            return lacks_dtype(error, dtype)
        return False

    def _run(self, sample: Sample, device: str, backend: Backend, junk: int = 0) -> OpRun:
        whole, forward = self.prepared(sample, backend)
        judged_on = self._context.reference_device
        if sample.rows is None:
            return OpRun(whole, device, judged_on, forward, junk)
        return RowsRun(whole, sample.rows, device, judged_on, forward, junk)

    def prepared(self, sample: Sample, backend: Backend) -> tuple[Sample, Forward]:
        """The whole sample as the subject gets it, and the call. It needs the code, so no recording can stand in."""
        rows = sample.rows
        tensors = dict(sample.tensors) if rows is None else rows.put_back(sample.tensors)
        for name in self.op.in_tested_dtype(sample, backend.dtype):
            tensors[name] = backend.given(tensors[name])
        whole = replace(sample, tensors=tensors, layouts=sample.layouts if rows is None else rows.layouts, rows=None)
        forward: Forward = functools.partial(self._results, sample, backend=backend)
        if sample.chance is not None:
            forward = self._rewinder.around(forward, sample.chance, self._caller.holders(sample))
        else:
            forward = self._rewinder.before_any(forward)
        return whole, forward

    def hands_nonfinite_to_attention(self, sample: Sample) -> bool:
        """Whether a NaN or an infinity of that sample reaches torch's own attention."""
        context, device = self._context, self._check.device
        backend = Eager("eager", self._check.dtype, device) if self._check.backend == "compile" else context.backend

        def watch() -> bool:
            return gets_nonfinite(*self.prepared(sample, backend), device)

        with context.log.optional(), context.stages.running(Actor.SUBJECT):
            return context.log.take("attention", sample.tensors, watch)
        # A recording lacks the answer.
        return False


def _in_fp32(values: Tensor) -> Tensor:
    return converted(values, torch.float32) if values.is_floating_point() and values.element_size() == 2 else values
