"""Third-party optimizers that need a little help to run as subjects."""

import importlib
from typing import Any

import torch
from torch import Tensor


def torchao_adamw(params: Any, lr: float = 1e-3, **hyper: Any) -> Any:
    """torchao's AdamW, uncompiled: it would compile a kernel for each shape, layout and hyper-parameter."""
    optimizer = importlib.import_module("torchao.optim")._AdamW(params, lr, **hyper)
    optimizer.step = torch.compiler.set_stance("force_eager")(optimizer.step)
    return optimizer


def debiased_adamw(
    param: Tensor,
    grad: Tensor,
    state: dict[str, Tensor],
    *,
    step: int,
    lr: Tensor,
    betas: tuple[Tensor, Tensor],
    eps: Tensor,
    weight_decay: Tensor,
) -> tuple[Tensor, dict[str, Tensor]]:
    """AdamW for optimizers that store the moments with their bias already corrected."""
    new = {}
    for name, beta, value in zip(("exp_avg", "exp_avg_sq"), betas, (grad, grad * grad), strict=True):
        weight = (1 - beta) / (1 - beta**step)
        new[name] = state[name] + weight * (value - state[name]) if state else value
    return param * (1 - lr * weight_decay) - lr * new["exp_avg"] / (new["exp_avg_sq"].sqrt() + eps), new
