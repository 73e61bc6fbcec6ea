"""An op's reference on one sample: its outputs and gradients in float64, with their bounds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..backends.op_run import gradients
from ..backends.ways import load_backend
from ..inputs import budget
from ..inputs.draw import takes_suite
from ..inputs.sample import Sample, Where
from ..inputs.schedule import ModuleAt, assemble
from ..oracle import private
from ..oracle.expectation import Expectation, float64_by_default
from ..oracle.formats import torch_dtype, widened
from ..oracle.gradients import attach, before_backward
from ..plan import Check
from ..spec import grid
from .calling import Caller


class OpReference:
    def __init__(self, check: Check) -> None:
        self._caller = Caller(check, is_reference=True)
        self._backend = load_backend(check.reference_backend, "fp64", "cpu")
        self.module, self.is_module = self._caller.module, self._caller.is_module

    def __call__(self, sample: Sample, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._caller(sample, tensors, self._backend)


@dataclass
class _Program:
    """Apart from its expectation, which a cycle of references would keep in memory until the next collection."""

    _reference: OpReference
    _sample: Sample
    _returned: Collection[str]
    _offered: Mapping[str, Tensor]
    upstream: dict[str, Tensor] = field(default_factory=dict)

    def __call__(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        sample = self._sample
        leaves = {name: attach(inputs[name]) for name in sample.gradients}
        writes = {name: private.write_count(inputs[name]) for name in sample.mutable}
        results = self._reference(sample, inputs)
        outputs = dict(results)
        # A reference that leaves a mutated input alone returns its new value instead.
        untouched = [name for name in sample.mutable if private.write_count(inputs[name]) == writes[name]]
        stand_ins = dict(zip(untouched, results, strict=False)) if len(untouched) == len(writes) else {}
        outputs |= {name: results[stand_ins[name]] if name in stand_ins else inputs[name] for name in sample.mutable}
        for name in stand_ins.values():
            if name not in self._returned:
                del outputs[name]

        live: dict[str, Tensor] = {}
        for name, out in outputs.items():
            is_repeat = name in sample.mutable and any(out is other for other in live.values())
            if out.requires_grad and not is_repeat and name in self._offered and self._offered[name].shape == out.shape:
                live[name] = out
        self.upstream = {name: self._offered[name] for name in live}
        if not live:
            return outputs
        # Those without a gradient first, since they may share memory with one that overflows.
        outputs = {name: out if name in live else out.detach().clone() for name, out in outputs.items()}
        outputs |= before_backward(live, {name: self._offered[name].dtype for name in live})
        with private.unobserved():
            upstream = [widened(self._offered[name]) for name in live]
        return outputs | gradients(list(live.values()), leaves, upstream)


class OpExpectation(Expectation):
    """`returned` are the names of the subject's outputs, and `upstream` has a gradient for each float one."""

    def __init__(
        self,
        check: Check,
        reference: OpReference,
        sample: Sample,
        returned: Collection[str],
        upstream: Mapping[str, Tensor],
    ) -> None:
        self._reference, self._sample = reference, sample
        program = _Program(reference, sample, returned, upstream)
        super().__init__(
            program,
            sample.tensors,
            torch_dtype(check.dtype),
            special=sample.special,
            tf32=check.tf32,
            typical=sample.where.typical,
            textbook=check.case.summation == "textbook",
        )
        self.upstream = program.upstream  # for the outputs that the reference can differentiate

    def _prepare(self) -> None:
        """The module is built ahead, or its random initial values would count as a part of the reference."""
        if self._reference.is_module:
            with float64_by_default():
                self._reference.module(self._sample.names)


def work_at(check: Check, reference: OpReference, module_at: ModuleAt, point: grid.Point) -> tuple[int, bool]:
    """The size of the largest tensor that the reference takes or makes at `point`, and whether it ran to its end."""
    case = check.case
    values: dict[str, Tensor | list[Tensor]] = {}
    for name, spec in case.inputs.items():
        is_float = takes_suite(spec) or (spec.integers is None and spec.dtype is None)
        dtype = torch.float64 if is_float else torch_dtype(spec.dtype or "int64")
        shape = grid.shape_of(spec.shape, point.names) if spec.shape is not None else ()
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        values[name] = tensor if spec.count is None else [tensor] * grid.size_of(spec.count, point.names)

    def run() -> None:
        with torch.device("meta"):
            module = module_at({**point.names, _SIZING: True})
            reference.module({**point.names, _SIZING: True})
        sample = assemble(check, Where({}), {**point.names, _SIZING: True}, case.inputs, values, module, _on_meta)
        reference(sample, sample.tensors)

    elements, completed = budget.largest_tensor(run)
    return max([elements, *grid.input_elements(case, point.names)]), completed


# Keeps a module that was built without values from being reused for a real sample.
_SIZING = "sizing only"


def _on_meta(name: str, tensor: Tensor, is_parameter: bool) -> Tensor:
    return tensor.to("meta", torch.float64 if tensor.is_floating_point() else tensor.dtype)
