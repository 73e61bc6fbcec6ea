"""Finds the floats with which a reference only keeps count: positions, lengths and ids.

A kernel holds those as integers, so arithmetic on them is exact. With a roundoff, `distance > window` or
`(length - 1).long()` would be in doubt. No float input is one of them, even if its values are whole numbers.
"""

import weakref

import torch
from torch import Tensor

from .private import Op
from .rules.movement import factory
from .rules.registry import EXACT, rule_for

_ARITHMETIC = frozenset(
    {"arange", "add", "sub", "rsub", "mul", "div", "floor_divide", "remainder", "sum", "cumsum", "histc", "scatter_add"}
)
# Narrower integers hold quantised values.
_FOR_COUNTING = (torch.bool, torch.int32, torch.int64)
# A position over a block's size is exact too, and float32 holds all such values below the limit.
_PARTS, _LIMIT = 2**8, 2**24


class Counts:
    """Of one run's forward."""

    def __init__(self) -> None:
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def follow(self, op: Op, operands: list[Tensor], outputs: list[Tensor]) -> bool:
        """Takes note of an op that has just run, and says whether it is such arithmetic."""
        if not outputs or not outputs[0].is_floating_point():
            return False
        rule = rule_for(op)
        if rule is not factory and not all(map(self._holds, operands)):
            return False
        is_arithmetic = op.name in _ARITHMETIC and _is_exact_in_float32(outputs[0])
        if is_arithmetic or rule in EXACT:
            self._storages.add(outputs[0].untyped_storage())
        return is_arithmetic

    def overwritten(self, target: Tensor, source: Tensor | None = None) -> None:
        if source is None or not self._holds(source):
            self._storages.discard(target.untyped_storage())

    def _holds(self, tensor: Tensor) -> bool:
        return tensor.dtype in _FOR_COUNTING or tensor.untyped_storage() in self._storages


def _is_exact_in_float32(values: Tensor) -> bool:
    values = values.detach()
    if (values * _PARTS).frac_().any():
        return False
    return bool(((values.abs() < _LIMIT) & (values.float() == values)).all())
