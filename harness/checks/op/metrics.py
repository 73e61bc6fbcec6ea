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

# Of each value. A control that is so near has the right formula.
_NEAR = 0.01


def is_right_anyway(seen: Observed, expected: OpExpectation, verdict: Verdict) -> bool:
    """Whether an output is shown to be right, however wide its bound is."""
    # A tie may leave a count without a bound. One that is the reference's own is right all the same.
    if verdict.grade == "exact" and _may_be_a_count(seen.got, expected.findings):
        return True
    return not verdict.misses and _is_for_logging(seen, expected) and _is_right_in_fp32(seen, expected)


def _may_be_a_count(got: Tensor, findings: Findings) -> bool:
    """Or a share of the rows, as the accuracy beside a loss is."""
    is_share = got.dim() == 0 and got.element_size() >= 4 and findings.may_have_ties
    return (is_share or not has_fractions(got)) and not findings.random_note


def _is_for_logging(seen: Observed, expected: OpExpectation) -> bool:
    """It has no gradient, though another output has."""
    is_detached = bool(expected.upstream) and not seen.output.is_gradient and seen.output not in expected.upstream
    return is_detached and seen.got.numel() < LEAST_SLICE and not expected.findings.random_note


def _is_right_in_fp32(seen: Observed, expected: OpExpectation) -> bool:
    control, want = seen.control, expected.outputs[seen.output]
    if control is None or control.shape != want.shape or not want.is_floating_point():
        return False
    return bool(((control.to(want) - want).abs() < _NEAR * want.abs()).all())
