"""Which factors the model's gradients carry, so that scaled and unscaled ones are never confused."""

import weakref
from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .private import after_backward, edits
from .tensors import all_true, at_least_fp32


def values_of(grad: Tensor) -> Tensor:
    return at_least_fp32(grad).coalesce().values() if grad.is_sparse else grad


class Ledger:
    def __init__(self) -> None:
        # None unless the gradients came from a scaled loss.
        self.loss_scale: float | None = None
        self.multiplier = 1.0
        self._in_scaled_backward = self._mixed = False
        self._guards: list[RemovableHandle] = []
        self._spent: list[tuple[Tensor, weakref.ref[Tensor], int]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies of parameters have no gradients and no hooks.
        return Ledger, ()

    @property
    def factor(self) -> float:
        """What turns `.grad` into the gradient to step with."""
        return self.multiplier / (self.loss_scale or 1.0)

    def scale(self, loss: Tensor, scale: float, params: Collection[Tensor]) -> Tensor:
        scaled = at_least_fp32(loss) * scale
        if scaled.requires_grad:
            # Not recorded until the backward pass: there may be none, or a zero_grad before it.
            scaled.register_hook(lambda _: self._enter_backward(scale, params))
        return scaled

    def _enter_backward(self, scale: float, params: Collection[Tensor]) -> None:
        if self.loss_scale != scale:
            if not all_true((values_of(param.grad) == 0).all() for param in params if param.grad is not None):
                raise RuntimeError(
                    "the model has gradients from an earlier step or from a plain backward(), to which scaled ones "
                    "cannot be added; call optimizer.zero_grad(), and pass every loss to optimizer.backward(loss)"
                )
            self._disarm()
            self.loss_scale = scale
            self._guards = [p.register_post_accumulate_grad_hook(self._accumulated) for p in params if p.requires_grad]
        self._in_scaled_backward = True
        after_backward(self._leave_backward)

    def _leave_backward(self) -> None:
        self._in_scaled_backward = False

    def _accumulated(self, param: Tensor) -> None:
        self._mixed |= not self._in_scaled_backward

    def _disarm(self) -> None:
        for guard in self._guards:
            guard.remove()
        self.loss_scale, self._guards, self._spent = None, [], []
        self._in_scaled_backward = self._mixed = False

    def check(self) -> None:
        if self._mixed:
            raise RuntimeError(
                "a plain backward() followed a scaled one, so the gradients have no single scale; call "
                "optimizer.zero_grad(), and pass every loss to optimizer.backward(loss)"
            )
        for param, grad, count in self._spent:
            if param.grad is not None and param.grad is grad() and edits(param.grad) == count:
                raise RuntimeError("the last step already used these scaled gradients; call optimizer.zero_grad()")

    def clear(self) -> None:
        self._disarm()
        self.multiplier = 1.0

    def spend(self, params: Collection[Tensor]) -> None:
        """After a step, `.grad` still holds scaled values, which the next one must not take for unscaled."""
        scaled = self.loss_scale is not None
        self.clear()
        if scaled:
            self._spent = [(p, weakref.ref(p.grad), edits(p.grad)) for p in params if p.grad is not None]
