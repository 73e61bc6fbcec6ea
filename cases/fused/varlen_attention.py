"""Causal attention over packed sequences (Krell et al. 2021, "Efficient Sequence Packing").

The layout is FlashAttention's: sequence `i` holds the tokens `cu_seqlens[i]:cu_seqlens[i + 1]`, and may be empty. The
tiles start afresh with each sequence, so none holds tokens of two.
"""

import math
from itertools import pairwise
from typing import Any

import torch
from flash_attention import attention_backward, attention_forward
from tiling import accumulator
from torch import Tensor


def _sequences(cu_seqlens: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(cu_seqlens.tolist())]


class VarlenAttention(torch.autograd.Function):
    """Takes its tensors with the heads first: [heads, tokens, head size]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
        out, log_sum_exp = torch.empty_like(q), accumulator(q, *q.shape[:-1], 1)
        for span in _sequences(cu_seqlens):
            out[:, span], log_sum_exp[:, span] = attention_forward(q[:, span], k[:, span], v[:, span])
        ctx.save_for_backward(q, k, v, cu_seqlens, out, log_sum_exp)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, cu_seqlens, out, log_sum_exp = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        for span in _sequences(cu_seqlens):
            grad_q[:, span], grad_k[:, span], grad_v[:, span] = attention_backward(
                grad_out[:, span], q[:, span], k[:, span], v[:, span], out[:, span], log_sum_exp[:, span]
            )
        return grad_q, grad_k, grad_v, None


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    """`q`, `k` and `v` are [tokens, heads, head size]. `cu_seqlens` rises from 0 to the number of tokens."""
    offsets = cu_seqlens.tolist()
    if offsets[:1] != [0] or offsets[-1] != len(q) or offsets != sorted(offsets):
        raise ValueError(f"cu_seqlens is {offsets}; it must rise from 0 to the number of tokens, {len(q)}")
    q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
    out: Tensor = VarlenAttention.apply(q, k, v, cu_seqlens)  # type: ignore[no-untyped-call]
    return out.transpose(0, 1)


def varlen_attention_reference(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    positions = torch.arange(q.shape[0], device=q.device)
    sequence = (positions[:, None] >= cu_seqlens).sum(-1)
    hidden = (sequence != sequence[:, None]) | (positions > positions[:, None])
    scores = torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.shape[-1])
    return torch.einsum("hij,jhd->ihd", scores.masked_fill(hidden, -math.inf).softmax(-1), v)
