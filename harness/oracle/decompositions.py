"""Formulas for ops that have no rule of their own, where torch's formula is missing or not the stable one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .private import Function, Op, aten

# As a loss's argument `reduction`.
_MEAN = 1


def var_mean(
    x: Tensor, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """Two passes, since a bound that followed the one-pass formula would excuse its cancellation."""
    dims = list(dim or range(x.dim()))
    count = math.prod(x.shape[d] for d in dims) if x.dim() else 1
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    variance = (centred * centred).sum(dims, keepdim=keepdim) / max(
        count - (1 if correction is None else correction), 0
    )
    return variance, mean.reshape(variance.shape)


def _std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(*args, **kwargs)
    return variance.sqrt(), mean


def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    """Pairwise: relative errors add, so that any order gets the same bound."""
    shape = torch.sum(x.detach(), dim, keepdim=keepdim).shape
    factors = x.reshape(-1) if dim is None or x.dim() == 0 else x.movedim(dim, 0)
    while len(factors) > 1:
        half = len(factors) // 2
        factors = torch.cat([factors[:half] * factors[half : 2 * half], factors[2 * half :]])
    return factors.reshape(shape).clone()


def _running_product(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    if x.dim() == 0:
        return x.clone()
    products, step = x.movedim(dim, 0), 1
    while step < len(products):
        products = torch.cat([products[:step], products[step:] * products[:-step]])
        step *= 2
    return products.movedim(0, dim).clone()


def _shrink_backward(grad: Tensor, x: Tensor, width: float) -> Tensor:
    return torch.where(x.abs() <= width, 0.0, grad)


def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    others = [other for other in range(v.dim()) if other != dim % v.dim()]
    along = (grad * v).sum(others, keepdim=True) if others else grad * v
    scale, norms = g.reshape(along.shape), norms.reshape(along.shape)
    return scale / norms * (grad - v * (along / (norms * norms))), (along / norms).reshape(g.shape)


def _multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """torch's formula also counts the labels from the first -1 on, which its kernels ignore."""
    scores, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    counts = (labels == -1).cumsum(-1) == 0
    classes = torch.arange(scores.shape[-1], device=x.device)
    is_target = ((labels.unsqueeze(-1) == classes) & counts.unsqueeze(-1)).any(-2)
    margins = 1 - scores.gather(-1, labels * counts).unsqueeze(-1) + scores.unsqueeze(-2)
    terms = torch.where(counts.unsqueeze(-1) & ~is_target.unsqueeze(-2), margins.clamp_min(0), 0.0)
    losses = terms.sum((-2, -1)) / len(classes)
    reduce = (torch.clone, torch.mean, torch.sum)[reduction]
    return reduce(losses), is_target.to(x.dtype)


def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total_weight: Tensor
) -> Tensor:
    """The steps of torch's formula, but on the targets alone and not on every class."""
    target = target.long()
    counts = target != ignored
    classes = torch.where(counts, target, 0)
    if reduction == _MEAN:
        grad = grad / total_weight
    if weight is not None:
        grad = grad * weight.take(classes)
    # A product, as in torch's formula, since a negation would be allowed no rounding.
    terms = torch.where(counts, grad, 0) * x.new_full((), -1.0)
    in_each_row = (*x.shape[:-1], 1)
    return x.new_zeros(x.shape).scatter(-1, classes.reshape(in_each_row), terms.reshape(in_each_row))


def layer_norm_columns(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, rstd: Tensor, *parameters_and_mask: Any
) -> list[Tensor]:
    """Those gradients of a layer norm's weight and bias that are asked for, by the steps of torch's formula."""
    rows, wanted = list(range(x.dim() - len(shape))), parameters_and_mask[-1]
    found = [(grad * ((x - mean) * rstd)).sum(rows)] if wanted[1] else []
    return found + ([grad.sum(rows)] if wanted[2] else [])


_OWN: dict[str, Function] = {
    "hardshrink_backward": _shrink_backward,
    "softshrink_backward": _shrink_backward,
    "_weight_norm_interface_backward": _weight_norm_backward,
    "multilabel_margin_loss_forward": _multilabel_margin,
    "nll_loss_backward": _nll_loss_backward,
    "var_mean": var_mean,
    "std_mean": _std_mean,
    "var": lambda *args, **kwargs: var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _std_mean(*args, **kwargs)[0],
    "prod": _product,
    "cumprod": _running_product,
}


def decomposition(op: Op) -> Function | None:
    return _OWN.get(op.name, op.decomposition)


def each_tensor(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
    """A `_foreach_` op as a loop."""
    name = op.name.removeprefix("_foreach_")
    name = {"norm": "linalg_vector_norm", "maximum_": "clamp_min_", "minimum_": "clamp_max_"}.get(name, name)
    results = []
    for position in range(max(len(arg) for arg in args if isinstance(arg, list))):
        items = [arg[position] if isinstance(arg, list) else arg for arg in args]
        if name.startswith("addc") and len(items) == 4:
            value = items.pop()
            kwargs = {"value": value[position].item() if isinstance(value, Tensor) else value}
        results.append(aten(name)(*items, **kwargs))
    return None if op.written else results
