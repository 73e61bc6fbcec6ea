"""Tells when a derived bound says so little of an output that emulated kernels are worth their runs."""

import math

import torch
from torch import Tensor

from .roundoff import UNVERIFIED_ABOVE
from .sizes import LARGEST

# Of the sum of an output's squares. Ties that come by chance leave far less of it in doubt.
_MOST_IN_DOUBT = 0.1


def is_mostly_wide(bound: Tensor, values: Tensor, rms: float, share: float) -> bool:
    """Whether it is over that `share` of most elements. None of them counts as smaller than the `rms`."""
    if bound.amax() <= share * rms:
        return False
    sizes = values.to(bound.dtype).abs().clamp_(min=min(rms, LARGEST[bound.dtype]))
    is_wide = bound > sizes.mul_(share)
    # Sure zeros do not count: an embedding's gradient may have little else.
    counted = torch.count_nonzero(is_wide | (values != 0))
    return int(torch.count_nonzero(is_wide)) > int(counted) / 2


def is_wide_where_large(bound: Tensor, values: Tensor, rms: float) -> bool:
    """Whether it is wide in elements that make up much of the output, however few those are.

    The two terms of a clipped objective tie at each unclipped token, and most logits have a tiny gradient.
    """
    if not bound.numel() or bound.amax() <= UNVERIFIED_ABOVE * rms:
        return False
    sizes = values.to(bound.dtype).abs()
    in_doubt = sizes * (bound > UNVERIFIED_ABOVE * sizes)
    return bool(in_doubt.norm() > math.sqrt(_MOST_IN_DOUBT) * sizes.norm())
