"""A residual add fused with RMSNorm (Zhang and Sennrich 2019, "Root Mean Square Layer Normalization").

The backward gives each block of rows its own fp32 partial sum of the weight's gradient, and adds those up at the end.
On a GPU that takes the place of atomic adds, and makes the result deterministic.
"""

from typing import Any

import torch
from tiling import accumulator, tiles
from torch import Tensor


class AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out, new_residual = x.new_empty(x.shape), x.new_empty(x.shape)
        inverse_rms = accumulator(x, len(x), 1)
        for rows in tiles(len(x)):
            summed = x[rows].float() + residual[rows].float()
            inverse_rms[rows] = (summed.square().mean(1, keepdim=True) + eps).rsqrt()
            out[rows] = summed * inverse_rms[rows] * weight.float()
            new_residual[rows] = summed
        ctx.save_for_backward(new_residual, weight, inverse_rms)
        return out, new_residual

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_new_residual: Tensor) -> tuple[Tensor | None, ...]:
        new_residual, weight, inverse_rms = ctx.saved_tensors
        blocks = tiles(len(new_residual))
        grad_summed = torch.empty_like(new_residual)
        partial_sums = accumulator(weight, len(blocks), len(weight))
        for block, rows in enumerate(blocks):
            normalised = new_residual[rows].float() * inverse_rms[rows]
            grad_normalised = grad_out[rows].float() * weight.float()
            projection = normalised * (grad_normalised * normalised).mean(1, keepdim=True)
            grad_summed[rows] = (grad_normalised - projection) * inverse_rms[rows] + grad_new_residual[rows].float()
            partial_sums[block] = (grad_out[rows].float() * normalised).sum(0)
        return grad_summed, grad_summed, partial_sums.sum(0).to(weight.dtype), None


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`x` and `residual` are [tokens, width]. Returns their normalised sum, and the sum itself as the next residual."""
    out, new_residual = AddRmsNorm.apply(x, residual, weight, eps)  # type: ignore[no-untyped-call]
    return out, new_residual


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def add_rms_norm_reference(x: Tensor, residual: Tensor, weight: Tensor, *, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return rms_norm_reference(summed, weight, eps), summed
