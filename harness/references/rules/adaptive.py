"""Rules that divide by the root of a second moment."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from . import Number, State


def moments(grad: Tensor, state: State, betas: tuple[Number, Number]) -> State:
    beta1, beta2 = betas
    return {
        "exp_avg": beta1 * state.get("exp_avg", 0.0) + (1 - beta1) * grad,
        "exp_avg_sq": beta2 * state.get("exp_avg_sq", 0.0) + (1 - beta2) * grad * grad,
    }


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
    decay: Literal["l2", "decoupled", "step_size"] = "l2",
    decoupled_weight_decay: bool | None = None,
    eps_on: Literal["corrected", "uncorrected"] = "corrected",
    eps_inside_sqrt: bool = False,
    bias_correction: bool = True,
    amsgrad: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Adam (Kingma and Ba 2015), and AMSGrad (Reddi et al. 2018).

    `eps_on` says whether eps meets the second moment after or before its bias correction. Decay is added to the
    gradient (`l2`), or shrinks the parameter in proportion to `lr` (`decoupled`) or to the bias-corrected step size.
    `decoupled_weight_decay` is torch's switch between the first two.
    """
    if decoupled_weight_decay:
        decay = "decoupled"
    elif decoupled_weight_decay is not None and decay == "decoupled":
        decay = "l2"
    first, second = (1 - betas[0] ** step, 1 - betas[1] ** step) if bias_correction else (1.0, 1.0)
    grad = -grad if maximize else grad
    if weight_decay and decay == "l2":
        grad = grad + weight_decay * param
    elif weight_decay:
        param = param * (1 - weight_decay * (lr if decay == "decoupled" else lr * second**0.5 / first))
    new = moments(grad, state, betas)
    v = new["exp_avg_sq"]
    if amsgrad:
        v = new["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", v), v)
    if eps_on == "corrected":
        size, root = lr / first, (v / second + eps).sqrt() if eps_inside_sqrt else v.sqrt() / second**0.5 + eps
    else:
        size, root = lr * second**0.5 / first, (v + eps).sqrt() if eps_inside_sqrt else v.sqrt() + eps
    return param - size * (new["exp_avg"] / root), new


# Loshchilov and Hutter 2019.
adamw = partial(adam, weight_decay=1e-2, decay="decoupled")


def nadam(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    step: int,
    lr: Number = 2e-3,
    betas: tuple[Number, Number] = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
    momentum_decay: Number = 4e-3,
    decoupled_weight_decay: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Adam with Nesterov momentum and its warm-up schedule (Dozat 2016)."""
    grad = -grad if maximize else grad
    if weight_decay and decoupled_weight_decay:
        param = param * (1 - lr * weight_decay)
    elif weight_decay:
        grad = grad + weight_decay * param
    mu, next_mu = (betas[0] * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (step, step + 1))
    product = torch.as_tensor(state.get("mu_product", 1.0) * mu, dtype=torch.float64)
    new = moments(grad, state, betas)
    root = (new["exp_avg_sq"] / (1 - betas[1] ** step)).sqrt() + eps
    param = param - lr * (1 - mu) / (1 - product) * (grad / root)
    return param - lr * next_mu / (1 - product * next_mu) * (new["exp_avg"] / root), {**new, "mu_product": product}


def radam(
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
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Rectified Adam (Liu et al. 2020). As in torch, it adapts once the average is over 5 steps long, not 4."""
    grad = -grad if maximize else grad
    if weight_decay and decoupled_weight_decay:
        param = param * (1 - lr * weight_decay)
    elif weight_decay:
        grad = grad + weight_decay * param
    new = moments(grad, state, betas)
    direction = new["exp_avg"] / (1 - betas[0] ** step)
    # The length cancels badly in fp32, so it is worked out as Python does it, and no kernel is excused for less.
    beta2 = float(betas[1])
    longest = 2 / (1 - beta2) - 1
    length = longest - 2 * step * beta2**step / (1 - beta2**step)
    if length > 5:
        rectifier = ((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)) ** 0.5
        direction = direction * (rectifier * (1 - beta2**step) ** 0.5 / (new["exp_avg_sq"].sqrt() + eps))
    return param - lr * direction, new


def rmsprop(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number = 1e-2,
    alpha: Number = 0.99,
    eps: Number = 1e-8,
    weight_decay: Number = 0.0,
    momentum: Number = 0.0,
    centered: bool = False,
    eps_inside_sqrt: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """RMSprop (Tieleman and Hinton 2012), centred as in Graves 2013."""
    grad = -grad if maximize else grad
    if weight_decay:
        grad = grad + weight_decay * param
    v = alpha * state.get("square_avg", 0.0) + (1 - alpha) * grad * grad
    new = {"square_avg": v}
    if centered:
        mean = new["grad_avg"] = alpha * state.get("grad_avg", 0.0) + (1 - alpha) * grad
        v = v - mean * mean
    direction = grad / ((v + eps).sqrt() if eps_inside_sqrt else v.sqrt() + eps)
    if momentum:
        direction = new["momentum_buffer"] = momentum * state.get("momentum_buffer", 0.0) + direction
    return param - lr * direction, new


def adagrad(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    step: int,
    lr: Number = 1e-2,
    lr_decay: Number = 0.0,
    weight_decay: Number = 0.0,
    initial_accumulator_value: Number = 0.0,
    eps: Number = 1e-10,
    eps_inside_sqrt: bool = False,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Adagrad (Duchi et al. 2011)."""
    grad = -grad if maximize else grad
    if weight_decay:
        grad = grad + weight_decay * param
    total = state.get("sum", initial_accumulator_value) + grad * grad
    root = (total + eps).sqrt() if eps_inside_sqrt else total.sqrt() + eps
    return param - lr / (1 + (step - 1) * lr_decay) * grad / root, {"sum": total}
