"""An output that is zero by mathematics, as the gradient of a bias before a norm is.

No bound is small beside zero, so the other outputs say how large a wrong one would be.
"""

import statistics

from torch import Tensor

from ...numerics.pieces import cut, spread_over
from ...oracle.roundoff import UNVERIFIED_ABOVE
from ...plan.check import OutputKey
from ...verdict.records import Verdict
from ...verdict.statistics import RMS
from .reference import OpExpectation

# Of the other outputs' size. A norm's eps may leave a little of what would cancel without it.
_VANISHES = 1e-4
_MOST_ELEMENTS = 2**12


def is_surely_zero(verdict: Verdict, key: OutputKey, expected: OpExpectation) -> bool:
    """Whether the reference vanishes, and an output a tenth as large as the others would have failed."""
    if verdict.misses or verdict.level == "explicit" or verdict.details is None:
        return False
    if verdict.verified == verdict.elements:
        return False
    others = [other for other, out in expected.outputs.items() if other != key and out.is_floating_point()]
    peak = expected.extent(key).peak
    scales = {other: expected.extent(other).rms for other in others}
    larger = [other for other in others if peak < _VANISHES * scales[other]]
    if not larger:
        return False
    alike = [other for other in larger if other.is_gradient == key.is_gradient]
    scale = max(scales[other] for other in alike or larger)
    some = spread_over(verdict.elements, _MOST_ELEMENTS)
    allowed = _median(verdict.details.limit.allowed(some))
    if verdict.evidence is not None:
        sigma = _median(cut(expected.spreads[key].sigma.flatten(), some))
        allowed = min(allowed, verdict.evidence.statistic(RMS).limit * sigma)
    return peak <= allowed <= UNVERIFIED_ABOVE * scale


def _median(values: Tensor) -> float:
    return float(statistics.median(values.tolist()))
