"""An output must be the caller's own memory, unless the reference's is not either."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from .....numerics.formats import torch_dtype, widened
from .....oracle.tracing import on, plainly
from .....plan.check import output_key
from .....plan.execution import Actor
from .....subjects.guards import guarded_copies
from .....subjects.overlap import overlap
from ....common.compare import identical
from ....result.faults import Fault
from ...subject import Outputs
from .findings import Mechanism
from .trial import Trial, largest_change

_LATER_WRITE = "a write to one would change the other, and the reference keeps them apart"
OF_INPUT = Mechanism("alias_of_input", "alias", "with the input {other}", _LATER_WRITE)
OF_OUTPUT = Mechanism("alias_of_output", "alias", "with the output {other}", _LATER_WRITE)
OF_BUFFER = Mechanism("kept_buffer", "alias", "with a result of another call", "it is a buffer that the subject keeps")
OVERWRITTEN = Mechanism(
    "overwritten_result", "alias", "by a later call", "it lies in a buffer that the subject keeps and uses again"
)


def aliases_within(trial: Trial, slot: str) -> Iterator[Fault]:
    signature = trial.own.signature
    # A module's buffers are written to again, where a scratch input has been given away.
    given_away = {*signature.mutable, *signature.scratch} - set(signature.state)
    reference = _ReferenceMemory(trial)
    for name, other, is_input in trial.step("aliases", slot):
        is_meant = other in given_away or name in signature.mutable or trial.reference.is_the_subject
        # A cast to the dtype that its input has already is that input, as with `Tensor.to`.
        declared = trial.context.check.output(output_key(name)).dtype
        is_meant |= is_input and declared is not None and torch_dtype(declared) == trial.own.tensors[other].dtype
        if output_key(name) in trial.trusted and not is_meant and not reference.may_share(name, other, is_input):
            mechanism = OF_INPUT if is_input else OF_OUTPUT
            yield mechanism.fault(Fault("alias", output_key(name)), "shares its memory", other=other)


def overwritten(trial: Trial, before: Outputs, now: Outputs) -> Iterator[Fault]:
    """Nothing has been done to these results since they were read, but for other calls."""
    for key, tensor in before.items():
        if key in trial.trusted and not identical(tensor, now[key]):
            yield OVERWRITTEN.fault(largest_change(key, tensor, now[key]), "is overwritten")


def kept_buffers(trial: Trial, slot: str, later: str) -> Iterator[Fault]:
    """Even one that holds the same values for every call is spoilt by the first caller who writes to it."""
    reference = _ReferenceMemory(trial)
    for name in trial.step("shared_with", slot, later):
        if output_key(name) in trial.trusted and not trial.reference.is_the_subject and not reference.may_keep(name):
            yield OF_BUFFER.fault(Fault("alias", output_key(name)), "shares its memory")


class _ReferenceMemory:
    """Whether a cast or a reshape copies depends on the dtype and the strides, so it runs with the subject's too."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def may_share(self, name: str, other: str, is_input: bool) -> bool:
        for inputs, outputs in self._runs:
            theirs = (inputs if is_input else outputs).get(other)
            if name not in outputs or theirs is None or overlap(outputs[name], theirs):
                return True
        return not self._runs

    def may_keep(self, name: str) -> bool:
        pairs = zip(self._runs, self._run_both(), strict=False)
        both = [(first.get(name), second.get(name)) for (_, first), (_, second) in pairs]
        return not both or any(first is None or second is None or overlap(first, second) for first, second in both)

    @cached_property
    def _runs(self) -> list[tuple[Mapping[str, Tensor], Mapping[str, Tensor]]]:
        return self._run_both()

    def _run_both(self) -> list[tuple[Mapping[str, Tensor], Mapping[str, Tensor]]]:
        context, sample = self._trial.context, self._trial.own
        device, runs = torch.device(context.reference_device), []
        wide = {name: widened(tensor, device) for name, tensor in sample.tensors.items()}
        for tensors in (wide, sample.tensors):
            copies = guarded_copies(tensors, sample.layouts, context.reference_device)
            inputs = {name: copy.tensor for name, copy in copies.items()}
            # A reference need not run in the tested dtype.
            with context.stages.running(Actor.REFERENCE), suppress(Exception), on(device), plainly():
                runs.append((inputs, self._trial.reference(sample, inputs)))
        return list(runs)
