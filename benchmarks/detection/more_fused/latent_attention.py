"""Causal multi-latent attention: keys and values come from one latent, and the heads share a positional key."""

import math

import torch
from kernel_parts import BLOCK, lag, positions, streamed_attention, with_autograd, with_backward

HEAD, POSITIONAL, RANK = 16, 8, 24
SCALE = (HEAD + POSITIONAL) ** -0.5
UP_SCALE = RANK**-0.5


def reference(q, q_pos, latent, k_pos, w_k, w_v):
    """Expand the latent to every head's keys and values, then attend."""
    heads, length, _ = q.shape
    k = torch.einsum("tr,hrd->htd", latent, w_k) * UP_SCALE
    v = torch.einsum("tr,hrd->htd", latent, w_v) * UP_SCALE
    queries = torch.cat([q, q_pos], dim=-1)
    keys = torch.cat([k, k_pos.expand(heads, -1, -1)], dim=-1)
    scores = torch.matmul(queries, keys.transpose(1, 2)) * SCALE
    visible = torch.ones(length, length, dtype=torch.bool, device=q.device).tril()
    scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    return torch.matmul(torch.softmax(scores, dim=-1), v)


def _scores(content, q_pos, k_pos, scale=SCALE, leak=False):
    length = len(k_pos)
    hidden = lag(length, k_pos) < 0
    if leak:
        starts_block = positions(length, k_pos) % BLOCK == 0
        hidden = hidden & ~(starts_block & (lag(length, k_pos) == -1))
    return ((content + q_pos @ k_pos.T) * scale).masked_fill(hidden, -math.inf)


def _absorbed(store, q, q_pos, latent, k_pos, w_k, w_v, scale=SCALE):
    q_latent = store(q @ w_k.mT * UP_SCALE)
    mixed, _ = streamed_attention(store, _scores(q_latent @ latent.T, q_pos, k_pos, scale), latent)
    return store(mixed) @ w_v * UP_SCALE


def _expanded(store, q, q_pos, latent, k_pos, w_k, w_v, leak=False, sharing_heads=None):
    def expand():
        k = store(latent @ w_k * UP_SCALE)
        v = store(latent @ w_v * UP_SCALE)
        return k, v, _scores(q @ k.mT, q_pos, k_pos, leak=leak)

    _, v, scores = expand()
    out, lse = streamed_attention(store, scores, v)

    def backward(g):
        k, v, scores = expand()
        p = (scores - lse).exp()
        delta = (g * store(out)).sum(-1, keepdim=True)
        ds = store(p * (g @ v.mT - delta) * SCALE)
        dk = store(ds.mT @ q) * UP_SCALE
        dv = store(store(p).mT @ g) * UP_SCALE
        d_latent = (dk @ w_k.mT + dv @ w_v.mT).sum(0)
        dk_pos = (ds.mT @ q_pos)[:sharing_heads].sum(0)
        return ds @ k, ds @ k_pos, d_latent, dk_pos, latent.T @ dk, latent.T @ dv

    return out, backward


def _by_head(store, q, q_pos, latent, k_pos, w_k, w_v, cache=lambda latent: latent):
    latent = cache(latent)
    outputs = []
    for head in range(len(q)):
        k, v = store(latent @ torch.cat([w_k[head], w_v[head]], 1) * UP_SCALE).chunk(2, 1)
        scores = _scores(q[head] @ k.T, q_pos[head], k_pos)
        outputs.append(store(scores.softmax(-1)) @ v)
    return torch.stack(outputs)


def _through_fp8(latent):
    rounded = latent.detach().clamp(-448, 448).to(torch.float8_e4m3fn).to(latent.dtype)
    return latent + (rounded - latent.detach())


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_absorbed(*inputs):
    """The up-projections move to the queries and the output, so attention runs on the latent itself."""
    return with_autograd(_absorbed, inputs)


def ok_recomputed(*inputs):
    """Flash attention on expanded keys and values, which the backward expands again."""
    return with_backward(_expanded, inputs)


def ok_by_head(*inputs):
    """One head at a time, with one joint up-projection and a full fp32 softmax."""
    return with_autograd(_by_head, inputs)


def bad_absorbed_scale(*inputs):
    """The softmax scale comes from the width of the absorbed query."""
    return with_autograd(_absorbed, inputs, scale=(RANK + POSITIONAL) ** -0.5)


def bad_mask_at_block_edge(*inputs):
    """The last query of each block sees the first key of the next."""
    return with_backward(_expanded, inputs, leak=True)


def bad_fp8_latent(*inputs):
    """The latent is read back from an 8-bit cache."""
    return with_autograd(_by_head, inputs, cache=_through_fp8)


def bad_backward_shared_key(*inputs):
    """The gradient of the shared positional key misses the last head."""
    return with_backward(_expanded, inputs, sharing_heads=-1)
