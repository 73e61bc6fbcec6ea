"""Scatters whose argument says how the values that meet in one place are combined."""

import math

import torch
from torch import Tensor

from ..call import Call, Errors
from .linear import accumulation, summed
from .movement import misplaced
from .ordering import monotone
from .registry import rule

_PICKS = ("amax", "amin")
# A factor whose powers tell how many were multiplied, and do not overflow.
_COUNTER = 1 + 2.0**-20


@rule("scatter_reduce index_reduce scatter.reduce")
def reducing_scatter(call: Call) -> Errors:
    how = call.named["reduce"]
    if how in _PICKS:
        return misplaced(call, monotone(call))
    if how in ("sum", "add"):
        return accumulation(call)
    if not call.out.is_floating_point():
        return misplaced(call, [] if call.exact(call.data) else [call.shadow.filled(call.out, math.inf)])
    terms = _terms(call)
    if how == "mean":
        return misplaced(call, summed(call, [terms], mean=True))
    # The relative errors of a product's steps add, in any order.
    error = call.roundoff.local(call.out, 1) * terms
    if not call.exact(call.data):
        error += call.rerun(lambda t: t.abs() + call.shadow.wide(t))[0] - call.out.abs()
    return misplaced(call, [error])


def _terms(call: Call) -> Tensor:
    """How many values meet in each element of the result."""
    as_product = {"reduce": "prod"} if call.named["reduce"] == "mean" else {}
    (powers,) = call.rerun(lambda t: torch.full_like(t, _COUNTER), **as_product)
    return (powers.log() / math.log(_COUNTER)).round()


def only_picks(rule: object, args: tuple[object, ...]) -> bool:
    """Whether it is such a scatter, and never rounds."""
    return rule is reducing_scatter and args[4] in _PICKS
