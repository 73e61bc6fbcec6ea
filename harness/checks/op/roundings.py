"""The roundings to 16 bits that good kernels make, which a case that states no promise is allowed."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...numerics.pieces import in_blocks
from ...numerics.spacing import elements
from ...oracle.roundoff import OPERANDS
from ...plan.check import Check, OutputKey
from ...verdict.ratios import same
from .reference import OpExpectation

# Attention is one kernel, and has two.
_MATMULS_OF_A_BLOCK = 3
# Another order of a sum in fp32 moves a few results by an ulp.
_SAME_SHARE = 0.99


class Rounding(NamedTuple):
    promise: str  # whose bound allows it
    where: str


def is_fp32_by_default(check: Check, key: OutputKey) -> bool:
    is_stated = "forward" in check.intermediates.model_fields_set
    return not is_stated and check.promise(key) == "fp32" and check.tolerance(key).derived


def widest_promise(check: Check, key: OutputKey, expected: OpExpectation, *, is_own_reference: bool) -> str:
    """What any kernel's output would be held to."""
    may_round = expected.dtype.itemsize == 2 and is_fp32_by_default(check, key)
    rounding = in_any_kernel(expected, is_own_reference=is_own_reference) if may_round else None
    return check.promise(key) if rounding is None else rounding.promise


def usual_roundings(
    got: Tensor, key: OutputKey, expected: OpExpectation, *, is_own_reference: bool
) -> Iterator[Rounding]:
    """Those that the reference gives a reason for, the narrowest first. One with a marker has named its own."""
    if expected.findings.has_marker and not expected.has_encoded:
        return
    if (rounding := in_any_kernel(expected, is_own_reference=is_own_reference)) is not None:
        yield rounding
    eager = expected.eager_forward.get(key) if expected.has_separate_reference else None
    if eager is None:
        return
    if has_bits_of(got, [eager]):
        yield Rounding("low", "as the reference does in this dtype")
        return
    contracted = [forward[key] for forward in expected.contracted_forwards if key in forward]
    if contracted and has_bits_of(got, [eager, *contracted]):
        yield Rounding("low", "as the reference does in this dtype once its products are fused into its sums")


def has_bits_of(got: Tensor, candidates: Sequence[Tensor]) -> bool:
    """Whether nearly every element is that of one of the candidates."""
    if any(candidate.shape != got.shape for candidate in candidates):
        return False
    count = 0
    for ours, *theirs in in_blocks(got, *(candidate.to(got.dtype) for candidate in candidates)):
        is_same = torch.stack([same(ours, block) for block in theirs]).any(0)
        count += int(is_same.count_nonzero())
    return count >= _SAME_SHARE * elements(got).numel()


def has_wide_scores(check: Check, got: Tensor, key: OutputKey, expected: OpExpectation) -> bool:
    """Whether an ordinary sample shows that this is an attention in which nothing before the softmax may round."""
    findings = expected.findings
    if key.is_gradient or check.promise(key) == "low" or expected.dtype.itemsize != 2:
        return False
    if not (expected.has_separate_reference and findings.has_scores_of_inputs):
        return False
    if findings.has_marker or findings.has_mask:
        return False
    # A cast may be of the scores, and so may a step of the reference that the kernel reproduces.
    if expected.marked_casts or (eager := expected.eager_forward.get(key)) is None:
        return False
    return not has_bits_of(got, [eager])


def in_any_step(expected: OpExpectation, *, is_own_reference: bool) -> Rounding | None:
    """If the reference's own steps give a reason for all that `low` allows."""
    rounding = _reason_for_any_step(expected, is_own_reference=is_own_reference)
    if rounding is not None and expected.keeps_steps_wide and expected.carries_state:
        return Rounding("low", "anywhere but in the gates and the carried state of a recurrence")
    return rounding


def _reason_for_any_step(expected: OpExpectation, *, is_own_reference: bool) -> Rounding | None:
    findings = expected.findings
    if expected.has_encoded:
        return Rounding("low", "between the steps that a tensor subclass takes")
    if findings.has_marker:
        return None
    if findings.has_mask:
        return Rounding("low", "around a dropout, as torch rounds its scale")
    if (is_own_reference and _is_several_kernels(expected)) or findings.matmuls >= _MATMULS_OF_A_BLOCK:
        return Rounding("low", "between the steps of a whole block")
    if findings.reads_state:
        return Rounding("low", "anywhere, since a chunked kernel makes matmuls of a recurrence over outer products")
    if findings.matmuls == 2 and not findings.matmuls_before_activation:
        return Rounding("low", "anywhere, since two matmuls with no activation between them can be regrouped")
    return None


def in_any_kernel(expected: OpExpectation, *, is_own_reference: bool) -> Rounding | None:
    """What the reference's own steps give a reason for."""
    findings = expected.findings
    if (anywhere := in_any_step(expected, is_own_reference=is_own_reference)) is not None or findings.has_marker:
        return anywhere
    places = []
    if findings.matmuls:
        places.append("in a matmul's operands, as tensor cores need")
    if findings.stored_matmuls:
        step = "an activation" if findings.matmuls_before_activation else "a maximum or a top-k"
        places.append(f"in a matmul's result before {step}, as a library's matmul does")
    if expected.may_round_terms:
        places.append("in the terms of a recurrence, as a chunked kernel does")
    if findings.computes_with_joined:
        places.append("in results that the reference stacks or concatenates, as a recurrence's kernel stores them")
    if expected.marked_casts:
        lines = dict.fromkeys(map(str, expected.casts))
        places.append(f"where the reference casts or computes in 16 bits, at {', '.join(lines)}")
    return Rounding(OPERANDS, ", and ".join(places)) if places else None


def _is_several_kernels(expected: OpExpectation) -> bool:
    """Whether eager torch runs the reference as a block. One formula that is spelled step by step is not a block."""
    findings = expected.findings
    if findings.matmuls == 2 and not findings.is_attention:
        return True
    return findings.kernels > 1 and (findings.matmuls > 0 or expected.has_submodules)
