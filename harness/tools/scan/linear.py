"""Quicker ways to the linear layers that follow the one whose impact is measured."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...oracle import private
from ...oracle.products import product, suits_onednn
from .spill import Spill, Spilled

# Of the largest input. The error of a product in fp32 must stay far under that of rounding the input to fp32.
_MOST_MOVE = 1e-4


class Linear(NamedTuple):
    """One call of `F.linear` or of `torch.addmm`."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    is_transposed: bool  # the weight has a row for each output

    def times(self, input: Tensor, weight: Tensor) -> Tensor:
        """The product of these two, in place of its own."""
        rows = product(input.flatten(0, -2), weight.T if self.is_transposed else weight)
        return rows.view(*input.shape[:-1], rows.shape[1])


def as_linear(func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Linear | None:
    if kwargs:
        return None
    if func is F.linear:
        call = Linear(args[0], args[1], args[2] if len(args) > 2 else None, is_transposed=True)
    elif func is torch.addmm and len(args) == 3:
        call = Linear(args[1], args[2], args[0], is_transposed=False)
    else:
        return None
    return call if call.input.dim() >= 2 and call.weight.dim() == 2 else None


def in_onednn(call: Linear) -> Tensor | None:
    """The result of a call in fp32, if that kernel is the quicker one."""
    if not suits_onednn(call.input.flatten(0, -2), call.weight.T if call.is_transposed else call.weight):
        return None
    result = call.times(call.input, call.weight)
    return result if call.bias is None else result.add_(call.bias)


class _First(NamedTuple):
    input: Spilled
    result: Spilled
    bias: Tensor | None
    writes: list[int]  # to the weight and the bias


class Moves:
    """In a scan of fp32, a layer's input moves so little that fp32 is enough for how far its float64 result moves."""

    def __init__(self, spill: Spill, in_fp32: Mapping[Tensor, Tensor]) -> None:
        """`in_fp32` has the same values as each weight in float64."""
        self._spill, self._in_fp32 = spill, in_fp32
        self._writes = {weight: private.write_count(weight) for weight in in_fp32}
        self._first: dict[Tensor, _First] = {}  # by weight

    def learn(self, call: Linear, result: Spilled) -> None:
        """From the run in which no layer is low."""
        if self._writes.get(call.weight) == private.write_count(call.weight):
            self._first[call.weight] = _First(self._spill.write(call.input), result, call.bias, _writes(call))

    def result(self, call: Linear) -> Tensor | None:
        """None if the call is not near that of the first run."""
        first = self._first.get(call.weight)
        if first is None or first.bias is not call.bias or first.writes != _writes(call):
            return None
        if first.input.like.shape != call.input.shape or not call.input.numel():
            return None
        before = self._spill.read(first.input)
        move = (call.input - before).float()
        if not move.abs().amax() <= _MOST_MOVE * before.abs_().amax():
            return None
        return self._spill.read(first.result).add_(call.times(move, self._in_fp32[call.weight]))


def _writes(call: Linear) -> list[int]:
    return [private.write_count(tensor) for tensor in (call.weight, call.bias) if tensor is not None]
