"""Recognises linear attention that a reference spells as a recurrence:

    state = state * log_gate.exp()[:, None] + k[:, None] * v
    out = (q[:, None] * state).sum(0)

A chunked kernel makes matmuls of those products. It takes the gate's gradient as a running sum of `q * dq - k * dk`,
whose terms cancel. So that gradient has the noise of those terms, even where a closed gate makes it tiny.
"""

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from .overlap import Overlap
from .private import Op

# The running sum starts anew in each chunk, and this is the usual length of one.
_CHUNK = 64
# The standard deviation of one term's error, in roundoffs of the term.
_OF_A_TERM = 0.2
_COPIES = ("clone", "_to_copy")
OPS = frozenset({"exp", "mul", "bmm", "mm", "sum", *_COPIES})


class _Exponential:
    scales: int = 0  # the elements of the tensor over which it was last broadcast, in a product


class Recurrence:
    """Of one run of the reference."""

    def __init__(self) -> None:
        self.reads_state = False  # it has spelled a product of a matrix and a vector, after an outer product
        self.states: set[int] = set()  # the elements of each outer product
        self.overlap = Overlap()
        self._steps = 0
        self._exponentials: weakref.WeakKeyDictionary[torch.UntypedStorage, _Exponential] = weakref.WeakKeyDictionary()
        # Of each product in which one factor was broadcast: the dimensions along which it was.
        self._broadcast: weakref.WeakKeyDictionary[torch.UntypedStorage, set[int]] = weakref.WeakKeyDictionary()
        self._largest_term: Tensor | None = None  # so far in the backward

    def follow(self, op: Op, args: tuple[Any, ...], out: Tensor) -> None:
        """Takes note of one of the `OPS` in the forward."""
        if op.name == "exp":
            self._exponentials[out.untyped_storage()] = _Exponential()
        elif op.name in _COPIES and (source := self._exponentials.get(args[0].untyped_storage())):
            self._exponentials[out.untyped_storage()] = source
        elif op.name == "mul" and isinstance(args[1], Tensor):
            self._follow_product(args[0], args[1], out)
        elif op.name in ("bmm", "mm") and args[0].shape[-1] == 1:
            self.states.add(out.numel())
            self.overlap.add((args[0], [-2]), (args[1], [-1]))
        elif op.name == "sum" and len(args) > 1 and args[1]:
            broadcast = self._broadcast.get(args[0].untyped_storage())
            summed = {dim % max(args[0].dim(), 1) for dim in args[1]}
            self.reads_state |= broadcast is not None and broadcast.isdisjoint(summed)

    def _follow_product(self, left: Tensor, right: Tensor, out: Tensor) -> None:
        if left.shape == right.shape:
            return
        of_left, of_right = _broadcast_dims(left, out), _broadcast_dims(right, out)
        if of_left - of_right and of_right - of_left:
            self.states.add(out.numel())
            along_left = [dim - out.dim() for dim in of_right - of_left]
            along_right = [dim - out.dim() for dim in of_left - of_right]
            self.overlap.add((left, along_left), (right, along_right))
            return
        if self.states and of_left != of_right:
            self._broadcast[out.untyped_storage()] = of_left | of_right
        for factor, dims in ((left, of_left), (right, of_right)):
            if dims and (exponential := self._exponentials.get(factor.untyped_storage())):
                exponential.scales = out.numel()
                self._steps += 1

    def restart_backward(self) -> None:
        self._largest_term = None

    def gate_noise(self, op: Op, args: tuple[Any, ...]) -> Tensor | None:
        """In roundoffs, the standard deviation that a backward step gains if it gives the gradient of a log gate."""
        if op.name != "mul" or self._steps < 2 or not isinstance(args[1], Tensor) or args[0].shape != args[1].shape:
            return None
        incoming, gate = args[0].detach(), args[1].detach()
        exponential = self._exponentials.get(gate.untyped_storage())
        if exponential is None or exponential.scales not in self.states:
            return None
        steps = min(self._steps, _CHUNK)
        # Of a state's variance, this share is new at each step.
        new = (1 - gate.square()).clamp_(min=1 / steps)
        term = new.mul_(incoming.square()).mean().sqrt_().nan_to_num_(0.0, 0.0)
        self._largest_term = term if self._largest_term is None else torch.maximum(term, self._largest_term)
        return noise_of_running_sum(self._largest_term, steps)


def noise_of_running_sum(term: Tensor, steps: int) -> Tensor:
    """Its standard deviation in roundoffs, over so many terms of that rms."""
    return term * (_OF_A_TERM * math.sqrt(min(steps, _CHUNK)))


def _broadcast_dims(factor: Tensor, product: Tensor) -> set[int]:
    sizes = (1,) * (product.dim() - factor.dim()) + tuple(factor.shape)
    return {dim for dim, size in enumerate(sizes) if size != product.shape[dim]}
