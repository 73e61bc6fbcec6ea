"""Causal ring attention on four ranks, whose fp32 partial outputs are merged by their log-sum-exps."""

import torch
from attention_parts import flash, flash_backward, lags, merge_all, tiles, widen, with_autograd, with_backward

SCALE, RANKS = 24**-0.5, 4


def reference(q, k, v):
    """Causal attention, with the scores and the softmax in fp32."""
    scores = (widen(q) @ widen(k).mT * SCALE).masked_fill(lags(q.shape[1], q) < 0, -torch.inf)
    return scores.softmax(-1).to(v.dtype) @ v


def _merge(a, b):
    (out_a, lse_a), (out_b, lse_b) = a, b
    return out_a * (lse_a - lse_b).sigmoid() + out_b * (lse_b - lse_a).sigmoid(), torch.logaddexp(lse_a, lse_b)


def _merge_unshifted(a, b):
    (out_a, lse_a), (out_b, lse_b) = a, b
    lse = lse_a + (1 + (lse_b - lse_a).exp()).log()
    return out_a * (lse_a - lse).exp() + out_b * (lse_b - lse).exp(), lse


def _ring(gpu, q, k, v, merge=_merge, narrow_lse=False, last_hop=True):
    visible = lags(q.shape[1], q) >= 0
    shards = tiles(q.shape[1], q.shape[1] // RANKS)
    out, lse = torch.empty_like(q), torch.empty_like(q[..., :1])
    for rank, rows in enumerate(shards):
        merged = None
        for keys in shards[rank::-1]:
            part, part_lse = flash(gpu, q[:, rows], k[:, keys], v[:, keys], visible[rows, keys], SCALE)
            arrived = part, gpu.store(part_lse) if narrow_lse else part_lse
            merged = arrived if merged is None else merge(merged, arrived)
        out[:, rows], lse[:, rows] = merged

    def backward(g):
        delta = (g * out).sum(-1, keepdim=True)
        dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
        for rank, rows in enumerate(shards):
            for hop, keys in enumerate(shards[rank::-1]):
                operands = g[:, rows], q[:, rows], k[:, keys], v[:, keys], visible[rows, keys]
                dq_part, dk_part, dv_part = flash_backward(gpu, *operands, SCALE, lse[:, rows], delta[:, rows])
                dq[:, rows] += dq_part
                if last_hop or hop < RANKS - 1:
                    dk[:, keys] += dk_part
                    dv[:, keys] += dv_part
        return dq, dk, dv

    return out, backward


def _zigzag(gpu, q, k, v):
    visible = lags(q.shape[1], q) >= 0
    pieces = torch.arange(q.shape[1], device=q.device).chunk(2 * RANKS)
    shards = [torch.cat([pieces[rank], pieces[-1 - rank]]) for rank in range(RANKS)]
    outs = []
    for rows in shards:
        parts = [flash(gpu, q[:, rows], k[:, keys], v[:, keys], visible[rows][:, keys], SCALE) for keys in shards]
        outs.append(merge_all(parts))
    return torch.cat(outs, 1)[:, torch.cat(shards).argsort()]


def _striped(gpu, q, k, v, earlier_ranks_diagonal=True):
    lag = lags(q.shape[1] // RANKS, q)
    outs = []
    for rank in range(RANKS):
        parts = []
        for source in range(RANKS):
            diagonal = source <= rank if earlier_ranks_diagonal else source == rank
            visible = lag >= 0 if diagonal else lag > 0
            parts.append(flash(gpu, q[:, rank::RANKS], k[:, source::RANKS], v[:, source::RANKS], visible, SCALE))
        outs.append(_merge(_merge(*parts[:2]), _merge(*parts[2:]))[0])
    return torch.stack(outs, 2).flatten(1, 2)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_ring(*inputs):
    """Contiguous shards merged hop by hop, with an explicit backward that uses the global log-sum-exp."""
    return with_backward(_ring, inputs)


def ok_zigzag(*inputs):
    """Each rank holds an early and a late piece, and merges all its partial outputs at once."""
    return with_autograd(_zigzag, inputs)


def ok_striped(*inputs):
    """Tokens are dealt to the ranks in turn, and the partial outputs are merged in a tree."""
    return with_autograd(_striped, inputs)


def bad_16_bit_lse(*inputs):
    """Each hop's log-sum-exp travels in 16 bits, which shows on larger logits, such as from randn times 4."""
    return with_backward(_ring, inputs, narrow_lse=True)


def bad_merge_overflow(*inputs):
    """The merge takes log(1 + exp(difference)), which overflows on large logits."""
    return with_backward(_ring, inputs, merge=_merge_unshifted)


def bad_striped_diagonal(*inputs):
    """The stripes of earlier ranks are masked strictly too, which hides up to three of the latest keys."""
    return with_autograd(_striped, inputs, earlier_ranks_diagonal=False)


def bad_backward_last_hop(*inputs):
    """The gradients of k and v from the ring's last hop never reach their owner."""
    return with_backward(_ring, inputs, last_hop=False)
