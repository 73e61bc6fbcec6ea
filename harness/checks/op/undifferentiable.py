"""The inputs by which torch refuses to differentiate, such as running statistics and class weights."""

import re
from collections.abc import Callable

import torch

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


class Undifferentiable:
    """torch's message has its own name for the argument, so each input is tried alone."""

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
        messages = [self._raised(Actor.SUBJECT, self._run_subject, sample)]
        messages.append(self._raised(Actor.REFERENCE, self._run_reference, sample))
        return any(map(_DECLARED.search, messages)) or all(map(_UNIMPLEMENTED.search, messages))

    def _raised(self, actor: Actor, run: Callable[[Sample], None], sample: Sample) -> str:
        with self._context.stages.running(actor):
            try:
                run(sample)
            except (Exception, TooLarge) as error:
                if is_fatal(error):
                    raise
                return str(error)
        return ""

    def _run_subject(self, sample: Sample) -> None:
        run = self._subject.start(sample, "alone")
        run.backward(upstream_for(self._context.check, sample, run.outputs))

    def _run_reference(self, sample: Sample) -> None:
        result = run_plainly(self._reference, sample, self._context.protocol.max_memory)
        result.gradients({name: torch.ones_like(out) for name, out in result.outputs.items()})
