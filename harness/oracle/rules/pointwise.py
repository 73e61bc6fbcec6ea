"""Arithmetic and library functions, element by element.

Most of a reference's ops come through here, so the errors are worked out in NumPy, whose calls cost a fraction of
torch's.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...numerics.formats import Array, Mask
from ..call import Call, Errors
from ..roundoff import LARGEST
from .decisions import discrete
from .registry import rule

# How far an operand is from the function's nearest pole.
_POLES: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(("reciprocal", "rsqrt", "log", "log2", "log10"), np.abs),
    "log1p": lambda x: np.abs(x + 1),
    "tan": lambda x: np.abs(np.cos(x)),
    **dict.fromkeys(("atanh", "erfinv"), lambda x: np.abs(np.abs(x) - 1)),
}


def _array(tensor: Tensor) -> Array:
    return np.asarray(tensor.numpy(force=tensor.requires_grad or tensor.is_neg()), dtype=np.float64)


class Operand:
    """An operand's size, and the error that it is read with: never less than one fp32 roundoff."""

    def __init__(self, call: Call, value: Any) -> None:
        self.is_tensor = isinstance(value, Tensor)
        self.values = _array(value) if self.is_tensor else np.asarray(value, dtype=np.float64)
        self.size, self.largest = _capped(self.values)
        self.error: Array = self.size * (call.roundoff.u + (call.scalar_slack if isinstance(value, float) else 0.0))
        if self.is_tensor and (inherited := call.shadow.get(value)) is not None:
            self.error = np.maximum(self.error, inherited.numpy())


def _capped(values: Array) -> tuple[Array, float]:
    """The sizes, and the largest of them, which is NaN if any is."""
    size = np.abs(values)
    largest = float(size.max(initial=0.0)) if size.ndim else float(size)
    return size if largest <= LARGEST else np.minimum(size, LARGEST), largest


def _local(call: Call, k: float) -> Array:
    """A new array of the result's shape, to which a rule may add in place."""
    return call.roundoff.local_of(_capped(_array(call.out))[0], k)


def _finish(call: Call, error: Array, operands: list[Operand], *, keeps_masks: bool = False) -> Errors:
    """Unbounded where an operand is so large that a kernel may hold infinity in its place."""
    limit = call.roundoff.limit
    for operand in operands:
        if operand.is_tensor and not operand.largest <= limit:
            is_mask = keeps_masks and call.roundoff.masks
            error = np.where((operand.values if is_mask else operand.size) > limit, np.inf, error)
    return [torch.from_numpy(np.asarray(error))]


@rule("add sub rsub")
def addition(call: Call) -> Errors:
    if not call.out.is_floating_point():
        return discrete(call)
    first, second = Operand(call, call.args[0]), Operand(call, call.args[1])
    if call.op.name == "rsub":
        first, second = second, first
    alpha, roundoff = abs(call.named.get("alpha", 1)), call.roundoff
    scaled = second.error if alpha == 1 else alpha * (second.error + second.size * (roundoff.u + roundoff.us))
    error = _local(call, 1)
    error += first.error
    error += scaled
    return _finish(call, error, [first, second], keeps_masks=True)


@rule("mul")
def product(call: Call) -> Errors:
    if not call.out.is_floating_point():
        return discrete(call)
    first, second = Operand(call, call.args[0]), Operand(call, call.args[1])
    error = _local(call, 1)
    error += first.error * (second.size + second.error)
    error += second.error * first.size
    return _finish(call, error, [first, second], keeps_masks=not second.is_tensor)


@rule("div")
def quotient(call: Call) -> Errors:
    if call.kwargs.get("rounding_mode") is not None:
        return library_function(call)
    first, second = Operand(call, call.args[0]), Operand(call, call.args[1])
    size, room = _capped(_array(call.out))[0], second.size - second.error
    error = call.roundoff.local_of(size, 1) + (first.error + size * second.error) / np.maximum(room, 0.0)
    return _finish(call, error, [first, second], keeps_masks=not second.is_tensor)


@rule("sqrt")
def root(call: Call) -> Errors:
    operand, out = Operand(call, call.args[0]), _array(call.out)
    above, below = np.sqrt(operand.values + operand.error), np.sqrt(np.maximum(operand.values - operand.error, 0.0))
    return _finish(call, _local(call, 1) + np.maximum(above - out, out - below), [operand])


@rule(
    """reciprocal rsqrt pow exp exp2 expm1 log log2 log10 log1p sigmoid sin cos tan asin acos atan atan2 sinh cosh
    tanh asinh acosh atanh erf erfc erfinv lgamma digamma hypot fmod remainder floor_divide copysign"""
)
def library_function(call: Call) -> Errors:
    """Each operand in turn moves by its error to both sides. A side outside the function's domain is ignored."""
    if not call.out.is_floating_point():
        return discrete(call)
    name, out = call.op.name, _array(call.out)
    error = _local(call, 1 if name == "reciprocal" else 2)
    operands = []
    for parameter, value in zip(call.op.parameters, call.args, strict=False):
        if not isinstance(value, Tensor) and not (isinstance(value, float) and value % 1 != 0):
            continue
        operand = Operand(call, value)
        operands.append(operand)
        changes = []
        for moved in (operand.values + operand.error, operand.values - operand.error):
            argument = torch.from_numpy(np.asarray(moved)) if operand.is_tensor else float(moved)
            result = _array(call.rerun(**{parameter: argument})[0])
            change = np.abs(result - out)
            changes.append(np.where(result == out, 0.0, change) if np.isnan(change.max(initial=0.0)) else change)
        error += np.fmax(*changes)
        if name in ("sin", "cos"):
            error = np.where(operand.error > 1, 2.0, error)
        if (lost := _lost(call, parameter, operand)).any():
            error = np.where(lost, np.inf, error)
    return _finish(call, error, operands, keeps_masks=name in ("exp", "exp2"))


def _lost(call: Call, parameter: str, operand: Operand) -> Mask:
    """Where the operand is unbounded, or its error reaches a pole."""
    name, error = call.op.name, operand.error
    lost: Mask = np.isinf(error)
    if name == "pow" and parameter == "self":
        return lost | ((error >= operand.size) & (Operand(call, call.named["exponent"]).values < 0))
    if name not in _POLES:
        return lost
    reaches = error >= _POLES[name](operand.values)
    # The logarithm of an exact zero is a usual way to write a mask.
    return lost | (reaches & (error > 0) if name.startswith("log") else reaches)
