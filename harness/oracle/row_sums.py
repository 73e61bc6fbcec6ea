"""The noise in the sum that a softmax's backward subtracts from each row, where a matmul follows that softmax.

The reference sums `p * dP` over a row. FlashAttention gets the same number as `dO . O`, from an output in 16 bits, and
that errs as much whatever `dP` is. So where a few keys have all the weight, and their `dP` is small by chance, the
reference's own roundings would show far less noise than such a kernel has.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..numerics.memory import unwritten_like
from .observing import MATMULS
from .private import Op
from .rules.registry import rule_for

# The standard deviation of one rounding, in eps of its value.
_OF_A_ROUNDING = 0.21
# So many roundings of each term are among the reference's own steps.
_ROUNDINGS = 3
# The rms of normal values, over their mean size. The mean is less swayed by a few large ones.
_RMS_OVER_MEAN = 1.25
_OF_A_PRODUCT = ("neg", "sum", "_log_softmax_backward_data")


class RowNoise(NamedTuple):
    deviation: Tensor  # of each row's sum, in eps
    factor: Tensor | None = None  # by which the op's result has that sum multiplied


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
            return RowNoise(_missing(args[0], args[1], args[2]), args[1])
        if op.name == "mul" and isinstance(args[1], Tensor) and args[0].shape == args[1].shape:
            self._factors[out.untyped_storage()] = args[0], args[1]
        if op.name not in _OF_A_PRODUCT or (factors := self._factors.get(args[0].untyped_storage())) is None:
            return None
        gradient, weights = factors
        if op.name == "neg":
            self._factors[out.untyped_storage()] = factors
            return None
        dim = _summed_dim(args[0], out) if op.name == "sum" else args[2]
        if dim is None or weights.shape != args[0].shape or not (weights.is_floating_point() and weights.amin() >= 0):
            return None
        return RowNoise(_missing(gradient, weights, dim), None if op.name == "sum" else args[1].exp())


def _summed_dim(terms: Tensor, out: Tensor) -> int | None:
    """If it is just one, and is kept."""
    if terms.dim() != out.dim():
        return None
    summed = [dim for dim in range(out.dim()) if out.shape[dim] != terms.shape[dim]]
    return summed[0] if len(summed) == 1 else None


def _missing(gradient: Tensor, weights: Tensor, dim: int) -> Tensor:
    """What the sum would have if the largest weights met gradients of the row's usual size, less what it has."""
    gradient, weights = gradient.detach(), weights.detach()
    terms = torch.abs(gradient, out=unwritten_like(gradient))
    usual = terms.mean(dim, keepdim=True).mul_(_RMS_OVER_MEAN)
    wanted = usual.mul_(torch.linalg.vector_norm(weights, dim=dim, keepdim=True)).square_()
    own = torch.linalg.vector_norm(terms.mul_(weights), dim=dim, keepdim=True).square_()
    return wanted.sub_(own, alpha=_ROUNDINGS).clamp_(min=0).sqrt_().nan_to_num_(0.0, 0.0).mul_(_OF_A_ROUNDING)
