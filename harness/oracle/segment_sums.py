"""Recognises decays that a reference spells as Mamba-2's `segsum`: the `exp` of a masked matrix's running sums.

Each gate's gradient is then a sum of just those terms that the gate scales. A kernel subtracts two running sums
instead, and so has the noise of all terms, as `recurrences` explains.
"""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .call import tensors_in
from .private import Op
from .recurrences import noise_of_running_sum

# The steps of the backward between the exponential and the gates.
_ON_THE_WAY = ("masked_fill", "where", "tril", "triu", "flip", "clone", "cumsum")
OPS = frozenset({"exp", "mul", "sum", *_ON_THE_WAY})


class _Gradient(NamedTuple):
    noise: Tensor  # of the gates' gradient, in roundoffs
    is_summed: bool = False  # it has been through the backward of the running sum


class SegmentSums:
    """Of one run of the reference."""

    def __init__(self) -> None:
        self._shapes: set[torch.Size] = set()  # of the square matrices whose running sums were taken
        self._decays: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._gradients: weakref.WeakKeyDictionary[torch.UntypedStorage, _Gradient] = weakref.WeakKeyDictionary()

    def follow(self, op: Op, out: Tensor) -> None:
        """Takes note of one of the `OPS` in the forward."""
        if op.name == "cumsum" and out.dim() > 1 and out.shape[-1] == out.shape[-2] and out.numel():
            self._shapes.add(out.shape)
        elif op.name == "exp" and out.shape in self._shapes:
            self._decays.add(out.untyped_storage())

    def gate_noise(self, op: Op, args: tuple[Any, ...], out: Tensor) -> Tensor | None:
        """In roundoffs, the standard deviation that a backward step gains if it gives the gradient of the gates."""
        if not self._shapes:
            return None
        storages = [tensor.untyped_storage() for tensor in tensors_in(list(args))]
        if op.name == "mul" and storages[-1] in self._decays:
            steps = out.shape[-1]
            term = out.detach().square().mean().sqrt_().nan_to_num_(0.0, 0.0) * math.sqrt(steps)
            self._gradients[out.untyped_storage()] = _Gradient(noise_of_running_sum(term, steps))
        elif (found := next(filter(None, map(self._gradients.get, storages)), None)) is not None:
            if op.name in _ON_THE_WAY:
                is_summed = found.is_summed or op.name == "cumsum"
                self._gradients[out.untyped_storage()] = found._replace(is_summed=is_summed)
            elif op.name == "sum" and found.is_summed:
                return found.noise
        return None
