"""Grouped-query attention over three packed documents, each with a bidirectional prefix.

Returns the output and the log-sum-exp.
"""

import itertools

import torch
from sequence_parts import fold_heads, masked_scores, mma, product, repeat_heads, rounded, row_peak, spans, wide

TILE = 32


def documents(length):
    """Return the start, the prefix end and the stop of each document."""
    edges = [0, length * 4 // 9, length * 7 // 9, length]
    return [(start, start + (stop - start) // 3, stop) for start, stop in itertools.pairwise(edges)]


def visible(length, extra=0):
    mask = torch.zeros(length, length, dtype=torch.bool)
    for start, prefix, stop in documents(length):
        mask[start:stop, start:stop] = torch.ones(stop - start, stop - start, dtype=torch.bool).tril()
        mask[start:stop, start : prefix + (extra if stop == length else 0)] = True
    return mask


def reference(q, k, v):
    keys = repeat_heads(wide(k), q.shape[1])
    values = repeat_heads(wide(v), q.shape[1])
    scores = wide(q) @ keys.mT * q.shape[-1] ** -0.5
    scores = scores.masked_fill(~visible(q.shape[2]), -torch.inf)
    return (scores.softmax(-1) @ values).to(q.dtype), scores.logsumexp(-1).to(q.dtype)


def ok_torch(*inputs):
    return reference(*inputs)


def online(q, k, v, mask, fault=None):
    dtype = q.dtype
    q = wide(q)
    k, v = (repeat_heads(wide(x), q.shape[1]) for x in (k, v))
    peak = torch.full_like(q[..., :1], -1e30)
    total = torch.zeros_like(peak)
    acc = torch.zeros_like(q)
    for part in spans(k.shape[2], TILE):
        scores = masked_scores(q, k[:, :, part], mask[:, part], dtype)
        new_peak = torch.maximum(peak, row_peak(scores))
        rescale = (peak - new_peak).exp()
        weights = (scores - new_peak).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        if fault != "tail_rescale" or part.stop < k.shape[2]:
            acc = acc * rescale
        acc = acc + mma(weights, v[:, :, part], dtype)
        peak = new_peak
    return acc / total, peak, total


def finish(out, peak, total, dtype):
    return out.to(dtype), (peak + total.log())[..., 0].to(dtype)


def ok_online(q, k, v):
    return finish(*online(q, k, v, visible(q.shape[2])), q.dtype)


def ok_per_document(q, k, v):
    """Run one block per document. The probabilities are normalised before they are rounded."""
    dtype = q.dtype
    q = wide(q)
    k, v = (repeat_heads(wide(x), q.shape[1]) for x in (k, v))
    outs = []
    sums = []
    for start, prefix, stop in documents(q.shape[2]):
        index = torch.arange(start, stop)
        mask = (index <= index[:, None]) | (index < prefix)
        scores = masked_scores(q[:, :, start:stop], k[:, :, start:stop], mask, dtype)
        peak = row_peak(scores)
        outs.append(mma(scores.softmax(-1), v[:, :, start:stop], dtype))
        sums.append(peak[..., 0] + (scores - peak).logsumexp(-1))
    return torch.cat(outs, 2).to(dtype), torch.cat(sums, 2).to(dtype)


class Recompute(torch.autograd.Function):
    """The backward rebuilds the probabilities of each query tile from saved row statistics."""

    @staticmethod
    def forward(ctx, q, k, v, fault):
        out, peak, total = online(q, k, v, visible(q.shape[2]))
        ctx.fault = fault
        if fault == "narrow_lse":
            ctx.save_for_backward(q, k, v, rounded(peak + total.log(), q.dtype), torch.ones_like(total))
        else:
            ctx.save_for_backward(q, k, v, peak, total)
        return finish(out, peak, total, q.dtype)

    @staticmethod
    def backward(ctx, dout, dlse):
        dtype = dout.dtype
        q, k, v, peak, total = map(wide, ctx.saved_tensors)
        heads = k.shape[1]
        k, v = (repeat_heads(x, q.shape[1]) for x in (k, v))
        dout, dlse = wide(dout), wide(dlse)[..., None]
        mask = visible(q.shape[2])
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for part in spans(q.shape[2], TILE):
            scores = masked_scores(q[:, :, part], k, mask[part], dtype)
            probs = (scores - peak[:, :, part]).clamp(max=0).exp() / total[:, :, part]
            dprobs = product(dout[:, :, part], v.mT, dtype)
            dscores = dprobs - (probs * dprobs).sum(-1, keepdim=True)
            if ctx.fault != "tail_lse_grad" or part.stop < q.shape[2]:
                dscores = dscores + dlse[:, :, part]
            dscores = dscores * probs * q.shape[-1] ** -0.5
            dq[:, :, part] = product(dscores, k, dtype)
            dk += product(dscores.mT, q[:, :, part], dtype)
            dv += product(probs.mT, dout[:, :, part], dtype)
        return dq.to(dtype), fold_heads(dk, heads).to(dtype), fold_heads(dv, heads).to(dtype), None


def ok_recompute(*inputs):
    return Recompute.apply(*inputs, None)


def bad_long_prefix(q, k, v):
    """The prefix of the last document is one token too long."""
    return finish(*online(q, k, v, visible(q.shape[2], extra=1)), q.dtype)


def bad_tail_rescale(q, k, v):
    """The last key tile does not rescale the accumulator."""
    return finish(*online(q, k, v, visible(q.shape[2]), "tail_rescale"), q.dtype)


def bad_narrow_lse(*inputs):
    """The backward uses a 16-bit log-sum-exp. The fault qualifies on positive inputs."""
    return Recompute.apply(*inputs, "narrow_lse")


def bad_tail_lse_grad(*inputs):
    """The last query tile ignores the gradient of the log-sum-exp."""
    return Recompute.apply(*inputs, "tail_lse_grad")
