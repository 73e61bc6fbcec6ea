"""An output that is zero by mathematics, as the gradient of a bias before a norm is.

No bound is small beside zero, so the other outputs say how large a wrong one would be.
"""

import numpy as np

from ...numerics.pieces import rms
from ...oracle.roundoff import UNVERIFIED_ABOVE
from ...plan.check import OutputKey
from ...verdict.records import Verdict
from ...verdict.statistics import RMS
from .reference import OpExpectation

# Of the other outputs' size. A norm's eps may leave a little of what would cancel without it.
_VANISHES = 1e-4


def is_surely_zero(verdict: Verdict, key: OutputKey, expected: OpExpectation) -> bool:
    """Whether the reference vanishes, and an output a tenth as large as the others would have failed."""
    if verdict.misses or verdict.level == "explicit" or verdict.verified.all():
        return False
    others = [other for other, out in expected.outputs.items() if other != key and out.is_floating_point()]
    peak = expected.extent(key).peak
    scales = {other: rms(expected.old_values[other]) for other in others}
    larger = [other for other in others if peak < _VANISHES * scales[other]]
    if not larger:
        return False
    alike = [other for other in larger if other.is_gradient == key.is_gradient]
    scale = max(scales[other] for other in alike or larger)
    allowed = float(np.median(verdict.allowed))
    if verdict.evidence is not None:
        sigma = float(np.median(expected.spreads[key].old_sigma))
        allowed = min(allowed, verdict.evidence.statistic(RMS).limit * sigma)
    return peak <= allowed <= UNVERIFIED_ABOVE * scale
