"""One call at full size for the gradients that only a smaller call could have judged. They must at least be numbers."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from torch import Tensor

from ...inputs.sample import Sample
from ...inputs.upstream import upstream_for
from ...plan.execution import Actor
from ..common.execute import Context
from .subject import OpSubject


def look_for_nan(context: Context, subject: OpSubject, sample: Sample, names: Collection[str]) -> None:
    """With no reference at this size, a NaN proves no fault. It only rules out a pass."""
    if not sample.where.typical or sample.repeats_forward or _any_nan(sample.tensors.values()):
        return
    # A table of values takes no float64 copy of a large output.
    sample = replace(sample.with_gradients(names), upstream=replace(sample.upstream, is_tabulated=True))
    with context.log.optional(), context.stages.running(Actor.SUBJECT):
        run = subject.start(sample, "whole")
        for key, gradient in subject.backward(run, upstream_for(context.check, sample, run.outputs)).items():
            if _any_nan([gradient]):
                context.builder.cannot_pass(f"{key} holds NaN at full size, where it is too large to be judged")


def _any_nan(tensors: Iterable[Tensor]) -> bool:
    floats = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.element_size() > 1]
    return any(tensor.numel() and tensor.amax().isnan() for tensor in floats)
