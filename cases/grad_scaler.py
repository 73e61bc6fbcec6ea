"""A step through torch's GradScaler, in the shape of an optimizer."""

from collections.abc import Callable
from typing import Any

import torch


class WithGradScaler:
    """Scales the gradients as a scaled loss would have, and lets the scaler undo that.

    The scale is small, so that no gradient overflows fp16, and grows once in a run of five steps.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.device = optimizer.param_groups[0]["params"][0].device
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=8, growth_interval=3)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        grads = {p: p.grad for group in self.param_groups for p in group["params"] if p.grad is not None}
        if grads:
            scale = self.scaler.scale(torch.ones((), device=self.device))
            for param, grad in grads.items():
                param.grad = grad * scale.item()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            for param, grad in grads.items():
                param.grad = grad
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
