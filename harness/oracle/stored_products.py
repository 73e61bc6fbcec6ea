"""Lets a library's matmul store its result in 16 bits, before or after it adds a bias, however the reference spells it.

The two roundings together lose no more than `rounding_to` allows for the larger of the product and the sum.
"""

import weakref

import torch
from torch import Tensor

from .call import Call, Errors
from .roundoff import rounding_to
from .rules.linear import without_bias

_KEEP_A_PRODUCT = ("mul", "div", "clone", "_to_copy")
_ADD_A_BIAS = ("add", "sub")


class StoredProducts:
    def __init__(self) -> None:
        self._without_bias: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def store(self, call: Call, errors: Errors) -> Errors:
        """The `errors` of a matmul, with those of storing its result."""
        if errors[0] is None or not call.out.is_floating_point():
            return errors
        size = call.shadow.size(call.out).values
        if (product := without_bias(call.op, call.args, call.kwargs, call.out)) is None:
            self._without_bias.add(call.out.untyped_storage())
        else:
            size = torch.maximum(size, call.roundoff.size(product).values)
        return [errors[0] + rounding_to(call.roundoff.tested, size)]

    def follow(self, call: Call, operands: list[Tensor], errors: Errors) -> None:
        """Takes note of an op that has just run, and widens its `errors` if it adds a bias to such a result."""
        if not self._without_bias or call.backward or call.within:
            return
        inexact = [operand for operand in operands if not call.exact([operand])]
        if len(inexact) != 1 or inexact[0].untyped_storage() not in self._without_bias:
            return
        product = inexact[0]
        if call.op.name in _KEEP_A_PRODUCT and (call.op.name != "div" or product is call.args[0]):
            self._without_bias.add(call.out.untyped_storage())
        elif call.op.name in _ADD_A_BIAS and len(operands) == 2 and errors and errors[0] is not None:
            growth = call.shadow.size(call.out).values - call.shadow.size(product).values
            errors[0] += rounding_to(call.roundoff.tested, growth.clamp_(min=0))
