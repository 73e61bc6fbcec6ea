"""Ops that give booleans or integers. They are exact, except on a knife edge, where the result is in doubt."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...numerics.formats import Format
from ...numerics.spacing import rounded
from ..call import Call, Errors
from .registry import rule

# These give floats, and jump. So does a division that rounds.
_JUMPING = (
    *("floor", "ceil", "trunc", "round", "fmod", "remainder", "floor_divide"),
    *("sign", "sgn", "copysign", "atan2", "scatter_reduce", "index_reduce"),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Their formulas choose between two ways to compute the same value, which meet where the choice changes.
_SMOOTH = (
    *("softplus", "softplus_backward", "log_sigmoid_forward", "log_sigmoid_backward", "logaddexp"),
    *("mish", "mish_backward", "huber_loss", "huber_loss_backward"),
)


def may_jump(call: Call) -> bool:
    """Whether a small error in an operand, or another way to break a tie, may change the result by much."""
    gives_floats = all(out.is_floating_point() for out in call.outputs)
    if gives_floats and call.op.name not in _JUMPING and call.kwargs.get("rounding_mode") is None:
        return False
    # A softmax compares with an infinity, to find a row that is all masked.
    if call.op.name in ("eq", "ne") and isinstance(call.args[1], float) and math.isinf(call.args[1]):
        return False
    return not call.exact([*call.data, *call.outputs])


def is_idle(call: Call) -> bool:
    """Whether a step that may jump cannot change a result, even if every step before it rounds to the tested dtype."""
    return call.within in _SMOOTH or _is_distant_guard(call)


def _is_distant_guard(call: Call) -> bool:
    """Such as the comparison of a norm with zero, or with an epsilon."""
    if call.op.name not in COMPARISONS or isinstance(edge := call.args[1], Tensor):
        return False
    values, roundoff = call.args[0], call.roundoff
    if not values.is_floating_point() or not values.numel() or not values.amin() > 2 * abs(edge):
        return False
    in_tested_dtype = call.shadow.wide(values) * max(1.0, roundoff.tested.eps / roundoff.u)
    return bool((values - 2 * abs(edge) > in_tested_dtype).all())


def _doubt(mask: Tensor, out: Tensor) -> Errors:
    if not mask.any():
        return []
    size = 1.0 if out.dtype == torch.bool else math.inf
    return [torch.zeros(out.shape, dtype=torch.float32, device=out.device).masked_fill_(mask, size)]


def _radius(call: Call, operand: Any) -> Tensor | float:
    if isinstance(operand, Tensor):
        error = call.shadow.get(operand)
        return 0.0 if error is None else error.double()
    if not math.isfinite(operand) or not call.args[0].is_floating_point():
        return 0.0
    # A kernel may hold a threshold such as 0.1 in the tested dtype, and so find an element equal to it.
    rounding = abs(_held(float(operand), call.roundoff.tested) - operand)
    return (1.001 * rounding if math.isfinite(rounding) else 0.0) + call.scalar_slack * abs(float(operand))


@functools.lru_cache(maxsize=256)
def _held(number: float, fmt: Format) -> float:
    return float(rounded(torch.tensor(number, dtype=torch.float64, device="cpu"), fmt))


@rule(" ".join(COMPARISONS), exact=True)
def comparison(call: Call) -> Errors:
    left, right = call.args
    radius = _radius(call, left) + _radius(call, right)
    seeks_ties = call.backward and left.is_floating_point() and call.within != "threshold_backward"
    if left is right or (isinstance(radius, float) and radius == 0 and not seeks_ties):
        return []
    gap = (left.double() - (right.double() if isinstance(right, Tensor) else float(right))).abs()
    # A whole number whose error is 1 can reach its neighbour, also in a mask that is held in floats.
    close = (gap <= radius) & (radius > 0) & (gap < math.inf)
    if call.op.name not in ("eq", "ne"):
        # A tie in a backward formula is a kink of the function, where any subgradient is right.
        return _doubt(close | (gap == 0) if seeks_ties else close, call.out)
    if isinstance(right, Tensor) and (dims := _broadcast_dims(left, right, call.out)):
        # `x == x.amax()` finds the element that was copied: that is certain as long as it has no rival.
        candidates = close | (gap == 0)
        alone = candidates.sum(dims, keepdim=True) == 1
        close = (candidates if seeks_ties else close) & ~(alone & (gap == 0))
    return _doubt(close, call.out)


def _broadcast_dims(left: Tensor, right: Tensor, out: Tensor) -> list[int]:
    strides = [operand.expand(out.shape).stride() for operand in (left, right)]
    return [dim for dim in range(out.dim()) if out.shape[dim] > 1 and 0 in (strides[0][dim], strides[1][dim])]


@rule("isnan isinf isneginf isposinf", exact=True)
def classification(call: Call) -> Errors:
    error = call.shadow.get(call.args[0])
    return [] if error is None else _doubt(error.isinf(), call.out)


@rule("any all", exact=True)
def quantifier(call: Call) -> Errors:
    if call.exact(call.data):
        return []
    source = call.args[0]
    doubtful = _may_flip(call, source)
    return _doubt(
        call.rerun(self=source.bool() | doubtful)[0] != call.rerun(self=source.bool() & ~doubtful)[0], call.out
    )


@rule("logical_and logical_or logical_xor logical_not signbit", exact=True)
def logic(call: Call) -> Errors:
    if call.exact(call.data):
        return []
    flips = [_may_flip(call, operand) for operand in call.data]
    return _doubt(flips[0] | flips[-1], call.out)


def _may_flip(call: Call, operand: Tensor) -> Tensor:
    error = call.shadow.dense(operand)
    return (error > 0) & (operand.double().abs() <= error)


def discrete(call: Call) -> Errors:
    """Any other op that gives only booleans or integers."""
    operands = [*call.data, *call.addresses]
    if call.exact(operands):
        return []
    doubts = [call.shadow.dense(operand) > 0 for operand in operands if not operand.is_floating_point()]
    changed = [torch.zeros_like(out, dtype=torch.bool) for out in call.outputs]
    for doubt in doubts:
        changed = [mask | (doubt if call.op.is_pointwise else doubt.any()) for mask in changed]
    floats = [operand for operand in call.data if operand.is_floating_point()]
    for moved, sign in ((operand, sign) for operand in floats for sign in (1, -1)):
        shifted = moved + sign * call.shadow.wide(moved)
        results = call.rerun(lambda t: shifted if t is moved else t)  # noqa: B023
        changed = [
            mask | (new != out if new.shape == out.shape else True)
            for mask, new, out in zip(changed, results, call.outputs, strict=True)
        ]
    return [next(iter(_doubt(mask, out)), None) for mask, out in zip(changed, call.outputs, strict=True)]
