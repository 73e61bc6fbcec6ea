"""Chunked gated linear attention (Yang et al. 2023, "Gated Linear Attention Transformers").

Within a chunk, the outputs come from a small attention matrix. Between chunks, an fp32 state carries the past. Every
decay is the exponential of a difference that is at most zero, so none can overflow.
"""

import math
from typing import Any

import torch
from tiling import accumulator, dot, reverse_cumsum, tiles
from torch import Tensor


def _decays(log_gate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A chunk's decays: from its start to each step, from each step to its end, and from step j to step i."""
    summed = log_gate.float().cumsum(-2)
    steps = torch.arange(summed.shape[-2], device=summed.device)
    is_future = (steps > steps[:, None])[..., None]
    between = (summed[..., :, None, :] - summed[..., None, :, :]).masked_fill(is_future, -math.inf)
    return summed.exp(), (summed[..., -1:, :] - summed).exp(), between.exp()


def _scores(q: Tensor, k: Tensor, between: Tensor) -> Tensor:
    # Each channel has its own decay, so this is no matmul: it runs in fp32, off the tensor cores.
    return (q[..., :, None, :] * k[..., None, :, :] * between).sum(-1)


class GatedLinearAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor) -> Tensor:
        dtype, scale = q.dtype, 1 / math.sqrt(q.shape[-1])
        out = v.new_empty(v.shape)
        state = accumulator(q, *q.shape[:2], k.shape[-1], v.shape[-1])
        states = []
        for chunk in tiles(q.shape[2]):
            queries, keys, values = q[:, :, chunk].float() * scale, k[:, :, chunk].float(), v[:, :, chunk]
            from_start, to_end, between = _decays(log_gate[:, :, chunk])
            states.append(state.to(dtype))
            from_past = dot(queries * from_start, state, dtype)
            out[:, :, chunk] = from_past + dot(_scores(queries, keys, between), values, dtype)
            state = from_start[..., -1, :, None] * state + dot((keys * to_end).mT, values, dtype)
        ctx.save_for_backward(q, k, v, log_gate, *states)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        q, k, v, log_gate, *states = ctx.saved_tensors
        dtype, scale = q.dtype, 1 / math.sqrt(q.shape[-1])
        grad_q, grad_k, grad_v, grad_log_gate = (torch.empty_like(x) for x in (q, k, v, log_gate))
        grad_state = accumulator(states[0])
        for chunk, state in reversed(list(zip(tiles(q.shape[2]), states, strict=True))):
            queries, keys, values = q[:, :, chunk].float() * scale, k[:, :, chunk].float(), v[:, :, chunk]
            upstream = grad_out[:, :, chunk]
            from_start, to_end, between = _decays(log_gate[:, :, chunk])
            whole_decay = from_start[..., -1, :, None]

            grad_pairs = dot(upstream, values.mT, dtype)[..., None] * between
            grad_queries = (grad_pairs * keys[..., None, :, :]).sum(-2) + dot(upstream, state.mT, dtype) * from_start
            grad_keys_by_state = dot(values, grad_state.mT, dtype) * to_end
            grad_keys = (grad_pairs * queries[..., :, None, :]).sum(-3) + grad_keys_by_state
            grad_values = dot(_scores(queries, keys, between).mT, upstream, dtype)
            grad_q[:, :, chunk] = grad_queries * scale
            grad_k[:, :, chunk] = grad_keys
            grad_v[:, :, chunk] = grad_values + dot(keys * to_end, grad_state, dtype)

            # The summed log gate multiplies each query and divides each key. Its last row also decays the next state.
            grad_summed = queries * grad_queries - keys * grad_keys
            grad_summed[..., -1, :] += (keys * grad_keys_by_state).sum(-2)
            grad_summed[..., -1, :] += (whole_decay * state.float() * grad_state).sum(-1)
            grad_log_gate[:, :, chunk] = reverse_cumsum(grad_summed, -2)

            grad_state = whole_decay * grad_state + dot((queries * from_start).mT, upstream, dtype)
        return grad_q, grad_k, grad_v, grad_log_gate


def gated_linear_attention(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor) -> Tensor:
    """All four inputs are [batch, heads, length, head size]. `log_gate` is at most zero."""
    out: Tensor = GatedLinearAttention.apply(q, k, v, log_gate)  # type: ignore[no-untyped-call]
    return out


def gated_linear_attention_reference(q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor) -> Tensor:
    state = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1])
    outputs = []
    for query, key, value, gate in zip(q.unbind(2), k.unbind(2), v.unbind(2), log_gate.exp().unbind(2), strict=True):
        state = gate[..., None] * state + key[..., None] * value[..., None, :]
        outputs.append(query[..., None, :] @ state)
    return torch.cat(outputs, 2) / math.sqrt(q.shape[-1])
