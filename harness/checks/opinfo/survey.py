"""What a plain run on the CPU shows of an op on one sample. No op is known by its name."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...inputs.nesting import named_tensors, with_tensors
from ...numerics.formats import CPU, widened
from ...oracle.call import tensors_in
from ...oracle.private import Op, OpMode, steps_of
from ...oracle.rules.registry import EXACT, rule_for
from ..common.compare import identical
from ..result.faults import summary_of
from .calls import OpInfoCall, invoker
from .private import OpInfo


class Unjudgeable(Exception):
    """Says why nothing can be judged on a sample."""


class _Watch(OpMode):
    def __init__(self) -> None:
        super().__init__()
        self.unwritten: set[torch.UntypedStorage] = set()
        self.addressed: set[torch.UntypedStorage] = set()  # read by strides, and not by elements

    def handle(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.run(*args, **kwargs)
        if "empty" in op.name:
            self.unwritten.add(result.untyped_storage())
        if op.name.startswith("as_strided"):
            self.addressed.add(args[0].untyped_storage())
        for name in op.written:
            self.unwritten -= {tensor.untyped_storage() for tensor in tensors_in(op.bind(args, kwargs).get(name))}
        return result


class _Kernels(OpMode):
    """Counts those that round their result to 16 bits."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def handle(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if rule_for(op) is None and not op.is_view and (steps := steps_of(op)) is not None:
            with self:
                return steps(*args, **kwargs)
        result = op.run(*args, **kwargs)
        is_narrow = any(out.dtype in (torch.float16, torch.bfloat16) for out in tensors_in(result))
        self.count += is_narrow and not (op.is_view or rule_for(op) in EXACT)
        return result


class _Run(NamedTuple):
    inputs: dict[str, dict[str, Tensor]]  # the copies that the op got, by argument
    outputs: list[Tensor]


def _run(op: OpInfo, call: OpInfoCall, copy: Callable[[Tensor], Tensor], mode: OpMode) -> _Run:
    inputs = {}
    for name, value in call.arguments.items():
        inputs[name] = with_tensors(value, [copy(tensor.detach()) for tensor in named_tensors(name, value).values()])
    args, kwargs = call.bound(inputs, "cpu")
    with mode:
        result = invoker(op)(*args, **kwargs)
    numbers = [torch.tensor(result)] if isinstance(result, int | float | torch.Size) else []
    copies = {name: named_tensors(name, value) for name, value in inputs.items()}
    return _Run(copies, numbers or list(named_tensors("", result).values()))


def written_arguments(op: OpInfo, call: OpInfoCall) -> tuple[str, ...]:
    """Those that the op writes to in float64. Raises `Unjudgeable`."""
    if any(tensor.layout != torch.strided for tensor in call.tensors.values()):
        raise Unjudgeable("it takes a sparse tensor")
    watch = _Watch()
    try:
        run = _run(op, call, lambda tensor: widened(tensor, CPU), watch)
    except Exception as error:
        raise Unjudgeable(f"it has no reference, since in float64 on the CPU it raises {summary_of(error)}") from None
    if any(out.layout != torch.strided for out in run.outputs):
        raise Unjudgeable("it gives a sparse tensor")
    if not any(out.numel() for out in run.outputs):
        raise Unjudgeable("its results have no elements")
    if all(out.untyped_storage() in watch.unwritten for out in run.outputs):
        raise Unjudgeable("it gives uninitialised memory")
    written = []
    for argument, copies in run.inputs.items():
        for name, copy in copies.items():
            own = call.tensors[name]
            if copy.untyped_storage() in watch.addressed and own.nbytes != own.untyped_storage().nbytes():
                raise Unjudgeable("it addresses the memory around its input")
            if not identical(copy, widened(own, CPU)):
                written.append(argument)
    return tuple(written)


def is_several_kernels(op: OpInfo, call: OpInfoCall) -> bool:
    """Whether torch builds the op from others, and hands their results on in 16 bits."""
    kernels = _Kernels()
    try:
        _run(op, call, torch.clone, kernels)
    except Exception:
        # The CPU may lack a kernel that the device has. If not, the check itself meets this exception.
        return False
    return kernels.count > 1
