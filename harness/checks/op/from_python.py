"""The check of a function on a caller's own tensors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import CaseError, Problem
from ...inputs.given import given_samples
from ...inputs.nesting import out_of_reach
from ...inputs.protocol import latest_protocol
from ...inputs.sample import Given, Sample
from ...plan.check import Check
from ...plan.execution import Execution
from ...results.result import Result
from ...spec import resolve
from ...spec.fields import listed
from ...spec.quantisation import Quantisation
from ..common.execute import Context, execute
from . import memory
from .calling import Caller, Op, is_module_class
from .encodings import Encodings
from .loop import OpCheck
from .probes import PROBES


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
    may_return_more: bool = True  # the op, than its reference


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
        args = [inputs.get(name, value) for name, value in self._call.positional.items()]
        return args, {name: inputs.get(name, value) for name, value in self._call.keywords.items()}


def run_call(check: Check, call: DirectCall, how: Execution) -> Result:
    has_reference = call.reference is not None
    op = Op(
        subject=lambda: _DirectCaller(check, call, is_reference=False),
        reference=lambda: _DirectCaller(check, call, is_reference=True),
        # References are torch code, except for another framework's subject that is its own.
        reference_backend=check.backend if check.traits.framework and not has_reference else "eager",
        has_reference=has_reference,
        is_own_reference=not has_reference or call.reference is call.op,
        may_return_more=call.may_return_more,
    )

    def body(context: Context) -> None:
        _require_room(check, call, how.max_memory)
        context.builder.defer_explanations(how.max_memory)
        loop = OpCheck(context, op)
        if not has_reference:
            context.note_own_reference(has_examples=False)
        _doubt_hidden_gradients(context, call)
        module = loop.subject.module({})
        loop.run(given_samples(check.settings, call.inputs, module, context.reference_device, call.grad))
        context.builder.require_named_outputs(call.inputs, op.extras.names)

    return execute(check, body, how, latest_protocol("standard", PROBES, how.max_memory))


def _doubt_hidden_gradients(context: Context, call: DirectCall) -> None:
    arguments = {**call.positional, **call.keywords}
    hidden = [path for name, value in arguments.items() for path in out_of_reach(name, value)]
    if hidden and context.check.settings.backward and call.grad is None:
        context.builder.cannot_pass(
            f"the gradient of {hidden[0]} was not checked, since it lies inside an object; "
            "pass it as a tensor, or in a list, a dict or a dataclass, or turn its requires_grad off"
        )


def _require_room(check: Check, call: DirectCall, max_memory: int) -> None:
    """Before anything is copied, since an expanded tensor is far larger than its memory."""
    tensors = [tensor for given in call.inputs.values() for tensor in listed(given.value)]
    if memory.to_run(tensors) > max_memory:
        why = memory.refusal(check, max_memory, "even to run the subject")
        raise CaseError([Problem(f"a sample {why}", ("inputs",))])
