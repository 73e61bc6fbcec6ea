"""Decides whether a kernel is expected to keep the state of a recurrence, and some exponents, in fp32."""

from collections.abc import Mapping

from torch import Tensor

from ...numerics.formats import Format
from ...plan.check import Check, OutputKey
from .reference import OpExpectation
from .roundings import has_bits_of

# In eps of an output's rms. A reference that errs more than this rounds its own state, or its gates.
_NOISY = 0.5
# Logits in 16 bits alone cost a loss about half as much.
_NOISY_BY_EXPONENTS = 1.0


def as_promised(
    check: Check, expected: OpExpectation, outputs: Mapping[OutputKey, Tensor], *, is_own_reference: bool
) -> OpExpectation:
    """The twin that keeps those steps wide, unless the case or the reference gives a reason for more roundings.

    `outputs` are those of the subject's forward.
    """
    if check.intermediates.model_fields_set or is_own_reference or expected.findings.has_marker:
        return expected
    if expected.keeps_steps_wide or not expected.has_wide_steps:
        return expected
    for key, eager in expected.eager_forward.items():
        is_like_eager = key in outputs and eager.is_floating_point() and has_bits_of(outputs[key], [eager])
        if is_like_eager and expected.has_recurrence:
            return expected
        # One other rounding changes all the bits of a loss.
        is_loss_in_16_bits = eager.element_size() == 2 and expected.findings.may_be_fused_loss
        if (is_like_eager or is_loss_in_16_bits) and not expected.has_recurrence and _may_round_exponents(expected):
            return expected
        if expected.marked_casts and _is_noisy(eager, key, expected, _NOISY):
            return expected
    # It is made last, so that it inherits the eager run and the casts.
    return expected.with_steps_kept_wide


def _may_round_exponents(expected: OpExpectation) -> bool:
    """Whether the reference does, when it runs in the tested dtype."""
    results = expected.eager_outputs.items()
    return not results or any(_is_noisy(eager, key, expected, _NOISY_BY_EXPONENTS) for key, eager in results)


def _is_noisy(eager: Tensor, key: OutputKey, expected: OpExpectation, most: float) -> bool:
    want = expected.outputs.get(key)
    if want is None or want.shape != eager.shape or not eager.is_floating_point():
        return False
    error = float((eager.to(want) - want).square().mean().sqrt())
    return not error <= most * Format.of(expected.dtype).eps * expected.extent(key).rms
