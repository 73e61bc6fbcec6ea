"""What the Triton weight norm is compared with, behind its signature: each returns `w` and fp32 norms."""

import torch
from torch import Tensor


def builtin(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """torch's fused kernel, which ignores strides."""
    return torch._weight_norm_interface(v.contiguous(), g.contiguous(), dim)


def plain(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Ordinary ops. The norms are taken in fp32; from there on, every step rounds to the tensors' own dtype."""
    others = [other for other in range(v.dim()) if other != dim]
    norms: Tensor = torch.linalg.vector_norm(v, dim=others, keepdim=True, dtype=torch.float32)
    return v * (g / norms.to(v.dtype)), norms.detach()
