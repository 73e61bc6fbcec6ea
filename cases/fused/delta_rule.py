"""The chunked delta rule (Yang et al. 2024, "Parallelizing Linear Transformers with the Delta Rule").

Each step moves the value that the state holds for its key towards the new value. A chunk's corrections depend on one
another through a triangular system, whose inverse gives them all at once: the paper's UT transform.
"""

import math
from typing import Any

import torch
from tiling import accumulator, dot, tiles
from torch import Tensor


def _invert_identity_plus(lower: Tensor) -> Tensor:
    """The inverse of `I + lower` for a strictly lower triangle, by forward substitution in fp32."""
    size = lower.shape[-1]
    inverse = torch.eye(size, dtype=lower.dtype, device=lower.device).expand_as(lower).clone()
    for row in range(1, size):
        inverse[..., row, :] -= (lower[..., row, :row, None] * inverse[..., :row, :]).sum(-2)
    return inverse


def _corrections(
    inverse: Tensor, beta_keys: Tensor, beta_values: Tensor, state: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The paper's W, and the value that each step writes, `U - W @ state`."""
    solved_keys = dot(inverse, beta_keys, dtype)
    solved_values = dot(inverse, beta_values, dtype).to(dtype)  # an earlier kernel stores this in the input's dtype
    return solved_keys, solved_values.float() - dot(solved_keys, state, dtype)


class DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Tensor:
        dtype, scale = q.dtype, 1 / math.sqrt(q.shape[-1])
        out = v.new_empty(v.shape)
        state = accumulator(q, *q.shape[:2], k.shape[-1], v.shape[-1])
        states, inverses = [], []
        for chunk in tiles(q.shape[2]):
            queries, keys, values = q[:, :, chunk], k[:, :, chunk].float(), v[:, :, chunk].float()
            strength = beta[:, :, chunk, None].float()
            beta_keys, beta_values = strength * keys, strength * values
            inverse = _invert_identity_plus(dot(beta_keys, keys.mT, dtype).tril(-1))
            states.append(state.to(dtype))
            inverses.append(inverse.to(dtype))
            _, corrections = _corrections(inverse, beta_keys, beta_values, state, dtype)
            scores = dot(queries, keys.mT, dtype).tril()
            out[:, :, chunk] = scale * (dot(queries, state, dtype) + dot(scores, corrections, dtype))
            state = state + dot(keys.mT, corrections, dtype)
        ctx.save_for_backward(q, k, v, beta, *states, *inverses)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        q, k, v, beta, *saved = ctx.saved_tensors
        dtype, scale = q.dtype, 1 / math.sqrt(q.shape[-1])
        chunks = tiles(q.shape[2])
        states, inverses = saved[: len(chunks)], saved[len(chunks) :]
        grad_q, grad_k, grad_v, grad_beta = (torch.empty_like(x) for x in (q, k, v, beta))
        grad_state = accumulator(states[0])
        for chunk, state, inverse in reversed(list(zip(chunks, states, inverses, strict=True))):
            queries, keys, values = q[:, :, chunk], k[:, :, chunk].float(), v[:, :, chunk].float()
            strength, upstream = beta[:, :, chunk, None].float(), grad_out[:, :, chunk]
            beta_keys, beta_values = strength * keys, strength * values
            solved_keys, corrections = _corrections(inverse, beta_keys, beta_values, state, dtype)
            scores = dot(queries, keys.mT, dtype).tril()

            # Back through the output and the next state.
            grad_scores = scale * dot(upstream, corrections.mT, dtype).tril()
            grad_corrections = scale * dot(scores.mT, upstream, dtype) + dot(keys, grad_state, dtype)
            grad_q[:, :, chunk] = scale * dot(upstream, state.mT, dtype) + dot(grad_scores, keys, dtype)
            grad_keys = dot(grad_scores.mT, queries, dtype) + dot(corrections, grad_state.mT, dtype)

            # Back through the triangular system.
            grad_solved_keys = -dot(grad_corrections, state.mT, dtype)
            grad_inverse = dot(grad_solved_keys, beta_keys.mT, dtype) + dot(grad_corrections, beta_values.mT, dtype)
            grad_lower = -dot(inverse.mT, dot(grad_inverse.tril(-1), inverse.mT, dtype), dtype).tril(-1)
            grad_beta_keys = dot(inverse.mT, grad_solved_keys, dtype) + dot(grad_lower, keys, dtype)
            grad_beta_values = dot(inverse.mT, grad_corrections, dtype)
            grad_k[:, :, chunk] = grad_keys + dot(grad_lower.mT, beta_keys, dtype) + strength * grad_beta_keys
            grad_v[:, :, chunk] = strength * grad_beta_values
            grad_beta[:, :, chunk] = (grad_beta_keys * keys).sum(-1) + (grad_beta_values * values).sum(-1)

            grad_state += scale * dot(queries.mT, upstream, dtype) - dot(solved_keys.mT, grad_corrections, dtype)
        return grad_q, grad_k, grad_v, grad_beta


def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Tensor:
    """`q`, `k` and `v` are [batch, heads, length, head size], and `beta` is [batch, heads, length].

    The recurrence is stable if `beta` lies in [0, 1] and no key's norm is over 1.
    """
    out: Tensor = DeltaRule.apply(q, k, v, beta)  # type: ignore[no-untyped-call]
    return out


def delta_rule_reference(q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> Tensor:
    state = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1])
    outputs = []
    for query, key, value, strength in zip(q.split(1, 2), k.split(1, 2), v.split(1, 2), beta.split(1, 2), strict=True):
        state = state + key.mT * (strength[..., None] * (value - key @ state))
        outputs.append(query @ state)
    return torch.cat(outputs, 2) / math.sqrt(q.shape[-1])
