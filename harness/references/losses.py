"""Softmax, and losses as means over their rows or elements."""

import torch
from torch import Tensor

from .activations import softplus


def softmax(x: Tensor, dim: int) -> Tensor:
    weights = (x - x.detach().amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


def log_softmax(x: Tensor, dim: int) -> Tensor:
    """The gradient of logsumexp exponentiates this very result, as a kernel's backward does."""
    shifted = x - x.detach().amax(dim, keepdim=True)
    return shifted - shifted.logsumexp(dim, keepdim=True)


def nll_loss(log_probs: Tensor, target: Tensor) -> Tensor:
    return -log_probs[torch.arange(len(target)), target].mean()


def cross_entropy(logits: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Smoothing mixes the target with the uniform distribution (Szegedy et al. 2016)."""
    log_probs = log_softmax(logits, 1)
    loss = nll_loss(log_probs, target)
    return (1 - label_smoothing) * loss - label_smoothing * log_probs.mean() if label_smoothing else loss


def mse_loss(x: Tensor, target: Tensor) -> Tensor:
    error = x - target
    return (error * error).mean()


def binary_cross_entropy_with_logits(logits: Tensor, target: Tensor) -> Tensor:
    """-t log s(x) - (1 - t) log s(-x), for the sigmoid s."""
    return (logits - target * logits + softplus(-logits)).mean()
