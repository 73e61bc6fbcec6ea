"""A Llama-style transformer block (Touvron et al. 2023, "Llama 2"), built from the kernels beside it.

It runs RMSNorm, grouped-query attention with rotary positions (Su et al. 2021, "RoFormer"), RMSNorm
again and a SwiGLU MLP. Each kernel rounds its result to the input's dtype, as it does when it writes to GPU memory.
"""

from typing import Any

import torch
from add_rms_norm import add_rms_norm, rms_norm_reference
from grouped_query_attention import grouped_query_attention, grouped_query_attention_reference
from swiglu_mlp import swiglu_mlp, swiglu_mlp_reference
from tiling import tiled_matmul
from torch import Tensor

ROTARY_BASE = 10000


def _rotary_table(length: int, head_size: int) -> tuple[Tensor, Tensor]:
    """The cosines and sines, each [length, head size / 2], in float64 so that the caller rounds them only once."""
    frequencies = ROTARY_BASE ** (-torch.arange(0, head_size, 2, dtype=torch.float64) / head_size)
    angles = torch.outer(torch.arange(length, dtype=torch.float64), frequencies)
    return angles.cos(), angles.sin()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _split_heads(qkv: Tensor, heads: int, head_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values in a joint projection, each [1, its heads, tokens, head size]."""
    all_heads = qkv.unflatten(1, (-1, head_size)).transpose(0, 1)[None]
    k, v = all_heads[:, heads:].chunk(2, 1)
    return all_heads[:, :heads], k, v


def _join_heads(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1).flatten(1)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return tiled_matmul(x, weight.T, x.dtype).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        x, weight = ctx.saved_tensors
        return tiled_matmul(grad_out, weight, x.dtype).to(x.dtype), tiled_matmul(grad_out.T, x, x.dtype).to(x.dtype)


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x.float(), cos, sin).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad_out.float(), cos, -sin).to(grad_out.dtype), None, None


def llama_block(
    x: Tensor,
    attention_norm: Tensor,
    w_qkv: Tensor,
    w_out: Tensor,
    mlp_norm: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    heads: int,
    eps: float = 1e-6,
) -> Tensor:
    """`x` is one sequence, [tokens, width]. The rows of `w_qkv` give `heads` query heads, then keys, then values."""
    head_size = x.shape[1] // heads
    cos, sin = (table.float().to(x.device) for table in _rotary_table(len(x), head_size))

    normalised, residual = add_rms_norm(x, torch.zeros_like(x), attention_norm, eps=eps)
    q, k, v = _split_heads(Linear.apply(normalised, w_qkv), heads, head_size)  # type: ignore[no-untyped-call]
    q, k = Rotary.apply(q, cos, sin), Rotary.apply(k, cos, sin)  # type: ignore[no-untyped-call]
    attended = grouped_query_attention(q, k, v)
    projected = Linear.apply(_join_heads(attended), w_out)  # type: ignore[no-untyped-call]

    normalised, residual = add_rms_norm(projected, residual, mlp_norm, eps=eps)
    return residual + swiglu_mlp(normalised, w_gate, w_up, w_down)


def llama_block_reference(
    x: Tensor,
    attention_norm: Tensor,
    w_qkv: Tensor,
    w_out: Tensor,
    mlp_norm: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    heads: int,
    eps: float = 1e-6,
) -> Tensor:
    head_size = x.shape[1] // heads
    cos, sin = (table.to(x) for table in _rotary_table(len(x), head_size))

    q, k, v = _split_heads(rms_norm_reference(x, attention_norm, eps) @ w_qkv.T, heads, head_size)
    attended = grouped_query_attention_reference(_rotate(q, cos, sin), _rotate(k, cos, sin), v)
    x = x + _join_heads(attended) @ w_out.T
    return x + swiglu_mlp_reference(rms_norm_reference(x, mlp_norm, eps), w_gate, w_up, w_down)
