"""Weight norm as people write it without a fused kernel, and torch's own behind one signature."""

import torch
from torch import Tensor


def plain(v: Tensor, g: Tensor, dim: int | None) -> Tensor:
    """Ordinary ops in the tensors' own dtype, so every step rounds."""
    others = [other for other in range(v.dim()) if other != dim]
    norms: Tensor = torch.linalg.vector_norm(v, dim=others, keepdim=dim is not None)
    return v * (g / norms)


def builtin(v: Tensor, g: Tensor, dim: int | None) -> Tensor:
    """What `torch.nn.utils.parametrizations.weight_norm` calls. It spells "no dim" as -1."""
    return torch._weight_norm(v, g, -1 if dim is None else dim)
