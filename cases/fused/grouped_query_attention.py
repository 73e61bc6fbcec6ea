"""Causal grouped-query attention (Ainslie et al. 2023, "GQA"), on flash attention's loops.

Neighbouring query heads share one head of keys and values, which they read in place. Its gradient is summed over the
group in fp32 and rounded once.
"""

from typing import Any

import torch
from flash_attention import attention_backward, attention_forward, flash_attention_reference
from torch import Tensor


def _grouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of [batch, groups, heads in a group, length, head size]. The keys and values are not copied."""
    q = q.unflatten(1, (k.shape[1], -1))
    return q, k[:, :, None].expand_as(q), v[:, :, None].expand_as(q)


class GroupedQueryAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, log_sum_exp = attention_forward(*_grouped(q, k, v))
        out = out.flatten(1, 2)
        ctx.save_for_backward(q, k, v, out, log_sum_exp)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        q, k, v, out, log_sum_exp = ctx.saved_tensors
        q, k, v = _grouped(q, k, v)
        grad_q, grad_k, grad_v = attention_backward(grad_out.reshape_as(q), q, k, v, out.reshape_as(q), log_sum_exp)
        return grad_q.flatten(1, 2).to(q.dtype), grad_k.sum(2).to(k.dtype), grad_v.sum(2).to(v.dtype)


def grouped_query_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All three inputs are [batch, heads, length, head size], where `q` has a multiple of the others' heads."""
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"q has {q.shape[1]} heads; give it a multiple of the {k.shape[1]} that k has")
    out: Tensor = GroupedQueryAttention.apply(q, k, v)  # type: ignore[no-untyped-call]
    return out


def grouped_query_attention_reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    group_size = q.shape[1] // k.shape[1]
    return flash_attention_reference(q, k.repeat_interleave(group_size, 1), v.repeat_interleave(group_size, 1))
