"""At NaN and infinity a gradient has no one right value. But a kernel's vector body and its scalar tail must agree."""

import math

import torch

from ..inputs.sample import Sample
from ..oracle.formats import flat_array
from .context import Context
from .op_reference import OpExpectation
from .op_subject import OpSubject


def check_ends(context: Context, subject: OpSubject, sample: Sample, expected: OpExpectation) -> None:
    """The `nonfinite` suite has the same value first and last. This holds only an elementwise op to that."""
    tensors = [*sample.tensors.values(), *expected.outputs.values()]
    ends = [flat_array(tensor)[[0, -1]] for tensor in sample.tensors.values() if tensor.numel()]
    is_symmetric = all(
        (math.isinf(first) and first == last) or (math.isnan(first) and math.isnan(last)) for first, last in ends
    )
    is_alike = len({tensor.shape for tensor in tensors}) == 1 and tensors[0].numel() > 1
    if not (sample.gradients and expected.findings.is_elementwise and is_alike and is_symmetric):
        return
    with context.stages.running("subject"):
        run = subject.start(sample, "ends")
        ones = {name: torch.ones_like(out) for name, out in run.outputs().items() if out.is_floating_point()}
        grads = subject.backward(run, ones)
    for name, grad in grads.items():
        context.tally.covers(name)
        first, last = flat_array(grad)[[0, -1]]
        if not (math.isclose(first, last, rel_tol=0.05) or (math.isnan(first) and math.isnan(last))):
            detail = (
                f"{name} is {first:g} at the first element and {last:g} at the last, for the same input {ends[0][0]}"
            )
            context.tally.fail("nonfinite", name, detail=detail)
