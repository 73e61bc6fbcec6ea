"""The few numbers that an op returns for logging beside its results, such as a loss's rewards or its accuracy.

They may be too coarse to judge, since they count decisions or their terms cancel. That need not spoil the verdict.
"""

from torch import Tensor

from ...numerics.formats import has_fractions
from ...oracle.findings import Findings
from ...verdict.records import Verdict
from ...verdict.scores import LEAST_SLICE
from ..common.compare import Observed
from .reference import OpExpectation

# Of each value. A control that is so near has the right formula, unless the kernel takes another path in 16 bits.
_NEAR_IN_FP32, _NEAR_IN_16_BITS = 0.01, 0.25


def is_right_anyway(seen: Observed, expected: OpExpectation, verdict: Verdict) -> bool:
    """Whether an output is shown to be right, however wide its bound is."""
    # A tie may leave a count without a bound. One that is the reference's own is right all the same.
    if verdict.grade == "exact" and _may_be_a_count(seen.got, expected.findings):
        return True
    if verdict.misses or not _is_for_logging(seen, expected):
        return False
    want = expected.outputs[seen.output]
    return _is_within(seen.control, want, _NEAR_IN_FP32) and _is_within(seen.got, want, _NEAR_IN_16_BITS)


def _may_be_a_count(got: Tensor, findings: Findings) -> bool:
    """Or a share of the rows, as the accuracy beside a loss is."""
    is_share = got.dim() == 0 and got.element_size() >= 4 and findings.may_have_ties
    return (is_share or not has_fractions(got)) and not findings.random_note


def _is_for_logging(seen: Observed, expected: OpExpectation) -> bool:
    """It has no gradient, though another output has."""
    is_detached = bool(expected.upstream) and not seen.output.is_gradient and seen.output not in expected.upstream
    return is_detached and seen.got.numel() < LEAST_SLICE and not expected.findings.random_note


def _is_within(got: Tensor | None, want: Tensor, share: float) -> bool:
    if got is None or got.shape != want.shape or not want.is_floating_point():
        return False
    return bool(((got.to(want) - want).abs() < share * want.abs()).all())
