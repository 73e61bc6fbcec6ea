"""Mamba-2's chunked scan (Dao and Gu 2024, "Transformers are SSMs").

Each head runs `state = exp(dt * a) * state + dt * outer(b, x)` and outputs `c @ state + skip * x`. Within a chunk this
is a masked matmul. Between chunks, an fp32 state carries the past. All heads share `b` and `c`.
"""

import math
from typing import Any

import torch
from tiling import accumulator, dot, reverse_cumsum, tiles
from torch import Tensor


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A chunk's decays: from its start to each step, from each step to its end, and from step j to step i."""
    summed = log_decay.cumsum(-2)
    steps = torch.arange(summed.shape[-2], device=summed.device)
    between = (summed - summed.mT).masked_fill(steps > steps[:, None], -math.inf)
    return summed.exp(), (summed[..., -1:, :] - summed).exp(), between.exp()


class StateSpaceScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> Tensor:
        dtype = x.dtype
        rate, skip_weight = a.float()[:, None, None], skip.float()[:, None, None]
        out = x.new_empty(x.shape)
        state = accumulator(x, *x.shape[:2], b.shape[-1], x.shape[-1])
        states = []
        for chunk in tiles(x.shape[2]):
            inputs, step = x[:, :, chunk].float(), dt[:, :, chunk, None].float()
            write, read = b[:, None, chunk].float(), c[:, None, chunk].float()
            from_start, to_end, between = _decays(step * rate)
            states.append(state)
            mixing = dot(read, write.mT, dtype) * between * step.mT
            from_past = from_start * dot(read, state, dtype)
            out[:, :, chunk] = from_past + dot(mixing, inputs, dtype) + skip_weight * inputs
            state = from_start[..., -1:, :] * state + dot((write * to_end * step).mT, inputs, dtype)
        ctx.save_for_backward(x, dt, a, b, c, skip, *states)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        x, dt, a, b, c, skip, *states = ctx.saved_tensors
        dtype = x.dtype
        rate, skip_weight = a.float()[:, None, None], skip.float()[:, None, None]
        grad_x, grad_dt, grad_b, grad_c = (torch.empty_like(tensor) for tensor in (x, dt, b, c))
        grad_a, grad_skip, grad_state = accumulator(a), accumulator(skip), accumulator(states[0])
        for chunk, state in reversed(list(zip(tiles(x.shape[2]), states, strict=True))):
            inputs, step = x[:, :, chunk].float(), dt[:, :, chunk, None].float()
            write, read = b[:, None, chunk].float(), c[:, None, chunk].float()
            upstream = grad_out[:, :, chunk].float()
            from_start, to_end, between = _decays(step * rate)
            whole_decay = from_start[..., -1:, :]
            decayed_scores = dot(read, write.mT, dtype) * between

            grad_x_by_state = dot(write, grad_state, dtype) * to_end * step
            grad_x_by_mixing = dot((decayed_scores * step.mT).mT, upstream, dtype)
            grad_x[:, :, chunk] = grad_x_by_state + grad_x_by_mixing + skip_weight * upstream
            grad_skip += (upstream * inputs).sum((0, 2, 3))

            grad_mixing = dot(upstream, inputs.mT, dtype)
            grad_scores = grad_mixing * between * step.mT
            grad_read_by_state = dot(upstream, state.mT, dtype) * from_start
            grad_written = dot(inputs, grad_state.mT, dtype) * to_end
            grad_b[:, chunk] = (dot(grad_scores.mT, read, dtype) + grad_written * step).sum(1)
            grad_c[:, chunk] = (dot(grad_scores, write, dtype) + grad_read_by_state).sum(1)

            # The step acts twice. First, it scales what is written.
            grad_pairs = grad_mixing * decayed_scores
            grad_step_by_state = (grad_written * write).sum(-1, keepdim=True)
            grad_step = grad_pairs.sum(-2)[..., None] + grad_step_by_state

            # Second, the summed log decay multiplies each read and divides each write, and decays the next state.
            grad_summed = (grad_pairs * step.mT).sum(-1, keepdim=True) - grad_step * step
            grad_summed += (grad_read_by_state * read).sum(-1, keepdim=True)
            grad_summed[..., -1:, :] += (grad_step_by_state * step).sum(-2, keepdim=True)
            grad_summed[..., -1:, :] += whole_decay * (state * grad_state).sum((-2, -1), keepdim=True)
            grad_log_decay = reverse_cumsum(grad_summed, -2)
            grad_dt[:, :, chunk, None] = grad_step + grad_log_decay * rate
            grad_a += (grad_log_decay * step).sum((0, 2, 3))

            grad_state = whole_decay * grad_state + dot((read * from_start).mT, upstream, dtype)
        return grad_x, grad_dt, grad_a.to(a.dtype), grad_b, grad_c, grad_skip.to(skip.dtype)


def state_space_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> Tensor:
    """`x` is [batch, heads, length, head size], and the positive step `dt` is [batch, heads, length].

    `b` and `c` are [batch, length, state size]. The negative rate `a` and `skip` (the paper's D) are [heads].
    """
    out: Tensor = StateSpaceScan.apply(x, dt, a, b, c, skip)  # type: ignore[no-untyped-call]
    return out


def state_space_scan_reference(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor) -> Tensor:
    state = x.new_zeros(*x.shape[:2], b.shape[-1], x.shape[-1])
    outputs = []
    for value, step, write, read in zip(x.unbind(2), dt.unbind(2), b.unbind(1), c.unbind(1), strict=True):
        decay = (step * a).exp()
        state = decay[..., None, None] * state + step[..., None, None] * write[:, None, :, None] * value[..., None, :]
        outputs.append(read[:, None, None, :] @ state)
    return torch.cat(outputs, 2) + skip[:, None, None] * x
