"""The check of a function on a caller's own tensors."""

import copy
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module

from ...errors import CaseError, Problem
from ...inputs.given import given_samples
from ...inputs.nesting import is_cache, named_tensors, out_of_reach
from ...inputs.protocol import latest_protocol
from ...inputs.sample import Given, Sample
from ...numerics.subclasses import is_encoded
from ...plan.check import Check
from ...plan.execution import Execution
from ...results.result import Result
from ...spec import resolve
from ...spec.fields import listed
from ...spec.quantisation import Quantisation
from ...spec.sizes import size_text
from ...subjects import devices
from ..common.execute import Context, execute
from ..common.reference_device import NeedsRoom, OffDevice, may_run_beside_subject
from . import memory
from .calling import Caller, Op, is_module_class
from .encodings import Encodings
from .loop import OpCheck
from .probes import PROBES

# The subject's own allocations come on top of the limit.
_SHARE_OF_FREE_MEMORY = 0.5
_GIB = 2**30


@dataclass(frozen=True)
class DirectCall:
    """`op(*positional.values(), **keywords)`. The tensors among the arguments are the inputs, by the same names."""

    op: Any
    reference: Any  # None if the op is its own
    positional: Mapping[str, Any]
    keywords: Mapping[str, Any]
    inputs: Mapping[str, Given]
    in_fp4: Collection[str] = ()  # the inputs that are given as their bytes
    grad: Collection[str] | None = None  # the inputs and parameters that get a gradient, if not all
    upstream: Mapping[str, Tensor] | None = None  # by output, if they are not drawn
    may_return_more: bool = True  # the op, than its reference

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.positional, **self.keywords}

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for given in self.inputs.values() for tensor in listed(given.value)]

    @property
    def encoded(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, value in self.arguments.items():
            found |= named_tensors(name, value, is_encoded)
        return found


class _DirectCaller(Caller):
    def __init__(self, check: Check, call: DirectCall, *, is_reference: bool) -> None:
        is_formula = is_reference and call.reference is not None
        target = call.reference if is_formula else call.op
        if isinstance(target, str):
            target = resolve.target(target, Path.cwd(), is_subject=not is_reference)
        if is_module_class(target):
            raise TypeError(f"{target.__name__} is a module class; give an instance of it")
        encodings = Encodings(check, dict.fromkeys(call.in_fp4, Quantisation("e2m1")), ())
        super().__init__(check, target, is_reference=is_reference, is_formula=is_formula, encodings=encodings)
        self._call = call

    def arguments(self, sample: Sample, inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        def argument(name: str, value: Any) -> Any:
            return inputs[name] if name in inputs else copy.deepcopy(value) if is_cache(value) else value

        args = [argument(name, value) for name, value in self._call.positional.items()]
        return args, {name: argument(name, value) for name, value in self._call.keywords.items()}


def run_call(check: Check, call: DirectCall, how: Execution) -> Result:
    if check.device == "cpu":
        return _run(check, call, replace(how, may_take_more=False))
    parameters = call.op.parameters() if isinstance(call.op, Module) else ()
    how = replace(how, elements=sum(tensor.numel() for tensor in (*call.tensors, *parameters)))
    with suppress(NeedsRoom):
        return _run(check, call, how)
    how = replace(how, may_take_more=False)
    result = _with_more_room(check, call, how)
    return _run(check, call, how) if result is None else result


def _with_more_room(check: Check, call: DirectCall, how: Execution) -> Result | None:
    """None unless the subject's accelerator has more to spare, and the reference can run there. The host may not."""
    if not may_run_beside_subject(check, how):
        return None
    spare = _SHARE_OF_FREE_MEMORY * devices.free_memory(check.device)
    if not how.max_memory + _GIB <= spare < math.inf:
        return None
    limit = int(spare) // _GIB * _GIB
    try:
        result = _run(check, call, replace(how, max_memory=limit, reference_device=check.device, may_fall_back=False))
    except OffDevice:
        return None
    finally:
        devices.release_memory(check.device)
    note = f"the usual limit on memory was too low, so the check could take {size_text(limit)} of {check.device}"
    return result.model_copy(update={"notes": [*result.notes, note]})


def _run(check: Check, call: DirectCall, how: Execution) -> Result:
    has_reference = call.reference is not None
    op = Op(
        subject=lambda: _DirectCaller(check, call, is_reference=False),
        reference=lambda: _DirectCaller(check, call, is_reference=True),
        # References are torch code, except for another framework's subject that is its own.
        reference_backend=check.backend if check.traits.framework and not has_reference else "eager",
        has_reference=has_reference,
        is_own_reference=not has_reference or call.reference is call.op,
        may_return_more=call.may_return_more,
        has_chosen_gradients=call.grad is not None,
    )

    def body(context: Context) -> None:
        _require_room(check, call, how)
        context.builder.defer_explanations(how.max_memory)
        loop = OpCheck(context, op)
        if not has_reference:
            context.note_own_reference(has_examples=False)
        module = loop.subject.module({})
        _doubt_gradients(context, call)
        samples = given_samples(check.settings, call.inputs, module, context.reference_device, call.grad, call.upstream)
        loop.run(replace(sample, encoded_inputs=call.encoded) for sample in samples)
        context.builder.require_named_outputs(call.inputs, op.extras.names)

    return execute(check, body, how, latest_protocol("standard", PROBES, how.max_memory))


def _doubt_gradients(context: Context, call: DirectCall) -> None:
    hidden = [path for name, value in call.arguments.items() for path in out_of_reach(name, value)]
    if hidden and context.check.settings.backward and call.grad is None:
        context.builder.cannot_pass(
            f"the gradient of {hidden[0]} was not checked, since it lies inside an object; "
            "pass it as a tensor, or in a list, a dict or a dataclass, or turn its requires_grad off"
        )


def _require_room(check: Check, call: DirectCall, how: Execution) -> None:
    """Before anything is copied, since an expanded tensor is far larger than its memory."""
    if memory.to_run(call.tensors) > how.max_memory:
        if how.may_take_more:
            raise NeedsRoom
        why = memory.refusal(check, how.max_memory, "even to run the subject")
        raise CaseError([Problem(f"a sample {why}", ("inputs",))])
