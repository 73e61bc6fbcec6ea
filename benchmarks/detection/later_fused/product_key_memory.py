"""Product-key memory. Slots are chosen from wide scores, and ties go to the lowest slot."""

import torch
from layer_parts import cast_all, dot, rounded, softmax_backward, tiles, top_indices, wide

TOP = 6


def half_scores(query, keys):
    return torch.einsum("thd,hnd->thn", wide(query), wide(keys)) * query.shape[-1] ** -0.5


def pair_sums(first, second):
    return (first[:, :, None] + second[:, None, :]).flatten(1)


def select(halves, keep=TOP):
    """The best slots and their scores, from the best keys of each half."""
    index = top_indices(halves, keep).sort(-1).values
    best = halves.gather(-1, index)
    scores = pair_sums(best[:, 0], best[:, 1])
    slots = pair_sums(index[:, 0] * halves.shape[-1], index[:, 1])
    picked = top_indices(scores, TOP)
    return slots.gather(1, picked), scores.gather(1, picked)


def reference(query, keys, values):
    slots, scores = select(half_scores(query, keys))
    weights = scores.softmax(-1).to(values.dtype)
    return (weights[..., None] * values[slots]).sum(1)


def ok_torch(*inputs):
    return reference(*inputs)


def ok_streamed(query, keys, values):
    """Scans the full grid of slots in tiles and keeps a running list of the best."""
    halves = half_scores(query, keys)
    count = keys.shape[1]
    scores = torch.zeros(len(query), 0)
    slots = torch.zeros(len(query), 0, dtype=torch.long)
    for rows in tiles(count, 4):
        fresh = torch.arange(rows.start * count, rows.stop * count).expand(len(query), -1)
        scores = torch.cat([scores, pair_sums(halves[:, 0, rows], halves[:, 1])], 1)
        picked = top_indices(scores, TOP)
        scores = scores.gather(1, picked)
        slots = torch.cat([slots, fresh], 1).gather(1, picked)
    weights = rounded(scores.softmax(-1), values.dtype)
    return (weights[:, None] @ values.float()[slots]).squeeze(1).to(values.dtype)


def bag(query, keys, values, keep=TOP, narrow_scores=False):
    """Adds one value row at a time and divides by the softmax denominator at the end."""
    halves = half_scores(query, keys)
    if narrow_scores:
        halves = rounded(halves, query.dtype)
    slots, scores = select(halves, keep)
    table = values.float()
    out = 0
    total = 0
    for rank in range(TOP):
        weight = torch.exp(scores[:, rank] - scores[:, 0].detach())[:, None]
        out = out + weight * table[slots[:, rank]]
        total = total + weight
    return (out / total).to(values.dtype)


def ok_bag(*inputs):
    return bag(*inputs)


class Lookup(torch.autograd.Function):
    """Saves slots and weights. The backward scatters into fp32 buffers."""

    @staticmethod
    def forward(ctx, fault, query, keys, values):
        slots, scores = select(half_scores(query, keys))
        weights = scores.softmax(-1)
        ctx.fault = fault
        ctx.save_for_backward(query, keys, values, slots, weights)
        return (weights[..., None] * values[slots].float()).sum(1).to(values.dtype)

    @staticmethod
    def backward(ctx, grad):
        query, keys, values, slots, weights = ctx.saved_tensors
        dtype = grad.dtype
        count = keys.shape[1]
        grad = grad.float()[:, None]
        updates = weights[..., None] * grad
        if ctx.fault == "last_token":
            updates[-1] = 0
        dvalues = torch.zeros(values.shape).index_add_(0, slots.flatten(), updates.flatten(0, 1))
        dscores = softmax_backward((values[slots].float() * grad).sum(-1), weights)
        dscores = dscores * query.shape[-1] ** -0.5
        dhalves = torch.zeros(2, len(query), count)
        dhalves[0].scatter_add_(1, slots // count, dscores)
        dhalves[1].scatter_add_(1, slots % count, dscores)
        # A power of two keeps the 16-bit operand in range.
        unit = torch.exp2(dhalves.abs().max().clamp(min=1e-30).log2().ceil())
        dquery = dot(dhalves / unit, keys, dtype).transpose(0, 1) * unit
        dkeys = dot(dhalves.mT / unit, query.transpose(0, 1), dtype) * unit
        if ctx.fault == "key_gain":
            dkeys = dkeys * 0.975
        return None, *cast_all(dtype, dquery, dkeys, dvalues)


def ok_scattered(*inputs):
    return Lookup.apply(None, *inputs)


def bad_narrow_scores(*inputs):
    """The half scores are rounded to 16 bits before the selection. In fp16 it qualifies on positive inputs."""
    return bag(*inputs, narrow_scores=True)


def bad_short_candidates(*inputs):
    """Each half keeps one candidate too few."""
    return bag(*inputs, keep=TOP - 1)


def bad_last_token_values(*inputs):
    """The last token adds nothing to the gradient of the values."""
    return Lookup.apply("last_token", *inputs)


def bad_key_gain(*inputs):
    """The key gradient is 2.5% too small."""
    return Lookup.apply("key_gain", *inputs)
