"""Tells an overflow that any chain of fp16 ops would have from one that is the kernel's own fault."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...inputs.derived import large_alone, peak, scaled_within
from ...inputs.sample import Sample
from ...oracle.call import tensors_in
from ...oracle.private import Op, OpMode
from ...oracle.rules import EXACT
from ...oracle.rules.registry import rule_for
from ...plan.check import CaseCheck, Check, OutputKey
from ..common import compare
from ..common.execute import Context
from . import roundings
from .reference import OpExpectation
from .subject import Outputs

# A long sum of values that are all near 1 can overflow. Below this power of two, underflow would take its place.
_LEAST_POWER = -2
# Another algorithm's intermediates may be so many times as large.
_ROOM = 4.0
_LARGE = "large"


class Overflow(NamedTuple):
    outputs: list[OutputKey]  # those whose failure is excused
    safe_within: float | None  # the size of inputs at which to judge them instead. None if smaller ones do not help
    alone: Sequence[str] = ()  # the inputs that are also to be large in turn, while the others are not


class Overflows:
    """Of one check."""

    def __init__(self, context: Context, *, is_own_reference: bool) -> None:
        self._check, self._builder, self._is_own = context.check, context.builder, is_own_reference
        self.has_rounded = False  # the subject has been allowed a rounding on typical values
        self._has_tried_alone = False

    def shared_with_eager(
        self, sample: Sample, expected: OpExpectation, outputs: Outputs, failing: Sequence[OutputKey]
    ) -> Overflow | None:
        """None unless the subject's `outputs` are spoilt by an overflow that spoils those of eager torch too."""
        if self._check.dtype != "fp16" or not sample.scalable or sample.where.typical or sample.special:
            return None
        # Where a block's bound says nothing, an overflow passes. Smaller values are then worth judging too.
        keys = [*failing, *(_not_finite(outputs) if _is_block(expected) else [])]
        suspects = {key: outputs[key] for key in keys if key in expected.outputs}
        if not suspects or not (shared := self._spoilt_in_eager(sample, expected, suspects)):
            return None
        excused = [key for key in failing if key in shared]
        if (limit := _safe_limit(sample, expected)) is not None:
            return Overflow(excused, limit, self._large_in_turn(sample, expected))
        # Small values overflow the backward of a norm in a block. A forward that they break has a fault of its own.
        if excused and _is_block(expected) and all(key.is_gradient for key in failing):
            self._builder.note(
                f"an fp16 gradient overflows on {sample.where.values} values, as it does in eager torch, "
                "so it was not judged there"
            )
            return Overflow(excused, None)
        return None

    def _spoilt_in_eager(self, sample: Sample, expected: OpExpectation, suspects: Outputs) -> list[OutputKey]:
        """Of those in which the subject may overflow."""
        check = self._check
        may_round = self.has_rounded or roundings.in_any_kernel(expected, is_own_reference=self._is_own) is not None
        keys = [key for key in suspects if _may_overflow(check, key, expected, may_round=may_round)]
        eager = _in_eager(sample, expected) if keys else {}
        spoilt = []
        for key in keys:
            if key not in eager or eager[key].shape != suspects[key].shape:
                continue
            seen = compare.Observed(key, key, eager[key].to(suspects[key].dtype))
            # Where the right values leave the format's range too, another algorithm loses other elements.
            is_finite = bool(seen.got.double().isfinite().all())
            if not is_finite or compare.assess(check, sample.where, seen, expected, bias=False, promise="low").misses:
                spoilt.append(key)
        return spoilt

    def _large_in_turn(self, sample: Sample, expected: OpExpectation) -> list[str]:
        """Once in a check. A block's overflow would otherwise hide one that a single large input causes in a norm."""
        if self._has_tried_alone or sample.where.values != _LARGE or sample.rows is not None:
            return []
        self._has_tried_alone = True
        return _survivable_alone(sample, expected)


def _not_finite(outputs: Outputs) -> list[OutputKey]:
    return [key for key, out in outputs.items() if out.dtype == torch.float16 and not out.isfinite().all()]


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


def _may_overflow(check: Check, key: OutputKey, expected: OpExpectation, *, may_round: bool) -> bool:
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


def _is_block(expected: OpExpectation) -> bool:
    return _has_stages(expected) and expected.findings.kernels > 1


def _in_eager(sample: Sample, expected: OpExpectation) -> dict[OutputKey, Tensor]:
    """The outputs of the reference in fp16, if one of its steps overflows there."""
    with _Watch() as watch:
        outputs = expected.eager(sample)
    return outputs if watch.has_overflowed else {}


def _survivable_alone(sample: Sample, expected: OpExpectation) -> list[str]:
    """The inputs that may be large while the others are not, since the eager chain then has room to spare."""
    if len(sample.scalable) < 2:
        return []
    return [name for name in sample.scalable if not _in_eager(large_alone(sample, name, _ROOM), expected)]


def _safe_limit(sample: Sample, expected: OpExpectation) -> float | None:
    """A size of the inputs at which the eager chain has room to spare. None if smaller ones do not help."""
    if peak(sample) <= 2:
        return None
    for power in range(math.ceil(math.log2(peak(sample))) - 1, _LEAST_POWER - 1, -1):
        if not _in_eager(scaled_within(sample, 2.0**power), expected):
            # Another algorithm's intermediates may be somewhat larger.
            return 2.0 ** (power - 1)
    return None
