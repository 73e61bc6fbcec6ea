"""The errors of the fused ops that most references spend their time in, without following them op by op.

Each formula takes the steps of torch's decomposition, which stays as the slow twin: it serves values that are not
ordinary, and `tests/oracle/test_closed_forms.py` holds the two to the same bound.
"""

import math
from collections.abc import Callable

from .bounded import Bounded, Steps, Unusual, require_ordinary
from .call import Call, Errors
from .findings import Observer

# Gives one result for each of the op's outputs.
Formula = Callable[["Operands"], list[Bounded]]
FORMULAS: dict[str, Formula] = {}
# The constants of GELU's approximation by tanh (Hendrycks and Gimpel 2016).
_TANH_SCALE, _TANH_CUBE = math.sqrt(2 / math.pi), 0.044715


class Operands:
    """An op's arguments by name."""

    def __init__(self, call: Call, steps: Steps) -> None:
        self._shadow, self._steps, self.named = call.shadow, steps, call.named

    def __getitem__(self, name: str) -> Bounded:
        tensor = self.named[name]
        return self._steps.operand(tensor, self._shadow.get(tensor))

    def below_maximum(self, name: str, dim: int) -> Bounded:
        tensor = self.named[name]
        return self._steps.below_maximum(tensor, self._shadow.get(tensor), dim)


def closed_errors(call: Call, observer: Observer) -> Errors | None:
    """None if the op's closed form does not cover its values. The observer has then seen nothing."""
    precision = call.roundoff.precision
    is_plain = all(tensor.dtype == precision and tensor.dim() and tensor.numel() for tensor in call.data)
    if not is_plain or call.scalar_slack or not call.roundoff.masks:
        return None
    before, steps = observer.findings, Steps(call.roundoff, observer, call.backward)
    try:
        results = FORMULAS[call.op.name](Operands(call, steps))
        errors: Errors = [steps.finished(result, out) for out, result in zip(call.outputs, results, strict=True)]
    except Unusual:
        observer.findings = before
        return None
    if not call.backward:
        observer.saw_arithmetic()
    return errors


def _formula_of(*names: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        FORMULAS.update(dict.fromkeys(names, formula))
        return formula

    return register


@_formula_of("_softmax", "_safe_softmax")
def softmax(operands: Operands) -> list[Bounded]:
    """The two differ only in a row that is all masked, which is unusual."""
    dim = operands.named["dim"]
    powers = operands.below_maximum("self", dim).exp()
    return [powers / powers.sum([dim])]


@_formula_of("_softmax_backward_data")
def softmax_backward(operands: Operands) -> list[Bounded]:
    out = operands["output"]
    weighted = operands["grad_output"] * out
    return [weighted - out * weighted.sum([operands.named["dim"]])]


@_formula_of("_log_softmax")
def log_softmax(operands: Operands) -> list[Bounded]:
    dim = operands.named["dim"]
    shifted = operands.below_maximum("self", dim)
    require_ordinary(shifted.values)
    return [shifted - shifted.exp().sum([dim]).log()]


@_formula_of("_log_softmax_backward_data")
def log_softmax_backward(operands: Operands) -> list[Bounded]:
    grad = operands["grad_output"]
    return [grad - operands["output"].exp() * grad.sum([operands.named["dim"]])]


@_formula_of("gelu")
def gelu(operands: Operands) -> list[Bounded]:
    x = operands["self"]
    if operands.named["approximate"] == "tanh":
        inner = (x + x * x * x * _TANH_CUBE) * _TANH_SCALE
        return [x * 0.5 * (inner.tanh() + 1)]
    return [x * 0.5 * ((x * math.sqrt(0.5)).erf() + 1)]


@_formula_of("gelu_backward")
def gelu_backward(operands: Operands) -> list[Bounded]:
    grad, x = operands["grad_output"], operands["self"]
    square = x * x
    if operands.named["approximate"] == "tanh":
        tanh = ((x + square * x * _TANH_CUBE) * _TANH_SCALE).tanh()
        inner_slope = (square * (3 * _TANH_CUBE) + 1) * _TANH_SCALE
        return [grad * ((tanh + 1) * 0.5 + x * 0.5 * (1 - tanh * tanh) * inner_slope)]
    cdf = ((x * math.sqrt(0.5)).erf() + 1) * 0.5
    pdf = (square * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return [grad * (cdf + x * pdf)]


@_formula_of("silu")
def silu(operands: Operands) -> list[Bounded]:
    x = operands["self"]
    return [x.gated(x.sigmoid())]


@_formula_of("silu_backward")
def silu_backward(operands: Operands) -> list[Bounded]:
    x = operands["self"]
    gate = x.sigmoid()
    return [operands["grad_output"] * (x * (1 - gate) + 1).gated(gate)]


@_formula_of("_weight_norm_interface")
def weight_norm(operands: Operands) -> list[Bounded]:
    v = operands["v"]
    norms = v.square().sum(_other_dims(v, operands["g"], operands.named["dim"])).sqrt()
    return [v * (operands["g"] / norms), norms]


@_formula_of("_weight_norm_interface_backward")
def weight_norm_backward(operands: Operands) -> list[Bounded]:
    grad, v, g, norms = (operands[name] for name in ("grad_w", "saved_v", "saved_g", "saved_norms"))
    along = (grad * v).sum(_other_dims(v, g, operands.named["dim"]))
    return [g / norms * (grad - v * (along / (norms * norms))), along / norms]


def _other_dims(v: Bounded, g: Bounded, dim: int) -> list[int]:
    if v.values.dim() != g.values.dim() or v.values.numel() == g.values.numel() or dim < 0:
        raise Unusual
    return [other for other in range(v.values.dim()) if other != dim]


@_formula_of("native_layer_norm")
def layer_norm(operands: Operands) -> list[Bounded]:
    x, named = operands["input"], operands.named
    inner = range(x.values.ndim - len(named["normalized_shape"]), x.values.ndim)
    mean = x.sum(inner, mean=True)
    centred = x - mean
    variance = (centred * centred).sum(inner) / math.prod(named["normalized_shape"])
    rstd = (variance + named["eps"]).rsqrt()
    out = centred * rstd
    if named["weight"] is not None:
        out = out * operands["weight"]
    if named["bias"] is not None:
        out = out + operands["bias"]
    return [out, mean, rstd]


@_formula_of("native_layer_norm_backward")
def layer_norm_backward(operands: Operands) -> list[Bounded]:
    grad, rstd, named = operands["grad_out"], operands["rstd"], operands.named
    first_inner = grad.values.ndim - len(named["normalized_shape"])
    outer, inner = range(first_inner), range(first_inner, grad.values.ndim)
    if not outer or rstd.values.ndim != grad.values.ndim:
        raise Unusual
    wants_input, wants_weight, wants_bias = named["output_mask"]
    normed = (operands["input"] - operands["mean"]) * rstd
    found = []
    if wants_input:
        width = math.prod(named["normalized_shape"])
        scaled = grad if named["weight"] is None else grad * operands["weight"]
        centred = scaled * width - scaled.sum(inner) - normed * (scaled * normed).sum(inner)
        found.append(rstd / width * centred)
    if wants_weight and named["weight"] is not None:
        found.append((grad * normed).sum(outer))
    if wants_bias and named["bias"] is not None:
        found.append(grad.sum(outer))
    return found
