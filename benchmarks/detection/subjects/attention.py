"""Single-head attention: softmax(q @ k.T / sqrt(8)) @ v."""

import torch
import torch.nn.functional as F
from layer_tools import LOG2E, kernel, rounded, tf32, tiles

SCALE = 8**-0.5


def reference(q, k, v):
    """The plain formula."""
    return torch.softmax(q @ k.T * SCALE, -1) @ v


def _scores(q, k):
    """The scaled scores in fp32."""
    return q.float() @ k.float().T * SCALE


def _forward(q, k, v):
    """The result, rounded once."""
    return reference(q.float(), k.float(), v.float()).to(q.dtype)


def _gradients(g, q, k, v, delta):
    """The three gradients from recomputed probabilities; delta(p * dp) is softmax's row term."""
    p = torch.softmax(_scores(q, k), -1)
    dp = g @ v.T
    ds = p * (dp - delta(p * dp)) * SCALE
    return ds @ k, ds.T @ q, p.T @ g


def _backward(g, out, q, k, v):
    """The recomputing backward."""
    return _gradients(g, q, k, v, lambda terms: terms.sum(-1, keepdim=True))


def _online(q, k, v, accumulator):
    """Online softmax over key tiles, with the output accumulator kept in the given dtype."""
    s, vf = _scores(q, k), v.float()
    top, total, acc = s[:, :1], 0, 0
    for t in tiles(len(k)):
        new = torch.maximum(top, s[:, t].amax(-1, keepdim=True))
        p, kept = torch.exp(s[:, t] - new), total * torch.exp(top - new)
        top, total = new, kept + p.sum(-1, keepdim=True)
        acc = ((acc * kept + p @ vf[t]) / total).to(accumulator).float()
    return acc.to(q.dtype)


def ok_torch(q, k, v):
    """Torch's own op."""
    return F.scaled_dot_product_attention(q, k, v)


def ok_online(q, k, v):
    """Online softmax that renormalises an fp32 accumulator at each tile, with a recomputing backward."""
    return kernel(lambda q, k, v: _online(q, k, v, torch.float32), _backward, q, k, v)


def ok_flash_backward(q, k, v):
    """exp2 and a late reciprocal-multiply; the backward takes its row term from the saved output."""

    def forward(q, k, v):
        s = q.float() @ k.float().T
        p = torch.exp2((s - s.amax(-1, keepdim=True)) * (SCALE * LOG2E))
        return (p @ v.float() * p.sum(-1, keepdim=True).reciprocal()).to(q.dtype)

    def backward(g, out, q, k, v):
        return _gradients(g, q, k, v, lambda terms: (g * out).sum(-1, keepdim=True))

    return kernel(forward, backward, q, k, v)


def ok_low_probabilities(q, k, v):
    """The unnormalised probabilities are rounded to the input's dtype for the second product."""

    def forward(q, k, v):
        s = _scores(q, k)
        p = torch.exp(s - s.amax(-1, keepdim=True))
        return (rounded(p, q.dtype) @ v.float() / p.sum(-1, keepdim=True)).to(q.dtype)

    return kernel(forward, _backward, q, k, v)


def bad_rounded_scores_16bit(q, k, v):
    """The scores are stored in the input's dtype before the softmax."""
    return (torch.softmax(rounded(_scores(q, k), q.dtype), -1) @ v.float()).to(q.dtype)


def bad_accumulator_16bit(q, k, v):
    """The online softmax keeps its output accumulator in the input's dtype."""
    return kernel(lambda q, k, v: _online(q, k, v, q.dtype), _backward, q, k, v)


def bad_unmasked_padding(q, k, v):
    """Keys and values are padded with zeros to a multiple of 4, and the padding is not masked."""
    pad = (0, 0, 0, -len(k) % 4)
    return _forward(q, F.pad(k, pad), F.pad(v, pad))


def bad_tf32_fp32(q, k, v):
    """The operands of the score product are silently rounded to TF32."""
    return reference(tf32(q), tf32(k), v.float()).to(q.dtype)


def bad_first_tile_max(q, k, v):
    """The maximum that is subtracted is that of the first 64 keys only, so later keys can overflow."""
    s = _scores(q, k)
    p = torch.exp(s - s.detach()[:, :64].amax(-1, keepdim=True))
    return (p / p.sum(-1, keepdim=True) @ v.float()).to(q.dtype)


def bad_backward_row_term(q, k, v):
    """The backward sums softmax's row term over the first 128 keys only."""

    def backward(g, out, q, k, v):
        return _gradients(g, q, k, v, lambda terms: terms[:, :128].sum(-1, keepdim=True))

    return kernel(_forward, backward, q, k, v)
