"""Runs 16-bit code as a GPU's compiler would: it fuses a product into the sum that reads it, and rounds only once."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .casts import HALVES
from .private import Op, OpMode
from .shadow import place


class Contracted(OpMode):
    """In a sum of two products, only one can be fused. That is the first, unless it `prefers_second`."""

    def __init__(self, *, prefers_second: bool) -> None:
        super().__init__()
        self.has_fused = False
        self._order = (1, 0) if prefers_second else (0, 1)
        self._exact: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()

    def handle(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.run(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype not in HALVES:
            return result
        if op.written:
            self._exact.pop(result.untyped_storage(), None)
        elif op.name == "mul":
            # float32 holds the product of two such numbers.
            self._exact[result.untyped_storage()] = op.run(*map(_in_float32, args))
        elif op.name in ("add", "sub"):
            for position in self._order:
                if (product := self._unrounded(args[position])) is not None:
                    terms = list(map(_in_float32, args))
                    terms[position], self.has_fused = product, True
                    return result.copy_(op.run(*terms, **kwargs))
        return result

    def _unrounded(self, term: Any) -> Tensor | None:
        exact = self._exact.get(term.untyped_storage()) if isinstance(term, Tensor) else None
        return exact if exact is not None and place(exact) == place(term) else None


def _in_float32(operand: Any) -> Any:
    return operand.float() if isinstance(operand, Tensor) else operand
