"""Rules that treat a parameter as a matrix."""

from typing import Literal

import torch
from torch import Tensor

from ...oracle.marker import low
from . import Number, State

_FACTORS = {"row_var": -1, "col_var": -2}


def _rms(x: Tensor) -> Tensor:
    return (x * x).mean().sqrt()


def adafactor(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    step: int,
    dtype: torch.dtype,
    lr: Number = 1e-2,
    beta2_decay: Number = -0.8,
    eps: tuple[Number | None, Number] = (None, 1e-3),
    d: Number = 1.0,
    weight_decay: Number = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Adafactor (Shazeer and Stern 2018). As in torch, the first eps is a floor, and by default the dtype's."""
    grad = -grad if maximize else grad
    floor = torch.finfo(dtype).eps if eps[0] is None else eps[0]
    share = step**beta2_decay
    squares = grad * grad

    def averaged(name: str, value: Tensor) -> Tensor:
        return (1 - share) * state.get(name, 0.0) + share * value

    if param.dim() > 1:
        rows, columns = (averaged(name, squares.mean(dim, keepdim=True)) for name, dim in _FACTORS.items())
        new, v = {"row_var": rows, "col_var": columns}, rows * columns / rows.mean(-2, keepdim=True).clamp(min=floor)
    else:
        v = averaged("variance", squares)
        new = {"variance": v}
    update = grad * v.clamp(min=floor * floor).rsqrt()
    size = _rms(param).clamp(min=eps[1]) * torch.as_tensor(lr).clamp(max=step**-0.5)
    return param * (1 - lr * weight_decay) - size / (_rms(update) / d).clamp(min=1) * update, new


def muon(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number = 1e-3,
    weight_decay: Number = 0.1,
    momentum: Number = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[Number, Number, Number] = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    eps: Number = 1e-7,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original",
) -> tuple[Tensor, State]:
    """Muon (Jordan et al. 2024): the momentum, nearly orthogonalised by Newton-Schulz steps in bf16.

    With `match_rms_adamw`, the update has the size that AdamW's would have (Liu et al. 2025).
    """
    if adjust_lr_fn not in (None, "original", "match_rms_adamw"):
        raise ValueError(f"unknown adjust_lr_fn {adjust_lr_fn!r}; choose from original, match_rms_adamw")

    def rounded(x: Tensor) -> Tensor:
        return low(x, torch.bfloat16)

    buffer = momentum * state.get("momentum_buffer", 0.0) + (1 - momentum) * grad
    x = rounded((1 - momentum) * grad + momentum * buffer if nesterov else buffer)
    rows, columns = x.shape
    x = x.mT if rows > columns else x
    x = rounded(x / rounded((x * x).sum().sqrt()).clamp(min=eps))
    a, b, c = ns_coefficients
    for _ in range(ns_steps):
        gram = rounded(x @ x.mT)
        x = rounded(a * x + rounded(b * gram + c * (gram @ gram)) @ x)
    if adjust_lr_fn == "match_rms_adamw":
        size = lr * 0.2 * max(rows, columns) ** 0.5
    else:
        size = lr * max(1, rows / columns) ** 0.5
    return param * (1 - lr * weight_decay) - size * (x.mT if rows > columns else x), {"momentum_buffer": buffer}
