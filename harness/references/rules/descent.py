"""Rules without a second moment."""

from typing import Literal

import torch
from torch import Tensor

from . import Number, State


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
    first_buffer: Literal["gradient", "dampened"] = "gradient",
) -> tuple[Tensor, State]:
    """Gradient descent with momentum (Sutskever et al. 2013)."""
    grad = -grad if maximize else grad
    if weight_decay:
        grad = grad + weight_decay * param
    if not momentum:
        return param - lr * grad, {}
    if state or first_buffer == "dampened":
        buffer = momentum * state.get("momentum_buffer", 0.0) + (1 - dampening) * grad
    else:
        buffer = grad
    direction = grad + momentum * buffer if nesterov else buffer
    return param - lr * direction, {"momentum_buffer": buffer}


def asgd(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    step: int,
    lr: Number = 1e-2,
    lambd: Number = 1e-4,
    alpha: Number = 0.75,
    t0: Number = 1e6,
    weight_decay: Number = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Averaged SGD (Polyak and Juditsky 1992), with Bottou's schedule. A step sets the next one's rate and weight."""
    grad = -grad if maximize else grad
    if weight_decay:
        grad = grad + weight_decay * param
    eta, mu, average = state.get("eta", lr), state.get("mu", 1.0), state.get("ax", 0.0)
    param = param * (1 - lambd * eta) - eta * grad
    return param, {
        "ax": (1 - mu) * average + mu * param,
        "eta": torch.as_tensor(lr / (1 + lambd * lr * step) ** alpha),
        "mu": 1 / torch.as_tensor(step - t0).clamp(min=1),
    }


def lion(
    param: Tensor,
    grad: Tensor,
    state: State,
    *,
    lr: Number = 1e-4,
    betas: tuple[Number, Number] = (0.9, 0.99),
    weight_decay: Number = 0.0,
    maximize: bool = False,
) -> tuple[Tensor, State]:
    """Lion (Chen et al. 2023): the sign of an interpolated momentum, with decoupled decay."""
    beta1, beta2 = betas
    grad = -grad if maximize else grad
    m = state.get("exp_avg", 0.0)
    direction = (beta1 * m + (1 - beta1) * grad).sign()
    return param * (1 - lr * weight_decay) - lr * direction, {"exp_avg": beta2 * m + (1 - beta2) * grad}
