"""Arithmetic and library functions, element by element."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Errors
from ..roundoff import magnitude
from .decisions import discrete
from .ordering import change
from .registry import rule

Value = Tensor | float

# How far an operand is from the function's nearest pole.
_POLES: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("reciprocal", "rsqrt", "log", "log2", "log10"), torch.abs),
    "log1p": lambda x: (x + 1).abs(),
    "tan": lambda x: x.cos().abs(),
    **dict.fromkeys(("atanh", "erfinv"), lambda x: (x.abs() - 1).abs()),
}


class Operand:
    """An operand's size, and the error that it is read with: never less than one fp32 roundoff."""

    def __init__(self, call: Call, value: Any) -> None:
        self.value = value
        self.size: Value
        self.error: Value
        if isinstance(value, Tensor):
            self.size = magnitude(value.double())
            floor, inherited = self.size * call.roundoff.u, call.shadow.get(value)
            self.error = floor if inherited is None else torch.maximum(floor, inherited)
        else:
            self.size = min(abs(float(value)), 1e305)
            self.error = self.size * (call.roundoff.u + (call.scalar_slack if isinstance(value, float) else 0.0))


def _finish(call: Call, error: Tensor, operands: list[Operand], *, keeps_masks: bool = False) -> Errors:
    """Unbounded where an operand is so large that a kernel may hold infinity in its place."""
    limit = call.roundoff.limit
    for operand in operands:
        if isinstance(operand.size, Tensor) and operand.size.numel() and not operand.size.max() <= limit:
            is_mask = keeps_masks and call.roundoff.masks
            error = error.masked_fill((operand.value if is_mask else operand.size) > limit, math.inf)
    return [error]


@rule("add sub rsub")
def addition(call: Call) -> Errors:
    if not call.out.is_floating_point():
        return discrete(call)
    first, second = (Operand(call, value) for value in call.args[:2])
    if call.op.name == "rsub":
        first, second = second, first
    error = call.roundoff.local(call.out, 1) + first.error
    alpha = abs(call.named.get("alpha", 1))
    error += second.error if alpha == 1 else alpha * (second.error + second.size * (call.roundoff.u + call.roundoff.us))
    return _finish(call, error, [first, second], keeps_masks=True)


@rule("mul")
def product(call: Call) -> Errors:
    if not call.out.is_floating_point():
        return discrete(call)
    first, second = (Operand(call, value) for value in call.args)
    error = call.roundoff.local(call.out, 1) + first.error * (second.size + second.error) + second.error * first.size
    return _finish(call, error, [first, second], keeps_masks=not isinstance(second.value, Tensor))


@rule("div")
def quotient(call: Call) -> Errors:
    if call.named.get("rounding_mode") is not None:
        return library_function(call)
    first, second = (Operand(call, value) for value in call.args[:2])
    room = torch.as_tensor(second.size - second.error, dtype=torch.float64)
    error = call.roundoff.local(call.out, 1) + (first.error + magnitude(call.out) * second.error) / room
    error = error.masked_fill_(room <= 0, math.inf)
    return _finish(call, error, [first, second], keeps_masks=not isinstance(second.value, Tensor))


@rule("sqrt")
def root(call: Call) -> Errors:
    operand, out = Operand(call, call.args[0]), call.out
    above, below = (operand.value + operand.error).sqrt(), (operand.value - operand.error).clamp(min=0).sqrt()
    return _finish(call, call.roundoff.local(out, 1) + torch.maximum(above - out, out - below), [operand])


@rule(
    """reciprocal rsqrt pow exp exp2 expm1 log log2 log10 log1p sigmoid sin cos tan asin acos atan atan2 sinh cosh
    tanh asinh acosh atanh erf erfc erfinv lgamma digamma hypot fmod remainder floor_divide copysign"""
)
def library_function(call: Call) -> Errors:
    """Each operand in turn moves by its error to both sides. A side outside the function's domain is ignored."""
    name, out = call.op.name, call.out
    if not out.is_floating_point():
        return discrete(call)
    error = call.roundoff.local(out, 1 if name == "reciprocal" else 2)
    operands = []
    for parameter, value in zip(call.op.parameters, call.args, strict=False):
        if not isinstance(value, Tensor) and not (isinstance(value, float) and value % 1 != 0):
            continue
        operand = Operand(call, value)
        operands.append(operand)
        above, below = (call.rerun(**{parameter: value + sign * operand.error})[0] for sign in (1, -1))
        error = error + torch.fmax(change(above, out), change(below, out))
        if isinstance(operand.error, Tensor):
            if name in ("sin", "cos"):
                error = error.masked_fill(operand.error > 1, 2.0)
            error = error.masked_fill(_lost(call, parameter, value, operand.error), math.inf)
    return _finish(call, error, operands, keeps_masks=name in ("exp", "exp2"))


def _lost(call: Call, parameter: str, value: Tensor, error: Tensor) -> Tensor:
    """Where the operand is unbounded, or its error reaches a pole."""
    name, lost = call.op.name, error.isinf()
    if name == "pow" and parameter == "self":
        return lost | ((error >= value.abs()) & (call.named["exponent"] < 0))
    if name not in _POLES:
        return lost
    reaches = error >= _POLES[name](value.double())
    # The logarithm of an exact zero is a usual way to write a mask.
    return lost | (reaches & (error > 0) if name.startswith("log") else reaches)
