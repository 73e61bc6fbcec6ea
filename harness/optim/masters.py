"""Where each model parameter's fp32 master lives, and how gradients and state map onto it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Adagrad, Optimizer

from .tensors import at_least_fp32, wide_dtype


class Masters:
    """A holder is what the inner optimizer steps: one master, or when flat, several laid end to end."""

    def __init__(self, flat: bool) -> None:
        self.flat = flat
        self.members: dict[Tensor, list[Tensor]] = {}
        self.master_of: dict[Tensor, Tensor] = {}
        self.model_of: dict[Tensor, Tensor] = {}
        self._places: dict[Tensor, tuple[Tensor, int]] = {}

    def __getstate__(self) -> tuple[bool, dict[Tensor, list[Tensor]]]:
        # Pickled views would no longer share their holder's memory.
        return self.flat, self.members

    def __setstate__(self, state: tuple[bool, dict[Tensor, list[Tensor]]]) -> None:
        Masters.__init__(self, state[0])
        for holder, params in state[1].items():
            self._register(holder, params)

    def _register(self, holder: Tensor, params: list[Tensor]) -> None:
        self.members[holder], offset = params, 0
        for param in params:
            self._places[param] = holder, offset
            master = self.master_of[param] = self._part(holder.detach(), param) if self.flat else holder
            self.model_of[master] = param
            offset += param.numel()

    def _part(self, whole: Any, param: Tensor) -> Any:
        """The parameter's share of something that belongs to its holder: all of it, unless it is elementwise."""
        holder, offset = self._places[param]
        if self.flat and isinstance(whole, Tensor) and whole.shape == holder.shape:
            return whole[offset : offset + param.numel()].view(param.shape)
        return whole

    def bind(self, optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
        """Puts masters in the place of the groups' parameters, or raises and changes nothing."""
        params = [param for group in groups for param in group["params"]]
        if len(set(params)) < len(params) or any(p in self.master_of or p in self.model_of for p in params):
            raise ValueError("a parameter appears more than once in the optimizer; pass tied weights only once")
        for param in params:
            if not param.is_floating_point():
                raise ValueError(f"MasterWeights needs real floating-point parameters, got {param.dtype}")
            if self.flat and optimizer.state.get(param) and not _is_fresh_adagrad(optimizer, param):
                raise ValueError("flat=True needs an optimizer that has not stepped yet; wrap it first")
        for group in groups:
            batches: dict[object, list[Tensor]] = {}
            for param in group["params"]:
                batches.setdefault((param.device, wide_dtype(param)) if self.flat else param, []).append(param)
            if self.flat and "param_names" in group:
                names = dict(zip(group["params"], group["param_names"], strict=True))
                group["param_names"] = ["+".join(names[param] for param in batch) for batch in batches.values()]
            group["params"][:] = [self._hold(optimizer, batch) for batch in batches.values()]

    def _hold(self, optimizer: Optimizer, params: list[Tensor]) -> Tensor:
        values = [param.detach().to(wide_dtype(param), copy=True) for param in params]
        holder = Parameter(torch.cat([value.reshape(-1) for value in values]) if self.flat else values[0])
        self._register(holder, params)
        state = {name: _widened(value) for name, value in optimizer.state.get(params[0], {}).items()}
        if _is_fresh_adagrad(optimizer, params[0]):
            # Its constructor has already rounded the initial sum to the parameter's dtype.
            state["sum"] = torch.full_like(holder, optimizer.defaults["initial_accumulator_value"])
        for param in params:
            optimizer.state.pop(param, None)
        if state:
            optimizer.state[holder] = state
        return holder

    def state_of(self, optimizer: Optimizer, param: Tensor) -> dict[str, Any]:
        state = optimizer.state.get(self._places[param][0], {})
        return {name: self._part(value, param) for name, value in state.items()}

    @contextmanager
    def stepping(self, optimizer: Optimizer, factor: float) -> Iterator[None]:
        """Within it, the holders have the model's gradients times `factor`. It needs `torch.no_grad`."""
        kept: list[tuple[Tensor, Tensor]] = []
        try:
            for holder, params in self.members.items():
                if any(param.grad is not None for param in params):
                    grad = self._gradient(holder, params)
                    holder.grad = grad if factor == 1 else grad.mul_(factor)
                    for param in params:
                        if param.grad is None:
                            kept += self._set_aside(optimizer, param)
            yield
        finally:
            for tensor, values in kept:
                tensor.copy_(values)
            for holder in self.members:
                holder.grad = None

    def _gradient(self, holder: Tensor, params: list[Tensor]) -> Tensor:
        # Fused optimizers need a gradient with the holder's strides.
        whole = torch.zeros_like(holder)
        for param in params:
            if param.grad is not None:
                if param.grad.is_sparse and not self.flat:
                    return param.grad.to(holder.dtype, copy=True)
                self._part(whole, param).copy_(param.grad.to_dense())
        return whole

    def _set_aside(self, optimizer: Optimizer, param: Tensor) -> list[tuple[Tensor, Tensor]]:
        """A flat step cannot leave one parameter out, so its share is saved and put back afterwards."""
        holder, master = self._places[param][0], self.master_of[param]
        state = optimizer.state.get(holder, {}).values()
        parts = [self._part(v, param) for v in state if isinstance(v, Tensor) and v.shape == holder.shape]
        kept = [(part, part.clone()) for part in (master, *parts)]
        # Otherwise weight decay would leak into any state that this step creates.
        master.zero_()
        return kept


def _is_fresh_adagrad(optimizer: Optimizer, param: Tensor) -> bool:
    return isinstance(optimizer, Adagrad) and bool(optimizer.state.get(param, {}).get("step") == 0)


def _widened(value: Any) -> Any:
    return at_least_fp32(value) if isinstance(value, Tensor) and value.is_floating_point() else value


class StateView(Mapping[Tensor, Mapping[str, Any]]):
    """The inner optimizer's state by model parameter. The mappings are read-only, and their tensors are live."""

    def __init__(self, masters: Masters, optimizer: Optimizer) -> None:
        self._masters, self._optimizer = masters, optimizer

    def __getitem__(self, key: Tensor) -> Mapping[str, Any]:
        # Code that walks `param_groups` arrives with a holder.
        if key in self._masters.members:
            return MappingProxyType(self._optimizer.state.get(key, {}))
        master = self._masters.master_of[key].detach()
        return MappingProxyType({**self._masters.state_of(self._optimizer, key), "master": master})

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._masters.master_of)

    def __len__(self) -> int:
        return len(self._masters.master_of)
