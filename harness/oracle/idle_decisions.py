"""Tells which results a reference's decisions can change. A decision is idle if it changes none.

The usual idle one is the maximum that is subtracted before a softmax. Its backward decides which score was the
largest, and then sends that score a gradient which is zero by mathematics.
"""

import weakref

import torch
from torch import Tensor

from ..numerics.formats import has_fractions
from .call import tensors_in
from .private import Op
from .tracker import Args, Kwargs

# Their values move as little as their operands do. Only their indices jump.
_EXTREMES = ("max", "min")
# In autograd's formulas, these make only zeros of zeros, whatever their masks, counts and indices are.
_KEEPING_ZEROS = frozenset({"add", "sum", "mul", "div", "clone", "where", "masked_fill", "masked_fill_", "scatter"})


class IdleDecisions:
    """Of one run. It must be shown every op that makes a tensor or writes to one."""

    def __init__(self) -> None:
        self._may_change_anything = False
        self._decided: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # what a decision can change
        self._cancelled: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # gradients that are zero

    def follow(
        self, op: Op, args: Args, kwargs: Kwargs, results: list[Tensor], *, decides: bool, cancels: bool
    ) -> None:
        """The op `decides` if an error may make it jump, and `cancels` if its result is zero by mathematics."""
        if self._may_change_anything or not (decides or cancels or self._decided or self._cancelled):
            return
        operands = tensors_in([*args, *kwargs.values()])
        has_decided_operand = any(map(self.can_change, operands))
        gives_zeros = cancels or (op.name in _KEEPING_ZEROS and self._are_cancelled(operands))
        # A batch norm does not return the running statistics that it writes to.
        hides_results = not results or "batch_norm" in op.name
        self._may_change_anything = hides_results and (decides or has_decided_operand)
        for result in results:
            is_float, storage = has_fractions(result), result.untyped_storage()
            if is_float and gives_zeros:
                self._cancelled.add(storage)
                continue
            self._cancelled.discard(storage)
            jumps = decides and not (is_float and op.name in _EXTREMES)
            if jumps or has_decided_operand:
                self._decided.add(storage)

    def flows(self, source: Tensor, target: Tensor) -> None:
        """By a step that is no op of the reference."""
        self._cancelled.discard(target.untyped_storage())
        if self.can_change(source):
            self._decided.add(target.untyped_storage())

    def can_change(self, tensor: Tensor) -> bool:
        """Whether any decision so far can."""
        return self._may_change_anything or tensor.untyped_storage() in self._decided

    def _are_cancelled(self, operands: list[Tensor]) -> bool:
        """Whether all the floats among them are. A gradient is scattered into plain zeros, which count too."""
        floats = [operand for operand in operands if has_fractions(operand)]
        others = [operand for operand in floats if operand.untyped_storage() not in self._cancelled]
        return len(others) < len(floats) and not any(operand.any() for operand in others)
