"""Tells whether all of a reference's decisions are idle: whichever way they fall, no result changes.

The usual one is the maximum that is subtracted before a softmax. Its backward decides which score was the largest, and
then sends that score a gradient which is zero by mathematics.
"""

import weakref
from collections.abc import Iterable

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
        self._has_live_one = False
        self._decided: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # masks, counts and indices
        self._cancelled: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # gradients that are zero

    def follow(
        self, op: Op, args: Args, kwargs: Kwargs, results: list[Tensor], *, decides: bool, cancels: bool
    ) -> None:
        """The op `decides` if an error may make it jump, and `cancels` if its result is zero by mathematics."""
        if self._has_live_one or not (decides or cancels or self._decided or self._cancelled):
            return
        operands = tensors_in([*args, *kwargs.values()])
        has_decided_operand = self._has_decided(operands)
        gives_zeros = cancels or (op.name in _KEEPING_ZEROS and self._are_cancelled(operands))
        if decides and not results:
            self._has_live_one = True
        for result in results:
            if not has_fractions(result):
                if decides or has_decided_operand:
                    self._decided.add(result.untyped_storage())
            elif gives_zeros:
                self._cancelled.add(result.untyped_storage())
            else:
                self.overwritten(result)
                self._has_live_one |= has_decided_operand or (decides and op.name not in _EXTREMES)

    def overwritten(self, tensor: Tensor) -> None:
        self._cancelled.discard(tensor.untyped_storage())

    def are_all_idle(self, outputs: Iterable[Tensor]) -> bool:
        return not (self._has_live_one or self._has_decided(outputs))

    def _are_cancelled(self, operands: list[Tensor]) -> bool:
        """Whether all the floats among them are. A gradient is scattered into plain zeros, which count too."""
        floats = [operand for operand in operands if has_fractions(operand)]
        others = [operand for operand in floats if operand.untyped_storage() not in self._cancelled]
        return len(others) < len(floats) and not any(operand.any() for operand in others)

    def _has_decided(self, tensors: Iterable[Tensor]) -> bool:
        return any(tensor.untyped_storage() in self._decided for tensor in tensors)
