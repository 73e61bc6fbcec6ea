"""The inputs by which torch refuses to differentiate, such as running statistics and class weights."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...inputs.sample import Sample
from ...inputs.upstream import upstream_for
from ...oracle.plain import TooLarge
from ...plan.execution import Actor
from ...subjects.devices import is_fatal
from ..common.execute import Context
from ..result.faults import StageError, StartAgain
from .memory import run_plainly
from .reference import OpReference
from .subclasses import activation_format
from .subject import OpSubject

_DECLARED = re.compile(r"is not differentiable with respect to argument")
# If only one side says this, the other has a gradient that somebody may rely on.
_UNIMPLEMENTED = re.compile(r"derivative for .* is not implemented")


class _Trial(NamedTuple):
    raised: str = ""
    has_gradient: bool = False


class Undifferentiable:
    """torch's message has its own name for the argument, so each input is tried alone.

    One that also reaches a result in another way is not left out, since that would hide a gradient that matters.
    """

    def __init__(self, context: Context, subject: OpSubject, reference: OpReference) -> None:
        self._context, self._subject, self._reference = context, subject, reference
        self._names: set[str] = set()

    def left_out(self, sample: Sample) -> Sample:
        """Without the gradients of those that have been found, and without any through a quantised activation."""
        builder, encoded = self._context.builder, sample.encoded
        if self._context.check.settings.backward and not self._subject.op.has_chosen_gradients:
            if quantising := [name for name, tensor in encoded.items() if activation_format(tensor)]:
                builder.note(f"{quantising[0]} quantises its activations for inference, so no gradient was checked")
                return sample.forward_only()
            if trained := [name for name, tensor in encoded.items() if tensor.requires_grad]:
                builder.cannot_pass(
                    f"the gradient of {trained[0]} was not checked, since it is an encoded tensor; "
                    "turn its requires_grad off"
                )
        return sample.with_gradients(name for name in sample.signature.gradients if name not in self._names)

    def look_into(self, error: StageError, sample: Sample) -> None:
        """Raises `StartAgain` if such inputs are its cause."""
        if not (_DECLARED.search(str(error.cause)) or _UNIMPLEMENTED.search(str(error.cause))):
            return
        found = [name for name in sample.signature.gradients if self._is_refused(sample.with_gradients([name]))]
        if found:
            self._names.update(found)
            raise StartAgain(f"torch does not differentiate by {', '.join(found)}, so no such gradient was checked")

    def _is_refused(self, sample: Sample) -> bool:
        """The sample has a single gradient."""
        sides = {Actor.SUBJECT: self._run_subject, Actor.REFERENCE: self._run_reference}
        messages = {actor: self._tried(actor, run, sample).raised for actor, run in sides.items()}
        refusing = [actor for actor, message in messages.items() if _DECLARED.search(message)]
        for actor in refusing:
            with _Detaching():
                has_another_way = self._tried(actor, sides[actor], sample).has_gradient
            if has_another_way:
                self._context.builder.hint(
                    f"{sample.signature.gradients[0]} also reaches the {actor}'s result where torch does "
                    "differentiate; detach it in the argument that torch refuses, or ask for no gradient of it"
                )
                return False
        return bool(refusing) or all(map(_UNIMPLEMENTED.search, messages.values()))

    def _tried(self, actor: Actor, run: Callable[[Sample], bool], sample: Sample) -> _Trial:
        with self._context.stages.running(actor):
            try:
                return _Trial(has_gradient=run(sample))
            except (Exception, TooLarge) as error:
                if is_fatal(error):
                    raise
                return _Trial(raised=str(error))

    def _run_subject(self, sample: Sample) -> bool:
        run = self._subject.start(sample, "alone")
        run.backward(upstream_for(self._context.check, sample, run.outputs))
        return any(key.path not in sample.signature.mutable for key in run.differentiable())

    def _run_reference(self, sample: Sample) -> bool:
        result = run_plainly(self._reference, sample, self._context.protocol.max_memory)
        result.gradients({name: torch.ones_like(out) for name, out in result.outputs.items()})
        return any(out.requires_grad for out in result.outputs.values())


class _Detaching(TorchFunctionMode):
    """Where torch refuses a call, this detaches as few of its arguments as will do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        places = [place for place, value in [*enumerate(args), *kwargs.items()] if _requires_grad(value)]
        for count in range(len(places)):
            for chosen in itertools.combinations(places, count):
                try:
                    return _call_detached(func, args, kwargs, chosen)
                except RuntimeError as error:
                    if not _DECLARED.search(str(error)):
                        raise
        return _call_detached(func, args, kwargs, places)


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _call_detached(func: Any, args: Any, kwargs: Mapping[str, Any], places: Collection[int | str]) -> Any:
    args = [value.detach() if place in places else value for place, value in enumerate(args)]
    return func(*args, **{name: value.detach() if name in places else value for name, value in kwargs.items()})
