"""Rules whose step size does not come from a mean of squares alone."""

import torch
from torch import Tensor

from . import Number, State


def adadelta(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number = 1.0,
    rho: Number = 0.9,
    eps: Number = 1e-6,
    weight_decay: Number = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Adadelta (Zeiler 2012)."""
    grad = -grad if maximize else grad
    if weight_decay:
        grad = grad + weight_decay * param
    v = rho * state.get("square_avg", 0.0) + (1 - rho) * grad * grad
    u = state.get("acc_delta", torch.zeros_like(param))
    delta = (u + eps).sqrt() / (v + eps).sqrt() * grad
    return param - lr * delta, {"square_avg": v, "acc_delta": rho * u + (1 - rho) * delta * delta}


def adamax(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    step: int,
    lr: Number = 2e-3,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Adam with the infinity norm (Kingma and Ba 2015, section 7.1)."""
    grad = -grad if maximize else grad
    if weight_decay:
        grad = grad + weight_decay * param
    m = betas[0] * state.get("exp_avg", 0.0) + (1 - betas[0]) * grad
    u = torch.maximum(betas[1] * state.get("exp_inf", torch.zeros_like(param)), grad.abs() + eps)
    return param - lr / (1 - betas[0] ** step) * (m / u), {"exp_avg": m, "exp_inf": u}


def rprop(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number = 1e-2,
    etas: tuple[Number, Number] = (0.5, 1.2),
    step_sizes: tuple[Number, Number] = (1e-6, 50.0),
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Rprop (Riedmiller and Braun 1993), without backtracking: where the sign turns, the element rests for a step."""
    grad = -grad if maximize else grad
    agreement = grad.sign() * state.get("prev", torch.zeros_like(param)).sign()
    factor = torch.where(agreement > 0, etas[1], torch.where(agreement < 0, etas[0], 1.0))
    size = (state.get("step_size", lr) * factor).clamp(min=step_sizes[0]).clamp(max=step_sizes[1])
    grad = torch.where(agreement < 0, 0.0, grad)
    return param - size * grad.sign(), {"prev": grad, "step_size": size}
