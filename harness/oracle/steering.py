"""Tells whether the values that steer a reference's code are the same in every run on its sample.

Lengths, offsets and the ids of experts are, if they come as integers: no rounding reaches them, and a fresh sample
keeps them. So the steps that they choose can be recorded. Those that a float chooses, as in a top-k, cannot.
"""

import weakref

import torch
from torch import Tensor

from ..numerics.formats import has_fractions
from .call import tensors_in
from .private import Op
from .rules.movement import factory
from .rules.registry import rule_for
from .tracker import Args, Kwargs

# The shape of their result depends only on their second argument.
_PICKING = ("index", "masked_select")


class Steering:
    """Of one run. It must be shown every op that makes a tensor or writes to one."""

    def __init__(self) -> None:
        # The integers and booleans that depend on a float.
        self._varying: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def follow(self, op: Op, args: Args, kwargs: Kwargs, results: list[Tensor]) -> None:
        written = tensors_in([op.bind(args, kwargs).get(name) for name in op.written])
        whole_numbers = [tensor for tensor in (*results, *written) if not has_fractions(tensor)]
        if whole_numbers and rule_for(op) is not factory and not self.are_fixed([*args, *kwargs.values()]):
            self._varying.update(tensor.untyped_storage() for tensor in whole_numbers)

    def are_fixed(self, values: object) -> bool:
        """Whether all the tensors among them are."""
        return not any(has_fractions(one) or one.untyped_storage() in self._varying for one in tensors_in(values))

    def may_vary(self, op: Op, args: Args, kwargs: Kwargs) -> bool:
        """Whether another run may get another number from that op, or a result of another shape."""
        if not op.shows_values:
            return False
        if op.name not in _PICKING:
            return not self.are_fixed([*args, *kwargs.values()])
        return not self.are_fixed([mask for mask in tensors_in(args[1]) if mask.dtype in (torch.bool, torch.uint8)])
