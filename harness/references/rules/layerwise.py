"""Rules that scale each tensor's step by a ratio of norms."""

from typing import Literal

import torch
from torch import Tensor

from . import Number, State
from .adaptive import moments
from .descent import sgd


def _norm(x: Tensor) -> Tensor:
    return x.square().sum().sqrt()


def trust_ratio(
    weight_norm: Tensor, grad_norm: Tensor, weight_decay: Number, eps: Number, trust_coef: Number
) -> Tensor:
    """LARS's layer-wise rate (You et al. 2017); 1 where either norm is zero."""
    ratio = trust_coef * weight_norm / (grad_norm + weight_decay * weight_norm + eps)
    return torch.where((weight_norm > 0) & (grad_norm > 0), ratio, 1.0)


def lars(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number = 1e-3,
    momentum: Number = 0.0,
    dampening: Number = 0.0,
    weight_decay: Number = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    trust_coef: Number = 1e-3,
    eps: Number = 1e-8,
    always_adapt: bool = True,
    adapt_vectors: bool = True,
    zero_grad: Literal["decay", "no_decay", "ratio"] = "decay",
    first_buffer: Literal["gradient", "dampened"] = "gradient",
    trust_clip: bool = False,
    lars_adaptation: bool = True,
    lr_twice: bool = False,
) -> tuple[Tensor, State]:
    """LARS around SGD: the trust ratio is inside the momentum, and `lr` outside.

    Implementations differ at the edges, which the options name; docs/optimizers.md says who needs which.
    """
    grad = -grad if maximize else grad
    weight_norm, grad_norm = _norm(param), _norm(grad)
    is_exempt = (param.dim() < 2 and not adapt_vectors) or not (weight_decay or always_adapt)
    if is_exempt or (zero_grad == "no_decay" and grad_norm == 0):
        adapted = grad
    else:
        ratio: Number = trust_ratio(weight_norm, grad_norm, weight_decay, eps, trust_coef)
        if zero_grad == "ratio" and grad_norm == 0 and weight_decay and weight_norm > 0:
            ratio = trust_coef * weight_norm / (weight_decay * weight_norm + eps)
        if trust_clip:
            ratio = torch.as_tensor(ratio / lr).clamp(max=1)
        if not lars_adaptation:
            ratio = lr if lr_twice else 1.0
        adapted = ratio * (grad + weight_decay * param)
    return sgd(
        param,
        adapted,
        state,
        lr=lr,
        momentum=momentum,
        dampening=dampening,
        nesterov=nesterov,
        first_buffer=first_buffer,
    )


def lamb(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    step: int,
    lr: Number = 1e-3,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-6,
    weight_decay: Number = 0.0,
    decay: Literal["update", "decoupled"] = "update",
    bias_correction: bool = True,
    debias_lr: bool = False,
    max_weight_norm: Number | None = None,
    eps_in_ratio: bool = False,
    always_adapt: bool = True,
    trust_clip: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """LAMB (You et al. 2020): Adam's update with its decay, scaled to the parameter's norm."""
    new = moments(-grad if maximize else grad, state, betas)
    first, second = (1 - betas[0] ** step, 1 - betas[1] ** step) if bias_correction else (1.0, 1.0)
    update = new["exp_avg"] / first / (new["exp_avg_sq"].sqrt() / second**0.5 + eps)
    if weight_decay and decay == "decoupled":
        param = param * (1 - lr * weight_decay)
    elif weight_decay:
        update = update + weight_decay * param
    if weight_decay or always_adapt:
        weight_norm = _norm(param) if max_weight_norm is None else _norm(param).clamp(max=max_weight_norm)
        ratio = trust_ratio(weight_norm, _norm(update), 0.0, eps if eps_in_ratio else 0.0, 1.0)
        update = (ratio.clamp(max=1) if trust_clip else ratio) * update
    return param - (lr / (1 - betas[0] ** step) if debias_lr else lr) * update, new
