"""Neighbourhood attention on a grid, indexed by head, row, column and channel.

The window shifts inward at the border. The bias is indexed by the offset from the query to the key.
"""

import torch
from layer_parts import cast_all, dot, rounded, softmax_backward, tiles, wide

WINDOW = 5


def neighbours(q, corner_fault=False):
    """For each query, the flat positions of its keys and of their bias entries."""
    height, width = q.shape[1:3]
    row = torch.arange(height)[:, None, None, None]
    column = torch.arange(width)[None, :, None, None]
    step = torch.arange(WINDOW)
    key_row = (row - WINDOW // 2).clamp(0, height - WINDOW) + step[:, None]
    key_column = (column - WINDOW // 2).clamp(0, width - WINDOW) + step
    keys = (key_row * width + key_column).view(height * width, -1)
    entries = ((key_row - row + WINDOW - 1) * (2 * WINDOW - 1) + key_column - column + WINDOW - 1).view_as(keys)
    if corner_fault:
        entries[-1] = entries[-2]
    return keys, entries


def flat(*tensors):
    return tuple(wide(tensor).flatten(1, 2) for tensor in tensors)


def dense_bias(bias, keys, entries):
    """The bias of every pair, with minus infinity outside the window."""
    table = torch.full((len(bias), len(keys), len(keys)), -torch.inf, dtype=bias.dtype)
    return table.scatter(2, keys.expand(len(bias), -1, -1), bias[:, entries])


def reference(q, k, v, bias):
    keys, entries = neighbours(q)
    query, key, value, table = flat(q, k, v, bias)
    scores = query @ key.mT * q.shape[-1] ** -0.5 + dense_bias(table, keys, entries)
    probs = wide(scores.softmax(-1).to(q.dtype))
    return (probs @ value).to(q.dtype).view(q.shape)


def ok_torch(*inputs):
    return reference(*inputs)


def gathered(q, k, v, bias, corner_fault=False):
    """Gathers each window. The probabilities pass to a second kernel in 16 bits."""
    keys, entries = neighbours(q, corner_fault)
    query, key, value, table = flat(q, k, v, bias)
    scores = (query[:, :, None] * key[:, keys]).sum(-1) * q.shape[-1] ** -0.5 + table[:, entries]
    probs = rounded(scores.softmax(-1), q.dtype)
    return (probs[..., None] * value[:, keys]).sum(2).to(q.dtype).view(q.shape)


def ok_gathered(*inputs):
    return gathered(*inputs)


def window_rows(q, k, v, bias, stale_tail=False):
    """An online softmax over the rows of each window."""
    keys, entries = neighbours(q)
    query, key, value, table = flat(q, k, v, bias)
    peak = torch.full((*query.shape[:2], 1), -torch.inf)
    total = 0
    out = 0
    for span in tiles(WINDOW * WINDOW, WINDOW):
        scores = torch.einsum("hnd,hnwd->hnw", query, key[:, keys[:, span]]) * q.shape[-1] ** -0.5
        scores = scores + table[:, entries[:, span]]
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        decay = torch.exp(peak - new_peak)
        weights = torch.exp(scores - new_peak)
        # Only the forward operand is rounded.
        operand = weights + (rounded(weights, q.dtype) - weights).detach()
        total = total * decay + weights.sum(-1, keepdim=True)
        if stale_tail and span.stop == WINDOW * WINDOW:
            decay = decay.masked_fill(torch.arange(len(keys))[:, None] >= len(keys) // 32 * 32, 1)
        out = out * decay + torch.einsum("hnw,hnwd->hnd", operand, value[:, keys[:, span]])
        peak = new_peak
    return (out / total).to(q.dtype).view(q.shape)


def ok_window_rows(*inputs):
    return window_rows(*inputs)


class Halo(torch.autograd.Function):
    """Each tile of queries meets the band of keys around it. The backward repeats the scores."""

    @staticmethod
    def blocks(q, k, bias):
        keys, entries = neighbours(q)
        query, key, table = flat(q, k, bias)
        offsets = dense_bias(table, keys, entries)
        for rows in tiles(len(keys), 32):
            band = slice(int(keys[rows].min()), int(keys[rows].max()) + 1)
            yield rows, band, query[:, rows] @ key[:, band].mT * q.shape[-1] ** -0.5 + offsets[:, rows, band]

    @staticmethod
    def forward(ctx, fault, q, k, v, bias):
        value = v.flatten(1, 2)
        out = torch.zeros(value.shape)
        peak = torch.zeros(*value.shape[:2], 1)
        log_total = torch.zeros_like(peak)
        for rows, band, scores in Halo.blocks(q, k, bias):
            peak[:, rows] = scores.amax(-1, keepdim=True)
            weights = torch.exp(scores - peak[:, rows])
            total = weights.sum(-1, keepdim=True)
            log_total[:, rows] = total.log()
            out[:, rows] = dot(weights, value[:, band], q.dtype) / total
        if fault == "narrow_statistic":
            peak = rounded(peak + log_total, q.dtype)
            log_total = torch.zeros_like(peak)
        ctx.fault = fault
        ctx.save_for_backward(q, k, v, bias, peak, log_total)
        return out.to(q.dtype).view(q.shape)

    @staticmethod
    def backward(ctx, grad):
        q, k, v, bias, peak, log_total = ctx.saved_tensors
        keys, entries = neighbours(q)
        query, key, value, table, grad = flat(q, k, v, bias, grad)
        dq, dk, dv, dbias = (torch.zeros_like(tensor) for tensor in (query, key, value, table))
        for rows, band, scores in Halo.blocks(q, k, bias):
            probs = torch.exp(scores - peak[:, rows] - log_total[:, rows])
            dscores = softmax_backward(grad[:, rows] @ value[:, band].mT, probs)
            dv[:, band] += dot(probs.mT, grad[:, rows], q.dtype)
            dq[:, rows] = dot(dscores, key[:, band], q.dtype) * q.shape[-1] ** -0.5
            dkey = dot(dscores.mT, query[:, rows], q.dtype) * q.shape[-1] ** -0.5
            if ctx.fault == "halo_edge":
                dkey[:, -1] = 0
            dk[:, band] += dkey
            local = dscores.gather(2, (keys[rows] - band.start).expand(len(q), -1, -1))
            dbias.index_add_(1, entries[rows].flatten(), local.flatten(1))
        return None, *cast_all(q.dtype, dq.view(q.shape), dk.view(k.shape), dv.view(v.shape), dbias.view(bias.shape))


def ok_halo(*inputs):
    return Halo.apply(None, *inputs)


def bad_corner_bias(*inputs):
    """The last query reads the bias entries of the query before it."""
    return gathered(*inputs, corner_fault=True)


def bad_tail_rescale(*inputs):
    """The last tile of queries skips the final rescale of its accumulator."""
    return window_rows(*inputs, stale_tail=True)


def bad_narrow_statistic(*inputs):
    """The log-sum-exp is saved for the backward in 16 bits."""
    return Halo.apply("narrow_statistic", *inputs)


def bad_halo_edge(*inputs):
    """The key gradient misses the last key of each band."""
    return Halo.apply("halo_edge", *inputs)
