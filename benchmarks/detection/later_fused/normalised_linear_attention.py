"""Causal linear attention with elu + 1 features and a running denominator."""

import torch
import torch.nn.functional as F
from sequence_parts import causal, outer, rounded, spans, split_mma, wide

EPS = 1e-6


def reference(q, k, v):
    dtype = q.dtype
    q = F.elu(wide(q)) + 1
    k = F.elu(wide(k)) + 1
    v = wide(v)
    state = 0
    key_sum = 0
    rows = []
    for t in range(q.shape[2]):
        state = state + outer(k[:, :, t], v[:, :, t])
        key_sum = key_sum + k[:, :, t]
        top = (q[:, :, t, :, None] * state).sum(-2)
        rows.append(top / ((q[:, :, t] * key_sum).sum(-1, keepdim=True) + EPS))
    return torch.stack(rows, 2).to(dtype)


def ok_torch(*inputs):
    return reference(*inputs)


def feature(x):
    x = wide(x)
    return torch.where(x > 0, x + 1, x.clamp(max=0).exp())


def chunked(q, k, v, fault=None):
    """The matmuls are split because the query gradient cancels."""
    dtype = q.dtype
    q = feature(q)
    k = feature(k)
    v = wide(v)
    state = q.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1])
    key_sum = torch.zeros_like(k[:, :, :1])
    rows = []
    for part in spans(q.shape[2], 16):
        qc, kc, vc = q[:, :, part], k[:, :, part], v[:, :, part]
        scores = split_mma(qc, kc.mT, dtype) * causal(qc.shape[2])
        top = split_mma(scores, vc, dtype) + split_mma(qc, state, dtype)
        bottom = scores.sum(-1, keepdim=True) + (qc * key_sum).sum(-1, keepdim=True)
        rows.append(top / (bottom + EPS))
        state = state + split_mma(kc.mT, vc, dtype)
        counted = kc[:, :, :-1] if fault == "edge_key" else kc
        key_sum = key_sum + counted.sum(2, keepdim=True)
    return torch.cat(rows, 2).to(dtype)


def ok_chunked(*inputs):
    return chunked(*inputs)


def ok_quadratic(q, k, v):
    """Sweep key tiles. A column of ones beside v yields the denominator."""
    dtype = q.dtype
    q, k = feature(q), feature(k)
    v = F.pad(wide(v), (0, 1), value=1.0)
    mask = causal(q.shape[2])
    total = torch.zeros_like(v)
    for part in spans(q.shape[2], 32):
        scores = split_mma(q, k[:, :, part].mT, dtype) * mask[:, part]
        total = total + split_mma(scores, v[:, :, part], dtype)
    return (total[..., :-1] / (total[..., -1:] + EPS)).to(dtype)


def suffix_sum(x):
    return x.flip(2).cumsum(2).flip(2)


def running_sum(x, dtype, narrow):
    if not narrow:
        return x.cumsum(2)
    total = 0
    rows = []
    for row in x.unbind(2):
        total = rounded(total + row, dtype)
        rows.append(total)
    return torch.stack(rows, 2)


class PrefixSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, fault):
        fq, fk = feature(q), feature(k)
        state = running_sum(outer(fk, wide(v)), q.dtype, fault == "narrow_sums")
        key_sum = running_sum(fk, q.dtype, fault == "narrow_sums")
        bottom = (fq * key_sum).sum(-1, keepdim=True) + EPS
        out = (fq[..., None] * state).sum(-2) / bottom
        ctx.save_for_backward(q, k, v, state, key_sum, bottom, out)
        ctx.fault = fault
        return out.to(q.dtype)

    @staticmethod
    def backward(ctx, grad):
        q, k, v, state, key_sum, bottom, out = map(wide, ctx.saved_tensors)
        fq, fk = feature(q), feature(k)
        dtop = grad.float() / bottom
        dbottom = -(dtop * out).sum(-1, keepdim=True)
        dq = (state * dtop[..., None, :]).sum(-1) + dbottom * key_sum
        dstate = suffix_sum(outer(fq, dtop))
        dsum = suffix_sum(dbottom * fq)
        if ctx.fault == "exclusive_sum":
            dsum = dsum - dbottom * fq
        dk = (dstate * v[..., None, :]).sum(-1) + dsum
        dv = (dstate * fk[..., None]).sum(-2)
        dq = dq * fq.clamp(max=1)
        dk = dk * fk.clamp(max=1)
        return dq.to(grad.dtype), dk.to(grad.dtype), dv.to(grad.dtype), None


def ok_prefix_sums(*inputs):
    return PrefixSums.apply(*inputs, None)


def bad_edge_key(*inputs):
    """The carried denominator misses the last key of each chunk."""
    return chunked(*inputs, fault="edge_key")


def bad_narrow_sums(*inputs):
    """Both running sums are held in 16 bits."""
    return PrefixSums.apply(*inputs, "narrow_sums")


def bad_exclusive_sum(*inputs):
    """The key gradient misses the denominator of the key's own position."""
    return PrefixSums.apply(*inputs, "exclusive_sum")


def bad_dropped_last_value(q, k, v):
    """The last value row loads as zero."""
    return chunked(q, k, F.pad(v[:, :, :-1], (0, 0, 0, 1)))
