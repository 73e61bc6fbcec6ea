"""Tells when the second upstream gradient of `harness.check` is not worth another run of the reference."""

from torch import Tensor

from ...inputs.sample import Sample
from ...numerics.formats import widened
from ...plan.execution import Actor
from ...subjects.devices import is_fatal
from ..common.compare import identical
from ..common.execute import Context
from ..result.faults import StageError
from .probes.base import Judged
from .subject import OpSubject, gradient_keys

# It changes the sign and the size of each value in a backward, and no rounding.
_FACTOR = -2.0


def is_needless(context: Context, subject: OpSubject, sample: Sample, first: Judged) -> bool:
    """`sample` has the first upstream gradient. `first` is that sample once it is judged, or the last of its parts."""
    part, expected, builder = first.found.sample, first.found.expected, context.builder
    is_lone_loss = sum(values.numel() for values in first.upstream.values()) == 1
    if is_lone_loss and (part.rows is not None or part.cut_inputs):
        return True
    if first.is_small:
        return False
    are_all_wrong = all(map(builder.misses_every_bound, gradient_keys(sample, expected.forward)))
    is_forward_wrong = any(map(builder.misses_every_bound, expected.forward))
    if (are_all_wrong or is_forward_wrong) and expected.is_deep and builder.fails_for_any_fault:
        # The whole ensemble would run again, only to fail them again, or to fail what follows from that forward.
        return True
    return is_lone_loss and builder.passes_so_far and _scales_with_upstream(context, subject, first)


def _scales_with_upstream(context: Context, subject: OpSubject, first: Judged) -> bool:
    """A lone loss's upstream gradient is only a factor, and the subject can show by itself that it treats it so."""
    if first.has_other_masks:
        return False
    try:
        with context.stages.running(Actor.SUBJECT):
            run = subject.start(first.found.sample, "scaled")
            outputs = dict(run.outputs)
            gradients = subject.backward(run, {key: _scaled(values) for key, values in first.upstream.items()})
            if run.damage():
                return False
    except StageError as error:
        if is_fatal(error.cause):
            raise
        return False
    again = outputs | gradients
    for key, before in first.found.outputs.items():
        if key not in again or not identical(again[key], _scaled(before) if key.is_gradient else before):
            return False
    return True


def _scaled(values: Tensor) -> Tensor:
    """torch cannot multiply in fp8."""
    return (widened(values, values.device) * _FACTOR).to(values.dtype)
