"""An op's subject in each of its roles: on the tested device, on the CPU beside it, and in fp32 as the control."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..backends import flags
from ..backends.op_run import OpRun
from ..backends.ways import load_backend
from ..backends.ways.eager import Eager
from ..inputs.sample import Sample
from ..inputs.schedule import keys_of
from .calling import Caller
from .context import Context


class OpSubject:
    def __init__(self, context: Context) -> None:
        self._context, self._check = context, context.check
        self._control = context.backend.control()
        self._is_module = False

    @functools.cached_property
    def _caller(self) -> Caller:
        return Caller(self._check, is_reference=False)

    @functools.cached_property
    def _cpu(self) -> Eager:
        check = self._check
        return self._context.backend if check.runs_on == "cpu" else load_backend(check.runs_with, check.dtype, "cpu")

    def load(self) -> None:
        """Imports its code, so that a mistake there does not show as one of the first sample.

        A recorded subject's code may be missing here. It is needed only for a module, whose parameters are drawn.
        """
        self._is_module = self._context.tape.take("is a module", None, lambda: self._caller.is_module)

    def module(self, names: Mapping[str, Any]) -> torch.nn.Module | None:
        return self._caller.module(names) if self._is_module else None

    def start(self, sample: Sample, label: str = "subject", junk: int = 0) -> OpRun:
        """Runs the forward on the tested device, or plays that back."""
        context = self._context
        inputs = (sample.tensors, sample.gradients)
        return context.tape.run(label, inputs, lambda: self._run(sample, self._check.device, context.backend, junk))

    def start_on_cpu(self, sample: Sample) -> OpRun:
        return self._run(sample, "cpu", self._cpu)

    def start_control(self, sample: Sample) -> OpRun:
        tensors = {name: _in_fp32(values) for name, values in sample.tensors.items()}
        return self._run(replace(sample, tensors=tensors), self._check.device, self._control)

    def backward(self, run: OpRun, upstream: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if (shortcuts := self._check.shortcuts(backward=True)) == self._check.shortcuts():
            return run.backward(upstream)
        with flags.shortcuts(**shortcuts):
            return run.backward(upstream)

    def _run(self, sample: Sample, device: str, backend: Eager, junk: int = 0) -> OpRun:
        specs = self._check.case.inputs
        own = {
            key for name, slot in sample.slots.items() if name in specs and specs[name].dtype for key in keys_of(slot)
        }
        tensors = {
            name: backend.given(values) if values.dtype == backend.dtype and name not in own else values
            for name, values in sample.tensors.items()
        }
        forward = functools.partial(self._caller, sample, backend=backend)
        return OpRun(replace(sample, tensors=tensors), device, forward, junk)


def _in_fp32(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() and values.element_size() == 2 else values
