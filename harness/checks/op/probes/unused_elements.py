"""Puts NaN in the elements on which the reference does not depend, as an unused cache slot may hold."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ....inputs.altered import with_nan
from ....plan.check import OutputKey, gradient_key
from ....plan.execution import Actor
from ....subjects.devices import is_fatal
from ...result.faults import Fault, StageError
from ..dependence import Dependence, Masks, Unknowable
from ..padding import Padding
from .base import Judged, OnFewSamples

UNUSED_ELEMENTS = "unused_elements"
# Without lengths, a mask or indices among its inputs, an op seldom has padding.
_MOST_WITHOUT_INDICES = 2**16
_MOST_ELEMENTS = 2**21


class UnusedElements(OnFewSamples):
    def probe(self, judged: Judged) -> None:
        context, sample = self.context, judged.found.sample
        if context.check.settings.padding != "any" or not _may_have_padding(judged):
            return
        # Which gradients are exactly zero may differ between machines.
        with context.log.optional():
            try:
                self._poison(judged, Padding(Dependence(sample, judged.found.expected)))
            except StageError as error:
                if is_fatal(error.cause):
                    raise
                context.builder.note(f"with NaN in unused elements of its inputs, {error.reason}")

    def _poison(self, judged: Judged, padding: Padding) -> None:
        builder, running = self.context.builder, self.context.stages.running
        candidates: Masks = {}
        with running(Actor.REFERENCE), suppress(Unknowable):
            candidates = padding.candidates()
        # The closer look at the reference costs more than the subject does, and few kernels need it.
        if not candidates or not self._faults(judged, candidates, padding.watched):
            return
        with running(Actor.REFERENCE):
            try:
                masks = padding.among(candidates)
                is_read = bool(masks) and padding.is_read(masks)
            except Unknowable:
                return
        if is_read:
            builder.note("padding must be finite: the subject reads it, and so does the reference")
        elif masks and self.subject.hands_nonfinite_to_attention(with_nan(judged.found.sample, masks)):
            builder.note("padding must be finite: torch's attention reads masked keys and values")
        elif masks:
            self._blame(judged, masks, padding.watched)

    def _blame(self, judged: Judged, masks: Masks, watched: Mapping[OutputKey, Tensor]) -> None:
        """One input, if one is enough."""
        for names in dict.fromkeys([*((name,) for name in masks), tuple(masks)]):
            if faults := self._faults(judged, {name: masks[name] for name in names}, watched):
                detail = (
                    f"the kernel reads unused elements of {' and '.join(names)}, and the case does not say "
                    f"padding: finite; a NaN there reaches {faults[0].output}"
                )
                setup = {"inputs": list(names)}
                first = masks[names[0]].nonzero()[0].tolist()
                hint = f"the reference does not use {names[0]}{first}, for example"
                self.context.builder.fail(
                    replace(faults[0], detail=detail, hint=hint, probe=UNUSED_ELEMENTS, setup=setup)
                )
                return

    def _faults(self, judged: Judged, masks: Masks, watched: Mapping[OutputKey, Tensor]) -> list[Fault]:
        first, running = judged.found, self.context.stages.running
        poisoned = with_nan(first.sample, masks)
        with running(Actor.SUBJECT):
            run = self.subject.start(poisoned, UNUSED_ELEMENTS)
            outputs = dict(run.outputs)
            if judged.upstream:
                outputs |= self.subject.backward(run, judged.upstream)
        # The gradient of an element that is NaN may be anything.
        counted = {**watched, **{gradient_key(name): ~mask for name, mask in masks.items()}}
        for key, mask in counted.items():
            if key in judged.sound and key in outputs and outputs[key].shape == mask.shape and not mask.all():
                outputs[key] = torch.where(mask, outputs[key], first.outputs[key])
        faults = self.newly_wrong(judged, outputs)
        in_forward = [fault for fault in faults if fault.output and not fault.output.is_gradient]
        if in_forward or not faults:
            return in_forward
        # Autograd multiplies by the zeros of a mask, so a reference's backward often reads what its forward does not.
        with running(Actor.REFERENCE):
            own = first.expected.for_sample(self.context.check, poisoned).outputs
        is_clean = all(not (out.isnan() & counted.get(key, True)).any() for key, out in own.items() if key.is_gradient)
        return faults if is_clean else []


def _may_have_padding(judged: Judged) -> bool:
    """What can be told at no cost."""
    sample, expected = judged.found.sample, judged.found.expected
    findings, floats = expected.findings, [name for name, t in sample.tensors.items() if t.is_floating_point()]
    has_indices = len(floats) < len(sample.tensors)
    if not judged.is_within(_MOST_ELEMENTS if has_indices else _MOST_WITHOUT_INDICES):
        return False
    if (findings.is_elementwise and not has_indices) or findings.random_note or findings.left_torch:
        return False
    if not judged.sound or expected.spreads_nan:
        return False
    inputs = [name for name in floats if name not in sample.signature.state]
    grads = [expected.outputs.get(gradient_key(name)) for name in inputs]
    return bool(sample.signature.mutable) or any(grad is None or not grad.all() for grad in grads)
