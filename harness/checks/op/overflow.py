"""Tells an overflow that any chain of fp16 ops would have from one that is the kernel's own fault."""

import math
from typing import Any

import torch
from torch import Tensor

from ...inputs.derived import large_alone, peak, scaled_within
from ...inputs.sample import Sample
from ...oracle.call import tensors_in
from ...oracle.private import Op, OpMode
from ...oracle.rules import EXACT
from ...oracle.rules.registry import rule_for
from ...plan.check import CaseCheck, Check, OutputKey
from .reference import OpExpectation

# A long sum of values that are all near 1 can overflow. Below this power of two, underflow would take its place.
_LEAST_POWER = -2
# Another algorithm's intermediates may be so many times as large.
_ROOM = 4.0


class _Watch(OpMode):
    """Notices a step that makes an infinity in fp16 from finite operands."""

    has_overflowed = False

    def handle(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        computes = not op.is_view and (rule_for(op) not in EXACT or op.name == "_to_copy")
        operands = tensors_in([*args, *kwargs.values()]) if computes and not self.has_overflowed else []
        is_finite = bool(operands) and all(bool(operand.isfinite().all()) for operand in operands)
        result = op.run(*args, **kwargs)
        for out in tensors_in(result) if is_finite else []:
            self.has_overflowed |= out.dtype == torch.float16 and bool(out.isinf().any())
        return result


def may_overflow(check: Check, key: OutputKey, expected: OpExpectation, *, may_round: bool) -> bool:
    """Whether the kernel may hold intermediates in fp16. `may_round` says so for a case that states no promise."""
    if not check.tolerance(key).derived:
        return False
    if "forward" in check.intermediates.model_fields_set:
        # One op that is given its formula promises that formula's range, however few bits it keeps.
        is_one_op = isinstance(check, CaseCheck) and check.subject != check.reference and not _has_stages(expected)
        return check.intermediates.forward == "low" and not is_one_op
    return may_round


def _has_stages(expected: OpExpectation) -> bool:
    """Whether the reference has a matmul, or the loop of a recurrence."""
    findings = expected.findings
    return findings.matmuls > 0 or findings.has_joined or findings.reads_state


def is_block(expected: OpExpectation) -> bool:
    return _has_stages(expected) and expected.findings.kernels > 1


def in_eager(sample: Sample, expected: OpExpectation) -> dict[OutputKey, Tensor]:
    """The outputs of the reference in fp16, if one of its steps overflows there."""
    with _Watch() as watch:
        outputs = expected.eager(sample)
    return outputs if watch.has_overflowed else {}


def survivable_alone(sample: Sample, expected: OpExpectation) -> list[str]:
    """The inputs that may be large while the others are not, since the eager chain then has room to spare."""
    if len(sample.scalable) < 2:
        return []
    return [name for name in sample.scalable if not in_eager(large_alone(sample, name, _ROOM), expected)]


def safe_limit(sample: Sample, expected: OpExpectation) -> float | None:
    """A size of the inputs at which the eager chain has room to spare. None if smaller ones do not help."""
    if peak(sample) <= 2:
        return None
    for power in range(math.ceil(math.log2(peak(sample))) - 1, _LEAST_POWER - 1, -1):
        if not in_eager(scaled_within(sample, 2.0**power), expected):
            # Another algorithm's intermediates may be somewhat larger.
            return 2.0 ** (power - 1)
    return None
