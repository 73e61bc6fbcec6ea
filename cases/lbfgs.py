"""Three steps of L-BFGS at a fixed rate, on the loss sum(curvature * x^2) / 2."""

import torch
from torch import Tensor

STEPS, RATE = 3, 0.5


def three_steps(start: Tensor, curvature: Tensor) -> Tensor:
    x = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([x], lr=RATE, max_iter=1)

    def closure() -> float:
        x.grad = curvature * x.detach()
        return float((x.grad.double() * x.detach()).sum() / 2)

    for _ in range(STEPS):
        optimizer.step(closure)
    return x.detach() - start


def two_loop_recursion(start: Tensor, curvature: Tensor) -> Tensor:
    """Nocedal 1980. As in torch, the first step is at most as long as the rate, in the 1-norm."""
    x, history = start, list[tuple[Tensor, Tensor]]()
    for _ in range(STEPS):
        grad = direction = curvature * x
        shares = []
        for s, y in reversed(history):
            shares.append(s @ direction / (s @ y))
            direction = direction - shares[-1] * y
        if history:
            s, y = history[-1]
            direction = direction * (s @ y / (y @ y))
        else:
            direction = direction / grad.abs().sum().clamp(min=1)
        for (s, y), share in zip(history, reversed(shares), strict=True):
            direction = direction + (share - y @ direction / (s @ y)) * s
        x = x - RATE * direction
        history.append((-RATE * direction, curvature * x - grad))
    return x - start
