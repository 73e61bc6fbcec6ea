"""Puts NaN in the elements on which the reference does not depend, as an unused cache slot may hold."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ....inputs.altered import with_nan
from ....inputs.rows import may_index
from ....plan.check import gradient_key
from ....plan.execution import Actor
from ....subjects.devices import is_fatal
from ...common.compare import identical
from ...result.faults import StageError
from ..dependence import Dependence, Masks, Unknowable
from ..padding import Padding
from ..subject import Outputs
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
        if not candidates or not self._is_suspect(judged, self._changed(judged, candidates, padding)):
            return
        with running(Actor.REFERENCE):
            try:
                masks = padding.among(candidates)
                is_read = bool(masks) and (padding.is_read(masks) or _spoils_training(judged, masks, padding))
            except Unknowable:
                return
        if is_read:
            names = " and ".join(masks)
            builder.note(f"padding must be finite: both sides read unused elements of {names}")
        elif masks and self.subject.hands_nonfinite_to_attention(with_nan(judged.found.sample, masks)):
            builder.note("padding must be finite: torch's attention reads masked keys and values")
        elif masks:
            self._blame(judged, masks, padding)

    def _blame(self, judged: Judged, masks: Masks, padding: Padding) -> None:
        """One input, if one is enough."""
        for names in dict.fromkeys([*((name,) for name in masks), tuple(masks)]):
            changed = self._changed(judged, {name: masks[name] for name in names}, padding)
            if faults := self.newly_wrong(judged, changed):
                detail = (
                    f"the kernel reads unused elements of {' and '.join(names)}: "
                    f"when the harness puts NaN in them, {faults[0].output} goes wrong; padding: finite allows that"
                )
                setup = {"inputs": list(names)}
                first = masks[names[0]].nonzero()[0].tolist()
                hint = f"the reference does not use {names[0]}{first}, for example"
                self.context.builder.fail(
                    replace(faults[0], detail=detail, hint=hint, probe=UNUSED_ELEMENTS, setup=setup)
                )
                return

    def _changed(self, judged: Judged, masks: Masks, padding: Padding) -> Outputs:
        """The outputs and gradients whose bits change under NaN in those elements, though the reference's may not."""
        first, running = judged.found, self.context.stages.running
        with running(Actor.SUBJECT):
            run = self.subject.start(with_nan(first.sample, masks), UNUSED_ELEMENTS)
            outputs = dict(run.outputs)
            if judged.upstream:
                outputs |= self.subject.backward(run, judged.upstream)
        # The gradient of an element that is NaN may be anything.
        counted = {**padding.watched, **{gradient_key(name): ~mask for name, mask in masks.items()}}
        for key, mask in counted.items():
            if key in judged.sound and key in outputs and outputs[key].shape == mask.shape and not mask.all():
                outputs[key] = torch.where(mask, outputs[key], first.outputs[key])
        keys = [key for key in judged.sound if key in outputs and not identical(outputs[key], first.outputs[key])]
        of_forward = {key: outputs[key] for key in keys if not key.is_gradient}
        with running(Actor.REFERENCE), suppress(Unknowable):
            if len(of_forward) < len(keys) and not padding.spoils_gradients(masks, judged.upstream):
                return {key: outputs[key] for key in keys}
        return of_forward

    def _is_suspect(self, judged: Judged, changed: Outputs) -> bool:
        """To fail a NaN takes the whole ensemble, and it mostly turns out to be allowed."""
        passed = [key for key in changed if self.judge.has_passed(key, judged.found.outputs[key])]
        if any(changed[key].isnan().sum() > judged.found.outputs[key].isnan().sum() for key in passed):
            return True
        return bool(self.newly_wrong(judged, changed))


def _spoils_training(judged: Judged, masks: Masks, padding: Padding) -> bool:
    """A loss is there for its gradients. If the reference's own would be NaN, nobody has such padding."""
    labels = [tensor for tensor in judged.found.sample.tensors.values() if may_index(tensor)]
    reduced = [one for one in judged.upstream.values() if all(one.numel() < mask.numel() for mask in masks.values())]
    is_loss = any(_may_be_loss(gradient, labels) for gradient in reduced)
    return is_loss and padding.spoils_training(masks, judged.upstream)


def _may_be_loss(output: Tensor, labels: list[Tensor]) -> bool:
    """One number in all, or one for each label, or for each sequence of labels."""
    return output.numel() == 1 or any(output.numel() in (one.numel(), one.shape[:-1].numel()) for one in labels)


def _may_have_padding(judged: Judged) -> bool:
    """What can be told at no cost."""
    sample, expected = judged.found.sample, judged.found.expected
    findings, floats = expected.findings, [name for name, t in sample.tensors.items() if t.is_floating_point()]
    has_indices = len(floats) < len(sample.tensors)
    if not judged.is_within(_MOST_ELEMENTS if has_indices else _MOST_WITHOUT_INDICES):
        return False
    # Where logits tie, a kernel may rightly read an expert that the reference never picks.
    if (findings.is_elementwise or findings.doubt) and not has_indices:
        return False
    if findings.random_note or findings.left_torch:
        return False
    if not judged.sound or expected.spreads_nan:
        return False
    inputs = [name for name in floats if name not in sample.signature.state]
    grads = [expected.outputs.get(gradient_key(name)) for name in inputs]
    return bool(sample.signature.mutable) or any(grad is None or not grad.all() for grad in grads)
