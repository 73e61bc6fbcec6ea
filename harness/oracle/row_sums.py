"""The noise in the sum that a softmax's backward subtracts from each row, where a matmul follows that softmax.

The reference sums `p * dP` over a row. FlashAttention gets the same number as `dO . O`, from an output in 16 bits, and
that errs as much whatever `dP` is. A row's `dP` may be small by chance: at the few keys that have all the weight, or at
all keys if their values have a mean. The reference's own roundings then show far less noise than such a kernel has.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..numerics.memory import unwritten_like
from .noise import Noise
from .observing import MATMULS
from .output_rounding import LEAST_KEYS, RMS_OVER_MEAN, OutputRounding
from .private import Op
from .rules.registry import rule_for

# The standard deviation of one rounding, in eps of its value.
_OF_A_ROUNDING = 0.21
# So many roundings of each term are among the reference's own steps.
_ROUNDINGS = 3
# In fp16, the magnified rounding of an emulated kernel may take a subnormal weight below zero.
_LEAST_WEIGHT = -(2.0**-20)
_OF_A_PRODUCT = ("neg", "sum", "_log_softmax_backward_data")


class RowNoise(NamedTuple):
    deviation: Tensor  # of each row's sum, in eps
    factor: Tensor | None  # by which the op's result has that sum multiplied
    rounding: OutputRounding | None

    def drawn(self, noise: Noise, eps: float) -> Tensor:
        """An error for each row's sum, in a format with that `eps`."""
        errors = noise.standard(self.deviation.shape, self.deviation).mul_(self.deviation)
        if self.rounding is not None:
            errors.add_(self.rounding.shared(noise, eps), alpha=_OF_A_ROUNDING)
        return errors.mul_(eps)


class RowSums:
    """Of one run. It finds the sum in torch's softmax, and in one that is spelled with `exp`."""

    def __init__(self) -> None:
        self._has_matmul = False
        # The gradient and the weights of each product.
        self._factors: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, Tensor]]
        self._factors = weakref.WeakKeyDictionary()

    def missing_noise(self, op: Op, args: tuple[Any, ...], out: Tensor) -> RowNoise | None:
        """Takes note of a step of the backward that has just run."""
        self._has_matmul |= rule_for(op) in MATMULS
        if not (self._has_matmul and out.is_floating_point() and out.numel()):
            return None
        if op.name == "_softmax_backward_data":
            return _missing(args[0], args[1], args[2], args[1])
        if op.name == "mul" and isinstance(args[1], Tensor) and args[0].shape == args[1].shape:
            self._factors[out.untyped_storage()] = args[0], args[1]
        if op.name not in _OF_A_PRODUCT or (factors := self._factors.get(args[0].untyped_storage())) is None:
            return None
        gradient, weights = factors
        if op.name == "neg":
            self._factors[out.untyped_storage()] = factors
            return None
        dim = _summed_dim(args[0], out) if op.name == "sum" else args[2]
        if dim is None or weights.shape != args[0].shape or not weights.is_floating_point():
            return None
        if not weights.amin() >= _LEAST_WEIGHT:
            return None
        return _missing(gradient, weights, dim, None if op.name == "sum" else args[1].exp())


def _summed_dim(terms: Tensor, out: Tensor) -> int | None:
    """If it is just one, and is kept."""
    if terms.dim() != out.dim():
        return None
    summed = [dim for dim in range(out.dim()) if out.shape[dim] != terms.shape[dim]]
    return summed[0] if len(summed) == 1 else None


def _missing(gradient: Tensor, weights: Tensor, dim: int, factor: Tensor | None) -> RowNoise:
    """What the sum would have with a gradient of the usual size, less what it has."""
    gradient, weights = gradient.detach(), weights.detach()
    terms = torch.abs(gradient, out=unwritten_like(gradient))
    wanted = terms.mean(dim, keepdim=True).mul_(RMS_OVER_MEAN)
    wanted.mul_(torch.linalg.vector_norm(weights, dim=dim, keepdim=True))
    rounding = None
    if gradient.dim() > 1 and gradient.shape[dim] >= LEAST_KEYS:
        rounding = OutputRounding(gradient, weights, dim)
        wanted = wanted.maximum(rounding.deviation())
    own = torch.linalg.vector_norm(terms.mul_(weights), dim=dim, keepdim=True)
    missing = wanted.square_().sub_(own.square_(), alpha=_ROUNDINGS).clamp_(min=0).sqrt_().nan_to_num_(0.0, 0.0)
    return RowNoise(missing.mul_(_OF_A_ROUNDING), factor, rounding)
