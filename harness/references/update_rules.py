"""Optimizers' update rules, as pure functions.

A rule takes one parameter, its gradient and its state before the step, and returns the new parameter and state.
The state is empty before the first step, and `step` counts from 1. Names and defaults are torch's. Every function
here that takes `param, grad, state` can be named as a case's `reference`.
"""

import torch
from torch import Tensor

State = dict[str, Tensor]
Number = Tensor | float


def sgd(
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
) -> tuple[Tensor, State]:
    """Gradient descent with momentum (Sutskever et al. 2013). The first buffer is the gradient itself."""
    grad = -grad if maximize else grad
    if weight_decay:
        grad = grad + weight_decay * param
    if not momentum:
        return param - lr * grad, {}
    buffer = momentum * state["momentum_buffer"] + (1 - dampening) * grad if state else grad
    direction = grad + momentum * buffer if nesterov else buffer
    return param - lr * direction, {"momentum_buffer": buffer}


def adam(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    step: int,
    lr: Number = 1e-3,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
    decoupled_weight_decay: bool = False,
    amsgrad: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Adam (Kingma and Ba 2015), and AMSGrad (Reddi et al. 2018)."""
    beta1, beta2 = betas
    grad = -grad if maximize else grad
    if weight_decay and decoupled_weight_decay:
        param = param * (1 - lr * weight_decay)
    elif weight_decay:
        grad = grad + weight_decay * param
    m = beta1 * state.get("exp_avg", 0.0) + (1 - beta1) * grad
    v = beta2 * state.get("exp_avg_sq", 0.0) + (1 - beta2) * grad * grad
    new = {"exp_avg": m, "exp_avg_sq": v}
    if amsgrad:
        v = new["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", v), v)
    return param - lr / (1 - beta1**step) * m / (v.sqrt() / (1 - beta2**step) ** 0.5 + eps), new


def adamw(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    step: int,
    lr: Number = 1e-3,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019)."""
    return adam(
        param,
        grad,
        state,
        step=step,
        lr=lr,
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        decoupled_weight_decay=True,
        amsgrad=amsgrad,
        maximize=maximize,
    )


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
) -> tuple[Tensor, State]:
    """LARS around SGD: the trust ratio is inside the momentum, and `lr` outside."""
    ratio = trust_ratio(param.square().sum().sqrt(), grad.square().sum().sqrt(), weight_decay, eps, trust_coef)
    adapted = ratio * ((-grad if maximize else grad) + weight_decay * param)
    return sgd(param, adapted, state, lr=lr, momentum=momentum, dampening=dampening, nesterov=nesterov)
