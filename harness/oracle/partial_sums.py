"""Finds a loop of additions in a reference. It is one sum, whose partial sums a kernel keeps in a wide accumulator.

A partial sum that any other step reads, as a norm reads a residual stream, is a value of its own, and may be rounded.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from .private import Op
from .shadow import place

# So short a sum is a few additions and no accumulator, and under `low` each of them may round.
FEW_TERMS = 4
_COPIES = ("clone", "_to_copy", "copy")


class PartialSum(NamedTuple):
    terms: int
    rounding: Tensor  # what storing it in 16 bits has added, to its bound or to its values


class Addition(NamedTuple):
    terms: int
    needless: list[Tensor]  # the roundings of its operands that an accumulator does not make


class PartialSums:
    def __init__(self) -> None:
        # For each storage, by their place in it. Only those that nothing has read yet.
        self._unread: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, PartialSum]]
        self._unread = weakref.WeakKeyDictionary()

    def follow(self, op: Op, alpha: float, operands: list[Tensor], out: Tensor) -> Addition | None:
        """Takes note of an op that has just run. If it is an addition, the caller must `keep` its result."""
        if op.name in _COPIES:
            self.copied(operands[-1], out)
            return None
        if op.name not in ("add", "sub") or len(operands) != 2 or not out.is_floating_point():
            self.forget(operands)
            return None
        # A later operand that is subtracted, or scaled by `alpha`, is only a term.
        is_plain = op.name == "add" and alpha == 1
        found = [self._take(operands[0], out), self._take(operands[1], out) if is_plain else None]
        terms = sum(1 if partial is None else partial.terms for partial in found)
        return Addition(terms, [partial.rounding for partial in found if partial and terms > FEW_TERMS])

    def keep(self, out: Tensor, partial: PartialSum) -> None:
        self._unread.setdefault(out.untyped_storage(), {})[place(out)] = partial

    def copied(self, source: Tensor, target: Tensor) -> None:
        partial = self._unread.get(source.untyped_storage(), {}).get(place(source))
        if partial is not None and source.shape == target.shape:
            self.keep(target, partial)
        else:
            self.forget([target])

    def forget(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._unread.pop(tensor.untyped_storage(), None)

    def _take(self, operand: Tensor, out: Tensor) -> PartialSum | None:
        partial = self._unread.get(operand.untyped_storage(), {}).pop(place(operand), None)
        return partial if operand.shape == out.shape else None
