"""Causal sliding-window attention (Beltagy et al. 2020, "Longformer"), on flash attention's loops.

A query sees the last `window` keys, its own included. The loops skip the tiles that lie wholly outside the window.
"""

import math
from typing import Any

import torch
from flash_attention import attention_backward, attention_forward
from torch import Tensor


class SlidingWindowAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
        out, log_sum_exp = attention_forward(q, k, v, window)
        ctx.save_for_backward(q, k, v, out, log_sum_exp)
        ctx.window = window
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum_exp = ctx.saved_tensors
        grad_q, grad_k, grad_v = attention_backward(grad_out, q, k, v, out, log_sum_exp, ctx.window)
        return grad_q.to(q.dtype), grad_k.to(k.dtype), grad_v.to(v.dtype), None


def sliding_window_attention(q: Tensor, k: Tensor, v: Tensor, *, window: int) -> Tensor:
    """All three inputs are [batch, heads, length, head size]."""
    if window < 1:
        raise ValueError(f"window is {window}; it counts the query's own position, so give at least 1")
    out: Tensor = SlidingWindowAttention.apply(q, k, v, window)  # type: ignore[no-untyped-call]
    return out


def sliding_window_attention_reference(q: Tensor, k: Tensor, v: Tensor, *, window: int) -> Tensor:
    positions = torch.arange(q.shape[-2], device=q.device)
    distance = positions[:, None] - positions
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill((distance < 0) | (distance >= window), -math.inf).softmax(-1) @ v
