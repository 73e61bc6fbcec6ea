"""A linear layer fused with cross entropy (Hsu et al. 2024, "Liger Kernel").

Only one chunk of rows has logits at any time. The forward computes the gradients while it has them, and the backward
only scales those. The loss is the mean over the rows whose target is not negative, or zero if there are none.
"""

import math
from typing import Any

import torch
from tiling import accumulator, dot, tiled_matmul, tiles
from torch import Tensor


def _log_sum_exp(logits: Tensor) -> Tensor:
    """One pass over tiles of the vocabulary, with a running maximum and sum."""
    total = accumulator(logits, len(logits), 1)
    maximum = torch.full_like(total, -math.inf)
    for classes in tiles(logits.shape[1]):
        new_maximum = torch.maximum(maximum, logits[:, classes].amax(1, keepdim=True))
        total = total * (maximum - new_maximum).exp() + (logits[:, classes] - new_maximum).exp().sum(1, keepdim=True)
        maximum = new_maximum
    return maximum + total.log()


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        dtype = x.dtype
        classes = torch.arange(len(weight), device=x.device)
        losses, grad_x, grad_weight = accumulator(x, len(x), 1), accumulator(x), accumulator(weight)
        for rows in tiles(len(x)):
            labels = target[rows, None]
            logits = tiled_matmul(x[rows], weight.T, dtype)
            log_probabilities = logits - _log_sum_exp(logits)
            losses[rows] = -log_probabilities.gather(1, labels.clamp(min=0)).masked_fill(labels < 0, 0.0)
            grad_logits = (log_probabilities.exp() - (classes == labels).float()).masked_fill(labels < 0, 0.0)
            grad_x[rows] = tiled_matmul(grad_logits, weight, dtype)
            grad_weight += dot(grad_logits.T, x[rows], dtype)
        count = (target >= 0).sum().clamp(min=1)
        ctx.save_for_backward(grad_x, grad_weight, count)
        return (losses.sum() / count).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight, count = ctx.saved_tensors
        # Dividing by the count before the matmuls would make small probabilities underflow in fp16.
        scale = grad_out.float() / count
        return (grad_x * scale).to(grad_out.dtype), (grad_weight * scale).to(grad_out.dtype), None


def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """`x` is [tokens, width], `weight` is [vocabulary, width], and `target` holds a class for each token."""
    loss: Tensor = LinearCrossEntropy.apply(x, weight, target)  # type: ignore[no-untyped-call]
    return loss


def linear_cross_entropy_reference(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    is_counted = target >= 0
    losses = -(x @ weight.T).log_softmax(1).gather(1, target.clamp(min=0)[:, None])[:, 0]
    return torch.where(is_counted, losses, 0.0).sum() / is_counted.sum().clamp(min=1)
