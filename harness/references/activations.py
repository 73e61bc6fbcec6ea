"""Activations, by their defining formulas."""

import math
from typing import Any

import torch
from torch import Tensor


def relu(x: Tensor) -> Tensor:
    return torch.where(x <= 0, 0.0, x)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return torch.where(x > 0, x, negative_slope * x)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """Clevert et al. 2016."""
    return torch.where(x > 0, x, alpha * expm1(torch.where(x > 0, 0.0, x)))


def sigmoid(x: Tensor) -> Tensor:
    """Its derivative is taken from its value, as in every kernel, and so cancels where that nears 1."""
    value = _logistic(x.detach())
    return _with_slope(x, value, value * (1 - value))


def _logistic(x: Tensor) -> Tensor:
    """The exponent is never positive, so that neither side overflows."""
    small = (-x.abs()).exp()
    return torch.where(x > 0, 1.0, small) / (1 + small)


def tanh(x: Tensor) -> Tensor:
    """Its derivative, too, is taken from its value."""
    decayed = (-2 * x.detach().abs()).expm1()
    value = torch.where(x > 0, -decayed, decayed) / (2 + decayed)
    return _with_slope(x, value, 1 - value * value)


def silu(x: Tensor) -> Tensor:
    """Elfwing et al. 2018."""
    return x * x.sigmoid()


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Hendrycks and Gimpel 2016."""
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())


def softplus(x: Tensor, beta: float = 1.0) -> Tensor:
    """log(1 + exp(beta x)) / beta."""
    z = beta * x
    return (torch.where(z > 0, z, 0.0) + torch.where(z > 0, -z, z).exp().log1p()) / beta


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Shazeer 2020."""
    return silu(gate) * up


def expm1(x: Tensor) -> Tensor:
    """With exp(x) as its derivative. torch's adds 1 to the result, which cancels for a negative x."""
    return _with_slope(x, x.detach().expm1(), x.detach().exp())


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, slope: Tensor) -> Tensor:
        ctx.slope = slope
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return grads[0] * ctx.slope, None, None


def _with_slope(x: Tensor, value: Tensor, slope: Tensor) -> Tensor:
    """A function's `value` at `x`, with the derivative `slope`."""
    result: Tensor = _WithSlope.apply(x, value, slope)  # type: ignore[no-untyped-call]
    return result
