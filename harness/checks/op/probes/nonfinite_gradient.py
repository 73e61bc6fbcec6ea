"""At NaN and infinity a gradient has no one right value. But a kernel's vector body and its scalar tail must agree."""

import math

import torch

from ....numerics.spacing import flat
from ....plan.execution import Actor
from ....verdict.ratios import same
from ...result.faults import Fault
from .base import Judged, Probe


class NonfiniteGradient(Probe):
    """The `nonfinite` suite has the same value first and last. This holds only an elementwise op to that."""

    def after(self, judged: Judged) -> None:
        sample, expected = judged.drawn, judged.found.expected
        if not (sample.special and sample.signature.gradients and expected.findings.is_elementwise):
            return
        tensors = [*sample.tensors.values(), *expected.outputs.values()]
        if len({tensor.shape for tensor in tensors}) > 1 or tensors[0].numel() < 2:
            return
        inputs = [flat(tensor)[[0, -1]] for tensor in sample.tensors.values()]
        if any(math.isfinite(first) or not same(first, last) for first, last in inputs):
            return
        with self.context.stages.running(Actor.SUBJECT):
            run = self.subject.start(sample, "ends")
            ones = {key: torch.ones_like(out) for key, out in run.outputs.items() if out.is_floating_point()}
            grads = self.subject.backward(run, ones)
        for key, grad in grads.items():
            self.context.builder.covers(key)
            first, last = flat(grad)[[0, -1]]
            if not (math.isclose(first, last, rel_tol=0.05) or same(first, last)):
                detail = f"{key} is {first:g} at the first element and {last:g} at the last"
                self.context.builder.fail(Fault("nonfinite", key, f"{detail}, for the same input {inputs[0][0]}"))
