"""Finds the floats that are whole numbers in every kernel, as `round(x / scale) + zero_point` is.

Such a value may be off by whole steps, but by no part of one. Its roundoff must not put a cast to integers in doubt.
"""

import weakref

import torch
from torch import Tensor

from .call import Call, Errors
from .rules.movement import source_of_cast
from .rules.registry import EXACT, rule_for

_ROUNDINGS = frozenset({"round", "floor", "ceil", "trunc"})
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul"})


class Wholes:
    """Of one run."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def follow(self, call: Call) -> None:
        """Takes note of an op that has just run."""
        is_rounding = call.op.name in _ROUNDINGS
        if (is_rounding or self._keeps_whole(call)) and call.out.is_floating_point() and _is_whole(call.out):
            self._storages.add(call.out.untyped_storage())

    def errors_of_cast(self, call: Call) -> Errors | None:
        """None unless that op turns such floats into integers."""
        if not self._storages or (source := source_of_cast(call)) is None or not self._holds(source):
            return None
        return [call.shadow.dense(source).floor().expand(call.out.shape).contiguous()]

    def overwritten(self, target: Tensor, source: Tensor) -> None:
        fills_all = target.nbytes == target.untyped_storage().nbytes()
        if not self._holds(source):
            self._storages.discard(target.untyped_storage())
        elif fills_all:
            self._storages.add(target.untyped_storage())

    def _keeps_whole(self, call: Call) -> bool:
        if not self._storages or not (call.op.name in _ARITHMETIC or rule_for(call.op) in EXACT):
            return False
        others = [operand for operand in call.data if not self._holds(operand)]
        is_sure = call.exact(operand for operand in others if operand.is_floating_point())
        return len(others) < len(call.data) and is_sure and all(map(_is_whole, others))

    def _holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._storages


def _is_whole(values: Tensor) -> bool:
    """NaN and infinity do not count against it."""
    return not values.is_floating_point() or not values.detach().frac().nan_to_num_(0.0).any()
