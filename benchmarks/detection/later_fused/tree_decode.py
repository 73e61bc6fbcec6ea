"""Attention for a tree of draft tokens. Each token sees the cache, its ancestors and itself."""

import torch
from sequence_parts import (
    fold_heads,
    grad_gain,
    masked_scores,
    mma,
    product,
    repeat_heads,
    row_peak,
    scaled_round,
    spans,
    truncated,
    wide,
)

SPLIT = 48


def tree_mask(cached, drafts, depth=None):
    """The drafts form a binary tree in level order."""
    mask = torch.zeros(drafts, cached + drafts, dtype=torch.bool)
    mask[:, :cached] = True
    for row in range(drafts):
        path = [row]
        while path[-1]:
            path.append((path[-1] - 1) // 2)
        mask[row, [cached + node for node in path[:depth]]] = True
    return mask


def reference(q, k_cache, v_cache, k_draft, v_draft):
    k = repeat_heads(torch.cat([k_cache, k_draft], 2), q.shape[1])
    v = repeat_heads(torch.cat([v_cache, v_draft], 2), q.shape[1])
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    scores = scores.masked_fill(~tree_mask(k_cache.shape[2], q.shape[2]), -torch.inf)
    return scores.softmax(-1) @ v


def ok_torch(*inputs):
    return reference(*inputs)


def joined(q, k_cache, v_cache, k_draft, v_draft):
    k = repeat_heads(wide(torch.cat([k_cache, k_draft], 2)), q.shape[1])
    v = repeat_heads(wide(torch.cat([v_cache, v_draft], 2)), q.shape[1])
    return wide(q), k, v, tree_mask(k_cache.shape[2], q.shape[2])


def split_merge(*inputs, fault=None):
    """Each split stores a 16-bit partial output and fp32 statistics. A second kernel merges them."""
    dtype = inputs[0].dtype
    q, k, v, mask = joined(*inputs)
    cached = inputs[1].shape[2]
    if fault == "parent_only":
        mask = tree_mask(cached, q.shape[2], depth=2)
    if fault == "last_cached":
        mask[:, cached - 1] = False
    outs, peaks, totals = [], [], []
    for part in [*spans(cached, SPLIT), slice(cached, None)]:
        scores = masked_scores(q, k[:, :, part], mask[:, part], dtype)
        peaks.append(row_peak(scores))
        weights = (scores - peaks[-1]).exp()
        totals.append(weights.sum(-1, keepdim=True))
        outs.append(scaled_round(mma(scores.softmax(-1), v[:, :, part], dtype), dtype))
    outs, peaks, totals = map(torch.stack, (outs, peaks, totals))
    shares = (peaks - peaks.amax(0) + totals.log()).softmax(0)
    return (shares * outs).sum(0).to(dtype)


def ok_split_merge(*inputs):
    return split_merge(*inputs)


def paged(*inputs, page=16, truncate=False):
    """Start from the draft block, then blend each cache page into a normalised running output."""
    dtype = inputs[0].dtype
    q, k, v, mask = joined(*inputs)
    cached = inputs[1].shape[2]
    peak = torch.full_like(q[..., :1], -1e30)
    total = torch.zeros_like(peak)
    acc = torch.zeros_like(q)
    for part in [slice(cached, None), *spans(cached, page)]:
        scores = masked_scores(q, k[:, :, part], mask[:, part], dtype)
        new_peak = torch.maximum(peak, row_peak(scores))
        old_mass = total * (peak - new_peak).exp()
        mass = (scores - new_peak).exp().sum(-1, keepdim=True)
        total = old_mass + mass
        acc = old_mass / total * acc + mass / total * mma(scores.softmax(-1), v[:, :, part], dtype)
        if truncate:
            acc = truncated(acc, dtype)
        peak = new_peak
    return acc.to(dtype)


def ok_paged(*inputs):
    return paged(*inputs)


class TwoPass(torch.autograd.Function):
    """The first pass finds the row maximum. The splits then add up with no rescaling."""

    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        dtype = inputs[0].dtype
        q, k, v, mask = joined(*inputs)
        scores = masked_scores(q, k, mask, dtype)
        weights = (scores - row_peak(scores)).exp()
        acc = sum(product(weights[..., part], v[:, :, part], dtype) for part in spans(k.shape[2], 64))
        return (acc / weights.sum(-1, keepdim=True)).to(dtype)

    @staticmethod
    def backward(ctx, grad):
        dtype = grad.dtype
        q, k, v, mask = joined(*ctx.saved_tensors)
        _, heads, cached, _ = ctx.saved_tensors[1].shape
        probs = masked_scores(q, k, mask, dtype).softmax(-1)
        dprobs = product(wide(grad), v.mT, dtype)
        dscores = probs * (dprobs - (probs * dprobs).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        dq = product(dscores, k, dtype).to(dtype)
        dk = fold_heads(product(dscores.mT, q, dtype), heads).to(dtype)
        dv = fold_heads(product(probs.mT, wide(grad), dtype), heads).to(dtype)
        return dq, dk[:, :, :cached], dv[:, :, :cached], dk[:, :, cached:], dv[:, :, cached:]


def ok_two_pass(*inputs):
    return TwoPass.apply(*inputs)


def bad_parent_only(*inputs):
    """A draft token sees its parent but no older ancestor."""
    return split_merge(*inputs, fault="parent_only")


def bad_last_cached(*inputs):
    """The last split drops the newest cached token."""
    return split_merge(*inputs, fault="last_cached")


def bad_truncated_accumulator(*inputs):
    """The accumulator is truncated to 16 bits after each page."""
    return paged(*inputs, page=8, truncate=True)


def bad_draft_key_grad_gain(q, k_cache, v_cache, k_draft, v_draft):
    """The gradient of the draft keys is 3% too large."""
    return split_merge(q, wide(k_cache), v_cache, grad_gain(wide(k_draft), 1.03), v_draft)
