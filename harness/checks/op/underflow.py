"""An output that is too small for fp16, as the gradient of a mean over millions of elements is.

A correct kernel gives zeros there, and so may a wrong one. A loss's gradients are judged again with a loss scale.
"""

import math
from dataclasses import replace

import torch

from ...inputs.sample import Sample, Upstream
from ...oracle.roundoff import UNVERIFIED_ABOVE
from ...plan.check import OutputKey
from .reference import OpExpectation

# Eight of fp16's smallest steps. Below that, a rounding alone may take a tenth of most values.
_LEAST_PEAK = 2.0**-21
# These leave a backward in fp16 room for steps that are larger than its upstream gradient, or than its results.
_MOST_SCALE, _MOST_PEAK = 2.0**12, 16.0

JUDGED_AGAIN = "a gradient underflows in fp16, so it was judged again with a loss scale"
IF_STORED_EARLY = "if the forward stores the gradient in fp16, it is lost before the loss scale can save it"


def underflows(key: OutputKey, dtype: torch.dtype, expected: OpExpectation) -> bool:
    """Whether next to nothing is left of an output in that dtype."""
    return dtype == torch.float16 and _stays_below(_LEAST_PEAK, key, expected)


def _stays_below(limit: float, key: OutputKey, expected: OpExpectation) -> bool:
    """What is zero by mathematics is no larger than its bound, and does not count."""
    if not 0 < (peak := expected.extent(key).peak) < limit:
        return False
    at_peak = expected.values[key].abs().argmax()
    return bool(expected.bound(key, "fp32")[at_peak] < UNVERIFIED_ABOVE * peak)


def with_loss_scale(sample: Sample, expected: OpExpectation) -> Sample | None:
    """None unless the op is a loss with a subnormal gradient. `expected` is that of the sample, or of a part of it."""
    is_loss = {values.numel() for values in expected.upstream.values()} == {1}
    if expected.dtype != torch.float16 or not is_loss or sample.upstream.own is not None:
        return None
    gradients = [key for key in expected.outputs if key.is_gradient]
    least_normal = torch.finfo(torch.float16).smallest_normal
    if not any(_stays_below(least_normal, key, expected) for key in gradients):
        return None
    drawn = max(abs(values.item()) for values in expected.upstream.values())
    room = drawn * _MOST_PEAK / max(expected.extent(key).peak for key in gradients)
    if not room > 1:
        return None
    scale = 2.0 ** math.floor(math.log2(min(room, _MOST_SCALE)))
    return replace(
        sample,
        where=replace(sample.where, upstream="loss-scaled"),
        upstream=Upstream(literal={str(key): scale for key in expected.upstream}),
        identity=(*sample.identity, "loss scale"),
        shares_forward=False,
        repeats_forward=False,
    )
