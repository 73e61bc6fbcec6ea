"""Attention (Vaswani et al. 2017) and rotary embeddings (Su et al. 2021)."""

import math

import torch
from torch import Tensor

from ..oracle.marker import low


def attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False, enable_gqa: bool = False
) -> Tensor:
    """Fused kernels round the weights to the inputs' dtype, to multiply them with `v`."""
    if enable_gqa:
        k, v = (shared.repeat_interleave(q.shape[-3] // shared.shape[-3], -3) for shared in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return low(scores.softmax(-1)) @ v


def rotary(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns the i-th of a position's d / 2 pairs by the position times 10000^(-2i / d)."""
    positions, width = x.shape[-2:]
    angles = torch.arange(positions)[:, None] * 10000.0 ** (-torch.arange(0, width, 2) / width)
    real, imaginary = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turned = [real * angles.cos() - imaginary * angles.sin(), real * angles.sin() + imaginary * angles.cos()]
    return torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)
