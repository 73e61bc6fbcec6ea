"""Causal flash attention (Dao 2023, "FlashAttention-2").

The forward keeps a running maximum and sum for each query, so it never stores the matrix of scores. The backward
computes each tile of probabilities again from the saved log-sum-exp. The grouped-query, sliding-window and
variable-length kernels run these same two loops.
"""

import math
from typing import Any

import torch
from tiling import TILE, accumulator, dot, tiles
from torch import Tensor


def _key_tiles(rows: slice, window: int | None) -> list[slice]:
    """The tiles of keys that some query in `rows` can see."""
    first_key = 0 if window is None else max(0, rows.start - window + 1)
    return tiles(rows.stop, start=first_key // TILE * TILE)


def _scores(q: Tensor, k: Tensor, rows: slice, columns: slice, window: int | None) -> Tensor:
    """One tile of scaled scores, with -inf where the query cannot see the key."""
    scores = dot(q[..., rows, :], k[..., columns, :].mT, q.dtype) / math.sqrt(q.shape[-1])
    is_past = columns.stop <= rows.start
    is_in_window = window is None or rows.stop - columns.start <= window
    if is_past and is_in_window:
        return scores
    queries = torch.arange(rows.start, rows.stop, device=q.device)[:, None]
    keys = torch.arange(columns.start, columns.stop, device=q.device)
    hidden = keys > queries
    if window is not None:
        hidden |= keys <= queries - window
    return scores.masked_fill(hidden, -math.inf)


def attention_forward(q: Tensor, k: Tensor, v: Tensor, window: int | None = None) -> tuple[Tensor, Tensor]:
    """The output in the input's dtype, and each query's log-sum-exp in fp32."""
    out = q.new_empty(q.shape)
    log_sum_exp = accumulator(q, *q.shape[:-1], 1)
    for rows in tiles(q.shape[-2]):
        weighted = accumulator(q[..., rows, :])
        total = accumulator(weighted[..., :1])
        maximum = torch.full_like(total, -math.inf)
        for columns in _key_tiles(rows, window):
            scores = _scores(q, k, rows, columns, window)
            new_maximum = torch.maximum(maximum, scores.amax(-1, keepdim=True))
            # A window can hide a whole tile from a query, and -inf minus -inf would be NaN.
            shift = new_maximum.masked_fill(new_maximum == -math.inf, 0.0)
            weights = (scores - shift).exp()
            rescale = (maximum - shift).exp()
            total = total * rescale + weights.sum(-1, keepdim=True)
            weighted = weighted * rescale + dot(weights, v[..., columns, :], q.dtype)
            maximum = new_maximum
        out[..., rows, :] = weighted / total
        log_sum_exp[..., rows, :] = maximum + total.log()
    return out, log_sum_exp


def attention_backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum_exp: Tensor, window: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`, still in fp32."""
    dtype, scale = q.dtype, 1 / math.sqrt(q.shape[-1])
    grad_q, grad_k, grad_v = accumulator(q), accumulator(k), accumulator(v)
    # This equals each row's sum of probabilities times their gradients, but needs no pass over the keys.
    row_sums = (grad_out.float() * out.float()).sum(-1, keepdim=True)
    for rows in tiles(q.shape[-2]):
        for columns in _key_tiles(rows, window):
            probabilities = (_scores(q, k, rows, columns, window) - log_sum_exp[..., rows, :]).exp()
            grad_probabilities = dot(grad_out[..., rows, :], v[..., columns, :].mT, dtype)
            grad_scores = probabilities * (grad_probabilities - row_sums[..., rows, :])
            grad_q[..., rows, :] += dot(grad_scores, k[..., columns, :], dtype)
            grad_k[..., columns, :] += dot(grad_scores.mT, q[..., rows, :], dtype)
            grad_v[..., columns, :] += dot(probabilities.mT, grad_out[..., rows, :], dtype)
    return grad_q * scale, grad_k * scale, grad_v


class FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, log_sum_exp = attention_forward(q, k, v)
        ctx.save_for_backward(q, k, v, out, log_sum_exp)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        q, k, v, out, log_sum_exp = ctx.saved_tensors
        grad_q, grad_k, grad_v = attention_backward(grad_out, q, k, v, out, log_sum_exp)
        return grad_q.to(q.dtype), grad_k.to(k.dtype), grad_v.to(v.dtype)


def flash_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All three inputs are [batch, heads, length, head size]."""
    out: Tensor = FlashAttention.apply(q, k, v)  # type: ignore[no-untyped-call]
    return out


def flash_attention_reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    positions = torch.arange(q.shape[-2], device=q.device)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill(positions > positions[:, None], -math.inf).softmax(-1) @ v
