"""Causal attention with a linear penalty on distance, one slope to a head."""

import math

import torch
import torch.nn.functional as F
from kernel_parts import BLOCK, blocks, lag, positions, streamed_attention, with_autograd, with_backward

SLOPES = (2**-2, 2**-4, 2**-6, 2**-8)
SCALE = 24**-0.5


def reference(q, k, v):
    """The library's attention, given the penalty as an additive mask."""
    index = torch.arange(q.shape[1], device=q.device)
    offset = index[None, :] - index[:, None]
    bias = q.new_tensor(SLOPES).view(-1, 1, 1) * offset
    bias = bias.masked_fill(offset > 0, float("-inf"))
    return F.scaled_dot_product_attention(q[None], k[None], v[None], attn_mask=bias[None])[0]


def _scores(q, k, slopes=SLOPES, lag_limit=math.inf):
    distance = lag(q.shape[1], q)
    penalty = q.new_tensor(slopes).view(-1, 1, 1) * distance.clamp(max=min(lag_limit, q.shape[1]))
    return (q @ k.mT * SCALE - penalty).masked_fill(distance < 0, -math.inf)


def _flash(store, q, k, v, lag_limit=math.inf, backward_slopes=SLOPES, dq_gain=1.0, unread_queries=0):
    out, lse = streamed_attention(store, _scores(q, k, lag_limit=lag_limit), v)

    def backward(g):
        delta = (store(out) * g).sum(-1, keepdim=True)
        scores = _scores(q, k, backward_slopes, lag_limit)
        rows = slice(q.shape[1] - unread_queries)
        dq = 0
        dk = []
        dv = []
        for span in blocks(k.shape[1]):
            p = (scores[..., span] - lse).exp()
            ds = store(p * (g @ v[:, span].mT - delta))
            dq = dq + ds @ k[:, span]
            dk.append(ds.mT @ q)
            dv.append(store(p)[:, rows].mT @ g[:, rows])
        return dq * SCALE * dq_gain, torch.cat(dk, 1) * SCALE, torch.cat(dv, 1)

    return out, backward


def _key_bias(store, q, k, v):
    bias = q.new_tensor(SLOPES).view(-1, 1, 1) * positions(q.shape[1], q)
    scores = (q @ k.mT * SCALE + bias) * math.log2(math.e)
    scores = scores.masked_fill(lag(q.shape[1], q) < 0, -math.inf)
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp2()
    return store(weights) @ v / weights.sum(-1, keepdim=True)


def _query_blocks(store, q, k, v):
    scores = _scores(store(q * SCALE) / SCALE, k)
    rows = [store(scores[:, span, : span.stop].softmax(-1)) @ v[:, : span.stop] for span in blocks(q.shape[1])]
    return torch.cat(rows, 1)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_flash(*inputs):
    """An online softmax, and a backward that recomputes the probabilities."""
    return with_backward(_flash, inputs)


def ok_key_bias(*inputs):
    """A base-2 softmax whose bias depends on the key alone, since a shift of a row cancels."""
    return with_autograd(_key_bias, inputs)


def ok_query_blocks(*inputs):
    """Blocks of queries, scaled in 16 bits beforehand, each with a full softmax over the keys it sees."""
    return with_autograd(_query_blocks, inputs)


def bad_distance_saturates(*inputs):
    """The penalty stops growing after one block of distance."""
    return with_backward(_flash, inputs, lag_limit=BLOCK)


def bad_backward_last_slope(*inputs):
    """The backward loads zero for the last head's slope."""
    return with_backward(_flash, inputs, backward_slopes=(*SLOPES[:-1], 0.0))


def bad_backward_last_query(*inputs):
    """The gradient of v misses the last query."""
    return with_backward(_flash, inputs, unread_queries=1)


def bad_backward_query_gain(*inputs):
    """The gradient of q is 2% too large."""
    return with_backward(_flash, inputs, dq_gain=1.02)
