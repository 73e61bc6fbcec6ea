"""Decides whether a kernel is expected to carry the state of a recurrence in fp32."""

from collections.abc import Mapping

from torch import Tensor

from ...numerics.formats import Format
from ...plan.check import Check, OutputKey
from .reference import OpExpectation
from .roundings import has_bits_of

# In eps of an output's rms. A reference that errs more than this rounds its own state, or its gates.
_NOISY = 0.5


def as_promised(
    check: Check, expected: OpExpectation, outputs: Mapping[OutputKey, Tensor], *, is_own_reference: bool
) -> OpExpectation:
    """The twin with wide states, unless the case or the reference gives a reason for more roundings.

    `outputs` are those of the subject's forward.
    """
    if check.intermediates.model_fields_set or is_own_reference or expected.findings.has_marker:
        return expected
    if expected.has_wide_states or not expected.has_recurrence:
        return expected
    for key, eager in expected.eager_forward.items():
        if key in outputs and eager.is_floating_point() and has_bits_of(outputs[key], [eager]):
            return expected
        if expected.marked_casts and _is_noisy(eager, key, expected):
            return expected
    # It is made last, so that it inherits the eager run and the casts.
    return expected.with_wide_states


def _is_noisy(eager: Tensor, key: OutputKey, expected: OpExpectation) -> bool:
    want = expected.outputs.get(key)
    if want is None or want.shape != eager.shape or not eager.is_floating_point():
        return False
    error = float((eager.to(want) - want).square().mean().sqrt())
    return not error <= _NOISY * Format.of(expected.dtype).eps * expected.extent(key).rms
