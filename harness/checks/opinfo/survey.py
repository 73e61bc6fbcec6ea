"""Chooses an op's samples by what a plain run in float64 on the CPU shows of them. No op is known by its name."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...inputs.nesting import named_tensors, with_tensors
from ...numerics.formats import has_fractions, widened
from ...oracle.call import tensors_in
from ...oracle.private import Op, OpMode
from ...subjects.op_run import named_outputs
from ..common.compare import identical
from ..op.probes.base import SMALL
from ..result.faults import summary_of
from .calls import OpInfoCall, invoker
from .private import OpInfo, SampleInput

_MOST_SAMPLES = {"quick": 1, "standard": 2, "full": math.inf}
_NO_ELEMENTS = "OpInfo has no sample of it whose results have an element"


class Unjudgeable(Exception):
    """Says why there is nothing to judge."""


def chosen_calls(op: OpInfo, given: list[SampleInput], depth: str) -> list[OpInfoCall]:
    """The largest that are still quick, since many ops start with scalars and empty tensors, which show little."""
    calls = [OpInfoCall(index, sample) for index, sample in enumerate(given)]
    reasons: list[str] = []

    def judgeable() -> Iterator[OpInfoCall]:
        for call in sorted(calls, key=lambda call: _rank(call.elements)):
            try:
                yield _surveyed(op, call)
            except Unjudgeable as why:
                reasons.append(str(why))

    # Only a run shows how large a factory's sample is.
    is_factory = all(call.elements <= 1 for call in calls)
    chosen: list[OpInfoCall] = []
    for found in sorted(judgeable(), key=lambda call: _rank(call.results)) if is_factory else judgeable():
        # Little may be judged on a random sample, so one of those leaves room for another kind.
        if depth == "full" or not (found.is_random and any(other.is_random for other in chosen)):
            chosen.append(found)
        if len(chosen) >= _MOST_SAMPLES[depth]:
            break
    if not chosen:
        raise Unjudgeable(next((reason for reason in reasons if reason != _NO_ELEMENTS), _NO_ELEMENTS))
    return chosen


def _rank(elements: int) -> tuple[bool, int]:
    return elements > SMALL, -elements


class _Watch(OpMode):
    def __init__(self) -> None:
        super().__init__()
        self.unwritten: set[torch.UntypedStorage] = set()
        self.addressed: set[torch.UntypedStorage] = set()  # read by strides, and not by elements
        self.operands: set[torch.UntypedStorage] = set()
        self.has_sparse = False

    def handle(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.run(*args, **kwargs)
        self.has_sparse |= any(out.layout != torch.strided for out in tensors_in(result))
        if self.has_sparse:
            return result
        if op.name != "_local_scalar_dense":
            self.operands |= {tensor.untyped_storage() for tensor in tensors_in([*args, *kwargs.values()])}
        if "empty" in op.name:
            self.unwritten.add(result.untyped_storage())
        if op.name.startswith("as_strided"):
            self.addressed.add(args[0].untyped_storage())
        for name in op.written:
            self.unwritten -= {tensor.untyped_storage() for tensor in tensors_in(op.bind(args, kwargs).get(name))}
        return result

    def is_read_as_numbers(self, value: Any) -> bool:
        """Whether it is a tensor of integers that no kernel has been given."""
        return isinstance(value, Tensor) and not has_fractions(value) and value.untyped_storage() not in self.operands


def _surveyed(op: OpInfo, call: OpInfoCall) -> OpInfoCall:
    """With what the run has shown."""
    if any(tensor.layout != torch.strided for tensor in call.tensors.values()):
        raise Unjudgeable("it takes a sparse tensor")
    inputs = {name: _in_float64(value) for name, value in call.arguments.items()}
    args, kwargs = call.bound(inputs, "cpu")
    generator_state = torch.get_rng_state()
    try:
        with _Watch() as watch:
            returned = invoker(op)(*args, **kwargs)
    except Exception as error:
        raise Unjudgeable(f"it has no reference, since in float64 on the CPU it raises {summary_of(error)}") from None
    outputs = named_outputs(returned, (), (), torch.float64).values()
    if watch.has_sparse:
        raise Unjudgeable("it makes a sparse tensor")
    if not any(out.numel() for out in outputs):
        raise Unjudgeable(_NO_ELEMENTS)
    if all(out.untyped_storage() in watch.unwritten for out in outputs):
        raise Unjudgeable("it gives uninitialised memory")
    written = []
    for argument, value in inputs.items():
        for name, copy in named_tensors(argument, value).items():
            if copy.untyped_storage() in watch.addressed and _is_part(call.tensors[name]):
                raise Unjudgeable("it addresses the memory around its input")
            if not identical(copy, widened(call.tensors[name])):
                written.append(argument)
    return replace(
        call,
        mutates=tuple(written),
        on_cpu=tuple(name for name, value in inputs.items() if name != "input" and watch.is_read_as_numbers(value)),
        is_random=not torch.get_rng_state().equal(generator_state),
        results=sum(out.numel() for out in outputs),
    )


def _in_float64(argument: Any) -> Any:
    return with_tensors(argument, [widened(tensor.detach()) for tensor in named_tensors("", argument).values()])


def _is_part(tensor: Tensor) -> bool:
    return tensor.nbytes != tensor.untyped_storage().nbytes()
