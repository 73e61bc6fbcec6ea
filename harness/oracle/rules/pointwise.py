"""Arithmetic and library functions, element by element.

Most of a reference's ops come through here, so each rule makes as few passes over the elements as it can.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..call import Call, Errors
from ..roundoff import add_product
from ..sizes import LARGEST, extremes
from .decisions import discrete
from .ordering import change
from .registry import rule

# How far an operand is from the function's nearest pole.
_POLES: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("reciprocal", "rsqrt", "log", "log2", "log10"), torch.abs),
    "log1p": lambda x: (x + 1).abs(),
    "tan": lambda x: x.cos().abs(),
    **dict.fromkeys(("atanh", "erfinv"), lambda x: (x.abs() - 1).abs()),
}
# Over so short a step, a smooth function's slope gives its change to three digits.
SHORT_STEP = 2.0**-10
# These make the same of a mask, whether a kernel holds it as a huge number or as -inf.
_FLAT_BELOW = ("exp", "exp2", "expm1", "sigmoid", "tanh", "erf", "erfc", "atan")
_POWERS = {"reciprocal": -1.0, "rsqrt": -0.5, "sqrt": 0.5}


class Operand:
    """A tensor or a number, and the error that it is read with: never less than one fp32 roundoff."""

    def __init__(self, call: Call, value: Any) -> None:
        self.value, self._shadow, self._u = value, call.shadow, call.roundoff.u
        self.is_tensor = isinstance(value, Tensor)
        self._inherited = call.shadow.get(value) if self.is_tensor else None
        self.is_exact = self._inherited is None
        # Of its size, that an exact one is read with.
        self.roundoffs = 1 + call.scalar_slack / self._u if isinstance(value, float) else 1.0
        self.size: Tensor | float
        if self.is_tensor:
            self.size, self.least, self.most = call.shadow.size(value)
        else:
            self.least = self.most = abs(float(value))
            self.size = min(self.most, LARGEST[call.roundoff.dtype])

    @property
    def error(self) -> Tensor | float:
        """The caller must not write to it."""
        if self._inherited is not None and self._shadow.is_rounded(self.value):
            return self._inherited
        read = self.size * (self.roundoffs * self._u)
        return read if self._inherited is None else torch.maximum(torch.as_tensor(read), self._inherited)

    @property
    def is_flags(self) -> bool:
        """Whether it is exact, and each value's size is 0 or 1."""
        if not (self.is_exact and self.roundoffs == 1 and self.least in (0, 1) and self.most in (0, 1)):
            return False
        return not (isinstance(self.size, Tensor) and self.size.frac().any())

    def add_to(self, error: Tensor, times: float = 1.0) -> None:
        if self.is_exact:
            add_product(error, self.size, times * self.roundoffs * self._u)
        else:
            add_product(error, self.error, times)


def _local(call: Call, k: float) -> Tensor:
    """A new tensor of the result's shape, to which a rule may add in place."""
    return call.roundoff.local_of(call.shadow.size(call.out), k)


def _finish(call: Call, error: Tensor, operands: list[Operand], *, keeps_masks: bool = False) -> Errors:
    """Unbounded where an operand is so large that a kernel may hold infinity in its place."""
    limit = call.roundoff.limit
    for operand in operands:
        if operand.is_tensor and not operand.most <= limit:
            if not (keeps_masks and call.roundoff.masks):
                error.masked_fill_(operand.value.abs() > limit, math.inf)
            elif not float(operand.value.max()) <= limit:
                error.masked_fill_(operand.value > limit, math.inf)
    return [error]


@rule("add sub rsub")
def addition(call: Call) -> Errors:
    if not call.out.is_floating_point():
        return discrete(call)
    first, second = Operand(call, call.args[0]), Operand(call, call.args[1])
    if call.op.name == "rsub":
        first, second = second, first
    alpha, roundoff = abs(call.args[2] if len(call.args) > 2 else call.kwargs.get("alpha", 1)), call.roundoff
    alpha = min(alpha, LARGEST[roundoff.dtype])
    if alpha == 1 and first.is_flags and second.is_flags:
        # As in `(1 - mask) * -1e9`, where a roundoff of 1 would become a thousand.
        return []
    error = _local(call, 1)
    first.add_to(error)
    second.add_to(error, alpha)
    if alpha != 1:
        add_product(error, second.size, alpha * (roundoff.u + roundoff.us))
    return _finish(call, error, [first, second], keeps_masks=True)


@rule("mul")
def product(call: Call) -> Errors:
    if not call.out.is_floating_point():
        return discrete(call)
    first, second = Operand(call, call.args[0]), Operand(call, call.args[1])
    return _finish(call, _error_of_product(call, first, second, 1), [first, second], keeps_masks=not second.is_tensor)


def _error_of_product(call: Call, first: Operand, second: Operand, k: float) -> Tensor:
    # An exact factor's roundoff is one of the result too.
    for factor in (first, second):
        k += factor.roundoffs if factor.is_exact else 0
    error = _local(call, k)
    errors = []
    for factor, other in ((first, second), (second, first)):
        if not factor.is_exact:
            errors.append(factor.error)
            add_product(error, errors[-1], other.size)
    if len(errors) == 2:
        add_product(error, *errors)
    return error


@rule("div")
def quotient(call: Call) -> Errors:
    if call.kwargs.get("rounding_mode") is not None:
        return library_function(call)
    first, second = Operand(call, call.args[0]), Operand(call, call.args[1])
    if not second.is_tensor and second.roundoffs == 1 and 2.0**-100 < second.most < 2.0**100:
        error = _local(call, 2 + first.is_exact)
        if not first.is_exact:
            first.add_to(error, 1 / second.most)
        return _finish(call, error, [first], keeps_masks=True)
    size, divisor_error = call.shadow.size(call.out), second.error
    moved = size.values * divisor_error
    first.add_to(moved)
    room = torch.as_tensor(second.size - divisor_error, dtype=moved.dtype, device=moved.device).clamp_(min=0)
    error = call.roundoff.local_of(size, 1).addcdiv_(moved, room)
    return _finish(call, error, [first, second], keeps_masks=not second.is_tensor)


@rule("sqrt")
def root(call: Call) -> Errors:
    operand, out = Operand(call, call.args[0]), call.out
    if (error := _error_by_slope(call, operand, 1)) is None:
        values, reach = operand.value.double(), operand.error
        above, below = (values + reach).sqrt_(), (values - reach).clamp_(min=0).sqrt_()
        error = _local(call, 1).add_(torch.maximum(above - out, out - below))
    return _finish(call, error, [operand])


@rule(
    """reciprocal rsqrt pow exp exp2 expm1 log log2 log10 log1p sigmoid sin cos tan asin acos atan atan2 sinh cosh
    tanh asinh acosh atanh erf erfc erfinv lgamma digamma hypot fmod remainder floor_divide copysign"""
)
def library_function(call: Call) -> Errors:
    if not call.out.is_floating_point():
        return discrete(call)
    name, k = call.op.name, 1 if call.op.name == "reciprocal" else 2
    operands = {}
    for parameter, value in zip(call.op.parameters, call.args, strict=False):
        if isinstance(value, Tensor) or (isinstance(value, float) and value % 1 != 0):
            operands[parameter] = Operand(call, value)
    error = _error_by_slope(call, operands["self"], k) if list(operands) == ["self"] else None
    if error is None:
        error = _local(call, k)
        for parameter, operand in operands.items():
            _add_change(call, error, parameter, operand)
    return _finish(call, error, list(operands.values()), keeps_masks=name in _FLAT_BELOW)


def _error_by_slope(call: Call, operand: Operand, k: float) -> Tensor | None:
    """Of a power or an exponential, without running it again. None for another function, or too long a step."""
    name, shadow, roundoff = call.op.name, call.shadow, call.roundoff
    power = call.args[1] if name == "pow" and not isinstance(call.args[1], Tensor) else _POWERS.get(name)
    if not isinstance(operand.size, Tensor) or (power is None and name != "exp"):
        return None
    if power == 2:
        return _error_of_product(call, operand, operand, k)
    if power == 1:
        error = _local(call, k)
        operand.add_to(error)
        return error
    size = shadow.size(call.out)
    if not size.most <= roundoff.limit:
        return None
    error = torch.as_tensor(operand.error)
    if power is None:
        rise = rise_of_exp(operand.value.to(roundoff.dtype), size.values, error)
        return roundoff.local_of(size, k).add_(rise)
    if not (operand.least > 0 and operand.most <= roundoff.limit):
        return None
    share = error / operand.size
    if not extremes(share)[1] * (1 + abs(power)) <= SHORT_STEP:
        return None
    return roundoff.local_of(size, k).addcmul_(share, size.values, value=abs(power))


def exp(values: Tensor) -> Tensor:
    """Good enough for an error. On some CPUs it is three times as quick as `torch.exp`."""
    return (values * math.log2(math.e)).exp2_()


def rise_of_exp(values: Tensor, powers: Tensor, error: Tensor) -> Tensor:
    """`exp(values + error) - powers`, where `powers` is `exp(values)`."""
    least = powers * error
    if extremes(error)[1] <= SHORT_STEP:
        return least
    raised = exp(values + error)
    # The difference cancels where the error is small, and there the slopes at its two ends close in on it.
    rise = torch.maximum(raised - powers, least)
    return torch.minimum(rise, raised.mul_(error), out=rise)


def _add_change(call: Call, error: Tensor, parameter: str, operand: Operand) -> None:
    """The operand moves by its error to both sides. A side outside the function's domain is ignored."""
    name, out = call.op.name, call.out
    values = operand.value.double() if operand.is_tensor else operand.value
    reach = operand.error
    wide = reach.double() if isinstance(reach, Tensor) else abs(values) * operand.roundoffs * call.roundoff.u
    above, below = (change(call.rerun(**{parameter: moved})[0], out) for moved in (values + wide, values - wide))
    error.add_(torch.fmax(above, below).to(error.dtype))
    if not isinstance(wide, Tensor):
        return
    most = extremes(wide)[1]
    if name in ("sin", "cos") and not most <= 1:
        error.masked_fill_(wide > 1, 2.0)
    if not most < math.inf:
        error.masked_fill_(wide.isinf(), math.inf)
    if name == "pow" and parameter == "self":
        error.masked_fill_((wide >= values.abs()) & (call.named["exponent"] < 0), math.inf)
    elif name in _POLES:
        reaches = wide >= _POLES[name](values)
        # The logarithm of an exact zero is a usual way to write a mask.
        error.masked_fill_(reaches & (wide > 0) if name.startswith("log") else reaches, math.inf)
