"""fp32 master weights, loss scaling and clipping around any optimizer."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from .adam import Adam
from .ledger import Ledger, values_of
from .loss_scaler import LossScaler
from .masters import Masters, StateView
from .precision import Precision
from .sync import Sync
from .tensors import all_finite, at_least_fp32
from .validation import require_at_least, require_format
from .wrapper import Wrapper, layers

_KEY = "master_weights"
_FORMAT = 1
# Matched by exact type, because a subclass may add a per-tensor rule.
_ELEMENTWISE = (
    *(Adam, optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)


def _check_inner(optimizer: Optimizer, flat: bool) -> None:
    for layer in layers(optimizer):
        if isinstance(layer, MasterWeights):
            raise ValueError("this optimizer already has master weights")
        if isinstance(layer, Adam) and layer._mode not in (None, Precision.FULL_PRECISION):
            raise ValueError(f"Adam with precision={layer.precision.value!r} cannot step fp32 masters; leave it unset")
        if isinstance(layer, Adam) and layer._masters():
            raise ValueError("this Adam already has master weights; wrap it before its first step")
    if flat and type(optimizer) not in _ELEMENTWISE and not getattr(optimizer, "supports_flat_params", False):
        raise ValueError(
            f"flat=True would make {type(optimizer).__name__} treat many tensors as one; use flat=False, or set "
            "optimizer.supports_flat_params = True if its rule is elementwise"
        )


class MasterWeights(Wrapper):
    """`optimizer` steps fp32 copies of its parameters, which are then rounded once into the model.

    >>> optimizer = MasterWeights(torch.optim.AdamW(model.half().parameters()), max_grad_norm=1.0)
    >>> optimizer.backward(loss)
    >>> optimizer.step()
    >>> optimizer.zero_grad()

    `loss_scale` is a `LossScaler`, a fixed number, None, or "auto": a `LossScaler()` if any parameter is fp16. It
    concerns only gradients that come through `backward` or `scale`. If those are not finite the step is skipped;
    any others go to `optimizer` as they are.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        flat: bool = False,
        loss_scale: LossScaler | float | Literal["auto"] | None = "auto",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(optimizer)
        _check_inner(optimizer, flat)
        if max_grad_norm is not None:
            require_at_least(0, max_grad_norm=max_grad_norm)
        if loss_scale == "auto":
            dtypes = {param.dtype for group in self.param_groups for param in group["params"]}
            loss_scale = LossScaler() if torch.float16 in dtypes else None
        elif isinstance(loss_scale, int | float) and not isinstance(loss_scale, bool) and 0 < loss_scale < math.inf:
            loss_scale = LossScaler(loss_scale, factor=1, minimum=0)
        if not isinstance(loss_scale, LossScaler | None):
            raise ValueError(f"loss_scale must be a LossScaler, a positive number, 'auto' or None, got {loss_scale!r}")
        self.scaler, self.max_grad_norm, self.last_step_skipped = loss_scale, max_grad_norm, False
        self._masters, self._sync, self._ledger = Masters(flat), Sync(), Ledger()
        self._bind(self.param_groups)

    def __repr__(self) -> str:
        options = f"flat={self._masters.flat}, loss_scale={self.scaler}, max_grad_norm={self.max_grad_norm}"
        return f"MasterWeights({self.optimizer!r}, {options})"

    @property
    def state(self) -> Any:
        """For each model parameter, the inner optimizer's state and `master`. Write to the tensors with `copy_`."""
        return StateView(self._masters, self.optimizer)

    @state.setter
    def state(self, state: Any) -> None:
        raise AttributeError("MasterWeights.state is a view; use load_state_dict, or copy_ into its tensors")

    def master_of(self, param: Tensor) -> Tensor:
        """The tensor that stands for `param` in `param_groups`; when flat, a view of its part."""
        if param not in self._masters.master_of:
            raise ValueError("this tensor is not one of the model parameters; harness.check_parameters can say why")
        return self._masters.master_of[param]

    def model_of(self, master: Tensor) -> Tensor:
        """The inverse of `master_of`."""
        if master not in self._masters.model_of:
            raise ValueError("this tensor is not the master of a single parameter; pass one that master_of returned")
        return self._masters.model_of[master]

    def _bind(self, groups: list[dict[str, Any]]) -> None:
        self._sync.reconcile(self._masters.master_of)
        self._masters.bind(self.optimizer, groups)
        self._sync.mark(self._masters.master_of)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Takes model parameters, and gives them masters."""
        self.optimizer.add_param_group(param_group)
        try:
            self._bind(self.param_groups[-1:])
        except ValueError:
            self.param_groups.pop()
            raise

    def scale(self, loss: Tensor) -> Tensor:
        """`loss` times the loss scale. The next step divides it out of the gradients that this gives."""
        return loss if self.scaler is None else self._ledger.scale(loss, self.scaler.scale, self._masters.master_of)

    def backward(self, loss: Tensor) -> None:
        """Short for `scale(loss).backward()`. Calls accumulate."""
        self.scale(loss).backward()

    def multiply_grads(self, factor: float) -> None:
        """Takes effect in the next step, in fp32, so that nothing underflows."""
        self._ledger.multiplier *= float(factor)

    @torch.no_grad()
    def clip_grad_norm(self, max_norm: float) -> float:
        """Limits the L2 norm of the next step's gradients, unless `max_norm` is 0.

        Returns the norm without the loss scale, before clipping. It is not finite after an overflow.
        """
        if not max_norm >= 0:
            raise ValueError(f"max_norm must not be negative, got {max_norm}")
        self._ledger.check()
        norms = [torch.linalg.vector_norm(at_least_fp32(grad)) for grad in self._grads()]
        norm = abs(self._ledger.factor) * math.hypot(*map(float, norms))
        if norm > max_norm > 0:
            self.multiply_grads(max_norm / norm)
        return norm

    def _grads(self) -> list[Tensor]:
        return [values_of(param.grad) for param in self._masters.master_of if param.grad is not None]

    def _check_holders(self) -> None:
        for group in self.param_groups:
            for holder in group["params"]:
                if holder not in self._masters.members:
                    raise RuntimeError("a parameter has no master; add groups to MasterWeights, not to its optimizer")
                if holder.grad is not None:
                    raise RuntimeError("a master has a gradient of its own; compute losses from model_of(master)")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A closure runs first, and once. `last_step_skipped` tells whether the scaled gradients overflowed."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._check_holders()
        self._ledger.check()
        scaled = self._ledger.loss_scale is not None
        self.last_step_skipped = scaled and not all_finite(self._grads())
        if not self.last_step_skipped:
            self._update()
        self._ledger.spend(self._masters.master_of)
        if scaled and self.scaler is not None:
            self.scaler.update(self.last_step_skipped)
        return loss

    def _update(self) -> None:
        if self.max_grad_norm:
            self.clip_grad_norm(self.max_grad_norm)
        masters = self._masters.master_of
        self._sync.reconcile(masters)
        try:
            with self._masters.stepping(self.optimizer, self._ledger.factor):
                self.optimizer.step()
            for param, master in masters.items():
                if param.grad is not None:
                    param.copy_(master)
        finally:
            self._sync.mark(masters)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the model's gradients, and forgets any pending scale and multiplier."""
        self.optimizer.zero_grad()
        for param in self._masters.master_of:
            if param.grad is not None:
                param.grad = None if set_to_none else param.grad.detach().zero_()
        self._ledger.clear()

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with the masters, the scaler and the options under the key "master_weights"."""
        own = {
            "format": _FORMAT,
            "flat": self._masters.flat,
            "masters": [holder.detach() for holder in self._masters.members],
            "scaler": None if self.scaler is None else self.scaler.state_dict(),
            "max_grad_norm": self.max_grad_norm,
        }
        return {**self.optimizer.state_dict(), _KEY: own}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The model's weights are not written: load them too, before or after."""
        if _KEY not in state_dict:
            raise ValueError(f"this state has no key {_KEY!r}; load it into the inner optimizer before wrapping that")
        own, holders = state_dict[_KEY], list(self._masters.members)
        require_format("MasterWeights", own, _FORMAT)
        if own["flat"] != self._masters.flat:
            raise ValueError(f"this state was saved with flat={own['flat']}; build MasterWeights in the same way")
        if [saved.shape for saved in own["masters"]] != [holder.shape for holder in holders]:
            raise ValueError("the saved masters differ from this optimizer's in number or in shape")
        if own["scaler"] is not None:
            # Into a spare scaler first, so that a refused state changes nothing.
            LossScaler().load_state_dict(own["scaler"])
        self.optimizer.load_state_dict({key: value for key, value in state_dict.items() if key != _KEY})
        for holder, saved in zip(holders, own["masters"], strict=True):
            holder.copy_(saved)
        self._sync.mark(self._masters.master_of)
        self.max_grad_norm = own["max_grad_norm"]
        self.scaler = None if own["scaler"] is None else self.scaler or LossScaler()
        if self.scaler is not None:
            self.scaler.load_state_dict(own["scaler"])
