"""Gradient clipping (Pascanu et al. 2013)."""

from collections.abc import Sequence

import torch
from torch import Tensor


def clip_by_norm(grads: Sequence[Tensor], max_norm: float) -> list[Tensor]:
    """With torch's guard of 1e-6 against a norm of zero."""
    norm = torch.stack([(grad * grad).sum() for grad in grads]).sum().sqrt()
    return [grad * (max_norm / (norm + 1e-6)).clamp(max=1) for grad in grads]
