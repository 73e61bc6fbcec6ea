"""The fused ops that most references spend their time in, as a kernel that rounds after every step computes them.

Each formula takes the steps of torch's decomposition, but in place and without its dispatcher. The decomposition serves
all other ops, and `tests/oracle/test_ensemble.py` holds the two to the same errors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..numerics.memory import unwritten_like

# Rounds a tensor in place, and gives it back.
Round = Callable[[Tensor], Tensor]
# Each takes a `Round`, and then the op's own arguments, whose tensors are contiguous floats, and not empty.
STEPWISE: dict[str, Callable[..., Any]] = {}
# Stands for a layer norm whose output nothing needs. It is no op of torch's.
LAYER_NORM_STATISTICS = "layer_norm_statistics"
# The constants of GELU's approximation by tanh (Hendrycks and Gimpel 2016).
_TANH_SCALE, _TANH_CUBE = math.sqrt(2 / math.pi), 0.044715


def _steps_of(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(formula: Callable[..., Any]) -> Callable[..., Any]:
        STEPWISE[name] = formula
        return formula

    return register


def _minus(first: Tensor, second: Tensor) -> Tensor:
    """In huge pages if it is large, as the next is. It has the shape of the `first`."""
    return torch.sub(first, second, out=unwritten_like(first))


def _times(first: Tensor, second: Tensor | float) -> Tensor:
    return torch.mul(first, second, out=unwritten_like(first))


@_steps_of("_softmax")
def softmax(rounded: Round, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = rounded(_minus(x, x.amax(dim, keepdim=True)))
    rounded(powers.exp_())
    total = rounded(powers.sum(dim, keepdim=True))
    return rounded(powers.div_(total))


@_steps_of("_safe_softmax")
def safe_softmax(rounded: Round, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Zeros for a row that is all masked."""
    limits = torch.finfo(x.dtype)
    peak = x.amax(dim, keepdim=True).clamp_(min=limits.min)
    powers = rounded(_minus(x, peak))
    rounded(powers.exp_())
    total = rounded(powers.sum(dim, keepdim=True))
    return rounded(powers.div_(total.clamp_(min=limits.tiny)))


@_steps_of("_softmax_backward_data")
def softmax_backward(rounded: Round, grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    weighted = rounded(_times(grad, out))
    total = rounded(weighted.sum(dim, keepdim=True))
    return rounded(weighted.sub_(rounded(_times(out, total))))


@_steps_of("_log_softmax")
def log_softmax(rounded: Round, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = rounded(_minus(x, x.amax(dim, keepdim=True)))
    total = rounded(rounded(shifted.exp()).sum(dim, keepdim=True))
    return rounded(shifted.sub_(rounded(total.log_())))


@_steps_of("_log_softmax_backward_data")
def log_softmax_backward(rounded: Round, grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    shares = rounded(out.exp())
    total = rounded(grad.sum(dim, keepdim=True))
    rounded(shares.mul_(total))
    return rounded(torch.sub(grad, shares, out=shares))


@_steps_of("gelu")
def gelu(rounded: Round, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        gate = rounded(rounded(x * x).mul_(x))
        rounded(gate.mul_(_TANH_CUBE))
        rounded(gate.add_(x))
        rounded(gate.mul_(_TANH_SCALE))
        half = rounded(x * 0.5)
        rounded(gate.tanh_())
    else:
        half = rounded(x * 0.5)
        gate = rounded(x * math.sqrt(0.5))
        rounded(gate.erf_())
    rounded(gate.add_(1))
    return rounded(gate.mul_(half))


@_steps_of("gelu_backward")
def gelu_backward(rounded: Round, grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    slope = _tanh_gelu_slope(rounded, x) if approximate == "tanh" else _gelu_slope(rounded, x)
    return rounded(grad * slope)


def _gelu_slope(rounded: Round, x: Tensor) -> Tensor:
    cdf = rounded(x * math.sqrt(0.5))
    rounded(cdf.erf_())
    rounded(cdf.add_(1))
    rounded(cdf.mul_(0.5))
    pdf = rounded(x * x)
    rounded(pdf.mul_(-0.5))
    rounded(pdf.exp_())
    rounded(pdf.mul_(1 / math.sqrt(2 * math.pi)))
    return rounded(cdf.add_(rounded(pdf.mul_(x))))


def _tanh_gelu_slope(rounded: Round, x: Tensor) -> Tensor:
    square = rounded(x * x)
    tanh = rounded(square * x)
    rounded(tanh.mul_(_TANH_CUBE))
    rounded(tanh.add_(x))
    rounded(tanh.mul_(_TANH_SCALE))
    rounded(tanh.tanh_())
    half = rounded(x * 0.5)
    gate = rounded(tanh + 1)
    rounded(gate.mul_(0.5))
    tanh_slope = rounded(tanh.mul_(tanh))
    rounded(tanh_slope.neg_().add_(1))
    inner_slope = rounded(square.mul_(3 * _TANH_CUBE))
    rounded(inner_slope.add_(1))
    rounded(inner_slope.mul_(_TANH_SCALE))
    rounded(half.mul_(tanh_slope))
    rounded(half.mul_(inner_slope))
    return rounded(gate.add_(half))


@_steps_of(LAYER_NORM_STATISTICS)
def layer_norm_statistics(
    rounded: Round, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """In the output's place, it gives a temporary of that shape."""
    inner = list(range(x.dim() - len(shape), x.dim()))
    mean = rounded(x.mean(inner, keepdim=True))
    squares = rounded(_minus(x, mean))
    rounded(squares.mul_(squares))
    variance = rounded(squares.sum(inner, keepdim=True))
    rounded(variance.div_(math.prod(shape)))
    rounded(variance.add_(eps))
    return squares, mean, rounded(variance.rsqrt_())


@_steps_of("native_layer_norm")
def layer_norm(
    rounded: Round, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    unwritten, mean, rstd = layer_norm_statistics(rounded, x, shape, weight, bias, eps)
    out = rounded(torch.sub(x, mean, out=unwritten))
    rounded(out.mul_(rstd))
    if weight is not None:
        rounded(out.mul_(weight))
    if bias is not None:
        rounded(out.add_(bias))
    return out, mean, rstd


@_steps_of("native_layer_norm_backward")
def layer_norm_backward(
    rounded: Round,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    outer = list(range(x.dim() - len(shape)))
    per_row = (*x.shape[: len(outer)], *[1] * len(shape))
    mean, rstd = mean.view(per_row), rstd.view(per_row)
    for_input = for_weight = for_bias = None
    if output_mask[0] or output_mask[1]:
        normed = rounded(_minus(x, mean))
        rounded(normed.mul_(rstd))
    if output_mask[0]:
        for_input = _layer_norm_input_gradient(rounded, grad, normed, rstd, weight, shape)
    if output_mask[1] and weight is not None:
        terms = rounded(normed.mul_(grad))
        for_weight = rounded(terms.sum(outer)) if outer else terms
    if output_mask[2] and bias is not None:
        for_bias = rounded(grad.sum(outer)) if outer else grad.clone()
    return for_input, for_weight, for_bias


def _layer_norm_input_gradient(
    rounded: Round, grad: Tensor, normed: Tensor, rstd: Tensor, weight: Tensor | None, shape: Sequence[int]
) -> Tensor:
    inner, width = list(range(grad.dim() - len(shape), grad.dim())), math.prod(shape)
    scaled = grad.clone() if weight is None else rounded(_times(grad, weight))
    result = rounded(_times(scaled, width))
    total = rounded(scaled.sum(inner, keepdim=True))
    along = rounded(rounded(scaled.mul_(normed)).sum(inner, keepdim=True))
    projection = rounded(torch.mul(normed, along, out=scaled))
    rounded(result.sub_(total))
    rounded(result.sub_(projection))
    return rounded(result.mul_(rounded(rstd / width)))
