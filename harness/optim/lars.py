"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg 2017) around any optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .master_weights import MasterWeights
from .tensors import at_least_fp32
from .validation import require_at_least, require_format
from .wrapper import Wrapper, layers

_KEY = "lars"
_FORMAT = 1


def compute_adaptive_lr(
    param_norm: Tensor,
    grad_norm: Tensor,
    weight_decay: float,
    eps: float,
    trust_coef: float,
    out: Tensor | None = None,
) -> Tensor:
    """`trust_coef * param_norm / (grad_norm + weight_decay * param_norm + eps)`, or 1 unless both norms are positive.

    It is computed in fp32 or better, and rounded once to the norms' dtype. If `out` is given, the result is written
    there, and `out` is returned.
    """
    weight, grad = at_least_fp32(param_norm), at_least_fp32(grad_norm)
    ratio = weight / (grad + weight_decay * weight + eps) * trust_coef
    rate = torch.where((weight > 0) & (grad > 0), ratio, torch.ones_like(ratio))
    return rate.to(torch.promote_types(param_norm.dtype, grad_norm.dtype)) if out is None else out.copy_(rate)


class LARS(Wrapper):
    """Scales each parameter's gradient, with its weight decay, by the trust ratio; then `optimizer` steps.

    >>> optimizer = LARS(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4))

    The inner optimizer's `weight_decay` is applied here, and not again by it. Norms and the ratio are computed in
    fp32 or better. `.grad` is left as it was.

    A group with `lars_adaptation=False` has the ratio 1, and keeps its decay. With `lr_twice`, its ratio is its
    learning rate, which therefore acts twice: that is for reproducing runs of code that does so.
    """

    def __init__(
        self, optimizer: Optimizer, eps: float = 1e-8, trust_coef: float = 0.001, *, lr_twice: bool = False
    ) -> None:
        require_at_least(0, eps=eps, trust_coef=trust_coef)
        if any(isinstance(layer, MasterWeights) for layer in layers(optimizer)):
            raise ValueError("LARS would see no gradients around MasterWeights; use MasterWeights(LARS(optimizer))")
        super().__init__(optimizer)
        self.eps, self.trust_coef, self.lr_twice = eps, trust_coef, lr_twice

    def __repr__(self) -> str:
        return f"LARS({self.optimizer!r}, eps={self.eps}, trust_coef={self.trust_coef}, lr_twice={self.lr_twice})"

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A closure runs first, so that the gradients which it computes are the ones that get scaled."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        decays = [(group, group["weight_decay"]) for group in self.param_groups if "weight_decay" in group]
        grads = {param: param.grad for group in self.param_groups for param in group["params"]}
        try:
            for group in self.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        param.grad = self._adapted(param, param.grad, group)
            for group, _ in decays:
                group["weight_decay"] = 0.0
            self.optimizer.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
            for param, grad in grads.items():
                param.grad = grad
        return loss

    @torch.no_grad()
    def _adapted(self, param: Tensor, grad: Tensor, group: dict[str, Any]) -> Tensor:
        if grad.is_sparse:
            raise RuntimeError("LARS does not support sparse gradients")
        weight, gradient, decay = at_least_fp32(param), at_least_fp32(grad), group.get("weight_decay", 0.0)
        if group.get("lars_adaptation", True):
            norms = torch.linalg.vector_norm(weight), torch.linalg.vector_norm(gradient)
            rate: Tensor | float = compute_adaptive_lr(*norms, decay, self.eps, self.trust_coef)
        else:
            rate = group["lr"] if self.lr_twice else 1.0
        if decay:
            # An optimizer that maximizes will negate all this, and the decay must still shrink the weights.
            gradient = gradient + (-decay if group.get("maximize") else decay) * weight
        # Fused optimizers need a gradient with the parameter's strides.
        return torch.empty_like(param, dtype=grad.dtype).copy_(rate * gradient)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with `eps`, `trust_coef` and `lr_twice` under the key "lars"."""
        return {
            **self.optimizer.state_dict(),
            _KEY: {"format": _FORMAT, "eps": self.eps, "trust_coef": self.trust_coef, "lr_twice": self.lr_twice},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the inner optimizer's own, and then keeps `eps`, `trust_coef` and `lr_twice`."""
        own = state_dict.get(_KEY, {})
        require_format("LARS", own, _FORMAT)
        self.optimizer.load_state_dict({key: value for key, value in state_dict.items() if key != _KEY})
        self.eps, self.trust_coef = own.get("eps", self.eps), own.get("trust_coef", self.trust_coef)
        self.lr_twice = own.get("lr_twice", self.lr_twice)
