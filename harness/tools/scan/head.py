"""The `relative` metric of a model that ends in a wide linear layer, as a language model does, without that layer.

If the input of a weight W moves by d, the square of its output's move is d (W'W) d'. The Gram matrix W'W is small,
and the same for every run.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from . import trees

# A sum that cancels to less than this share of its diagonal terms has too few digits left in fp32.
_LEAST_SHARE = 0.01
# The Gram matrix is summed over so many of the weight's rows at a time, for so many of its own.
_ROWS = 4096
_PANEL = 128


@dataclass(frozen=True)
class _Linear:
    """One call of `F.linear`."""

    result: Tensor
    input: Tensor
    weight: Tensor
    bias: Tensor | None = None

    def takes(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        is_alike = (input.shape, input.dtype) == (self.input.shape, self.input.dtype)
        return is_alike and weight is self.weight and bias is self.bias

    def gives(self, output: Any) -> bool:
        floats = trees.floats(output)
        return len(floats) == 1 and floats[0] is self.result


class Head(TorchFunctionMode):
    """It watches a first run. If it can `learn` from that, it puts off the last layer of each later one.

    The layer's result is unwritten memory until the model touches any tensor again, or `distance` finds that it must.
    """

    def __init__(self) -> None:
        super().__init__()
        self._latest: _Linear | None = None  # if no tensor has been touched since
        self._first: _Linear | None = None
        self._put_off: _Linear | None = None
        self._gram = torch.empty(0)
        self._size = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (self._latest or self._put_off) and trees.tensors((args, kwargs)):
            self._catch_up()
        if func is not F.linear or torch.is_grad_enabled():
            return func(*args, **kwargs)
        if self._first is not None and self._first.takes(*args, **kwargs):
            self._put_off = _Linear(torch.empty_like(self._first.result), *args, **kwargs)
            return self._put_off.result
        self._latest = _Linear(func(*args, **kwargs), *args, **kwargs)
        return self._latest.result

    def rewind(self) -> None:
        self._latest = self._put_off = None

    def _catch_up(self) -> None:
        call = self._put_off
        self.rewind()
        if call is not None:
            with torch.no_grad():
                call.result.copy_(F.linear(call.input, call.weight, call.bias))

    def learn(self, output: Any, runs: int) -> None:
        """From the output of the first run, for so many more."""
        call = self._latest
        if call is None or not call.gives(output) or not _pays(call, runs):
            return
        self._size = math.hypot(*(float(piece.double().norm()) for (piece,) in trees.pieces(call.result.cpu())))
        if 0 < self._size < math.inf:
            self._first = replace(call, input=call.input.clone())
            self._gram = _gram(call.weight.detach())

    def distance(self, output: Any) -> float | None:
        """From the first run's output. None if it cannot tell, and `output` then has all its values."""
        first, call = self._first, self._put_off
        if first is not None and call is not None and call.gives(output):
            move = (call.input - first.input).float().reshape(-1, len(self._gram))
            square = float((move @ self._gram).mul_(move).sum())
            diagonal = float((move.square() @ self._gram.diagonal()).sum())
            if 0 < _LEAST_SHARE * diagonal < square < math.inf:
                self._put_off = None
                return math.sqrt(square) / self._size
        self._catch_up()
        return None


def _pays(call: _Linear, runs: int) -> bool:
    """The Gram matrix takes less work than the layer does for as many rows of input as it has features."""
    weight = call.weight
    is_dense = type(weight) in (Tensor, torch.nn.Parameter) and weight.layout == torch.strided and weight.dim() == 2
    if not is_dense or call.result.dtype != weight.dtype or weight.element_size() < 4 or not weight.numel():
        return False
    outputs, features = weight.shape
    return outputs >= 2 * features and runs * call.input.numel() // features >= features


def _gram(weight: Tensor) -> Tensor:
    """It is symmetric, so only its upper half is computed."""
    features = weight.shape[1]
    gram = weight.new_zeros(features, features, dtype=torch.float32)
    for piece in weight.split(_ROWS):
        rows = piece.float()
        for start in range(0, features, _PANEL):
            panel = slice(start, start + _PANEL)
            gram[panel, start:].addmm_(rows[:, panel].T, rows[:, start:])
    return gram.triu() + gram.triu(1).T
