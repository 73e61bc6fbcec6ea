"""Gives each optimizer that is built its own copy of a hyper-parameter that is a tensor.

A scheduler changes such a value in place, which would reach every other build, and the caller.
"""

from collections.abc import MutableMapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from ...numerics.trees import map_tensors, tensors_in


class Unshared:
    """For one build. What was one tensor stays one."""

    def __init__(self) -> None:
        # By the id of the original or of the copy, with the original so that its id stays its own.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def copy(self, value: Any) -> Any:
        return map_tensors(self._copy, value) if tensors_in(value) else value

    def _copy(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Parameter):
            return tensor
        if id(tensor) not in self._copies:
            own = tensor.detach().clone()
            self._copies[id(tensor)] = self._copies[id(own)] = tensor, own
        return self._copies[id(tensor)][1]

    def adopt(self, optimizer: Any) -> None:
        """For the tensors that it did not get from the case, but from a `partial`, a closure or a default."""
        defaults = getattr(optimizer, "defaults", {})
        for holder in (defaults, *getattr(optimizer, "param_groups", ())):
            if isinstance(holder, MutableMapping):
                # A group's other tensors, such as flat buffers, may have views that must stay so.
                holder.update({name: self.copy(holder[name]) for name in holder if _is_scalars(name, holder[name])})
        for name, value in vars(optimizer).items():
            if isinstance(value, Tensor) and id(value) in self._copies:
                vars(optimizer)[name] = self._copy(value)


def _is_scalars(name: str, value: Any) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    tensors = [item for item in items if isinstance(item, Tensor)]
    return name != "params" and bool(tensors) and all(one.numel() == 1 and not one.requires_grad for one in tensors)
