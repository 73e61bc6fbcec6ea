"""Causal sliding-window attention with grouped heads and an RMS norm of the queries and the keys."""

import torch
from attention_parts import (
    HIDDEN,
    TILE,
    flash,
    flash_backward,
    lags,
    rms_norm,
    rms_norm_backward,
    softmax_statistics,
    tiles,
    widen,
    with_autograd,
    with_backward,
)

SCALE, EPS = 24**-0.5, 1e-6
WINDOW, GROUP = 19, 2


def _visible(q):
    lag = lags(q.shape[1], q)
    return (lag >= 0) & (lag < WINDOW)


def reference(q, k, v, q_weight, k_weight):
    """The masked formula, with the norms, the scores and the softmax in fp32."""
    q = (rms_norm(widen(q), EPS)[0] * q_weight).to(v.dtype)
    k = (rms_norm(widen(k), EPS)[0] * k_weight).to(v.dtype)
    scores = widen(q) @ widen(k).repeat_interleave(GROUP, 0).mT * SCALE
    return scores.masked_fill(~_visible(q), -torch.inf).softmax(-1).to(v.dtype) @ v.repeat_interleave(GROUP, 0)


def _flash(gpu, q, k, v, q_weight, k_weight, skipped_lag=0, weight_gain=1.0):
    (q_normed, q_factor), (k_normed, k_factor) = rms_norm(q, EPS), rms_norm(k, EPS)
    q = gpu.store(q_normed * q_weight)
    k, v = gpu.store(k_normed * k_weight).repeat_interleave(GROUP, 0), v.repeat_interleave(GROUP, 0)
    visible = _visible(q)
    firsts = [(rows, max(rows.start - WINDOW + 1 + skipped_lag, 0)) for rows in tiles(q.shape[1])]
    spans = [(rows, slice(first // TILE * TILE, rows.stop)) for rows, first in firsts]
    out, lse = torch.empty_like(q), torch.empty_like(q_factor)
    for rows, keys in spans:
        out[:, rows], lse[:, rows] = flash(gpu, q[:, rows], k[:, keys], v[:, keys], visible[rows, keys], SCALE)

    def backward(g):
        delta = (g * out).sum(-1, keepdim=True)
        dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
        for rows, keys in spans:
            operands = g[:, rows], q[:, rows], k[:, keys], v[:, keys], visible[rows, keys]
            dq[:, rows], dk_part, dv_part = flash_backward(gpu, *operands, SCALE, lse[:, rows], delta[:, rows])
            dk[:, keys] += dk_part
            dv[:, keys] += dv_part
        dk, dv = (x.unflatten(0, (-1, GROUP)).sum(1) for x in (dk, dv))
        return (
            rms_norm_backward(dq * q_weight, q_normed, q_factor),
            rms_norm_backward(dk * k_weight, k_normed, k_factor),
            dv,
            (dq * q_normed).sum((0, 1)),
            (dk * k_normed).sum((0, 1)) * weight_gain,
        )

    return out, backward


def _packed_band(gpu, q, k, v, q_weight, k_weight, eps=EPS):
    visible = _visible(q)
    q = (rms_norm(q, eps)[0] * q_weight).unflatten(0, (-1, GROUP))
    k = rms_norm(k, eps)[0] * k_weight
    out = []
    for rows in tiles(k.shape[1], TILE // GROUP):
        band = slice(max(rows.start - WINDOW + 1, 0), rows.stop)
        scores = gpu.dot(q[:, :, rows].flatten(1, 2), k[:, band].mT) * SCALE
        p = scores.masked_fill(~visible[rows, band].repeat(GROUP, 1), -torch.inf).softmax(-1)
        out.append(gpu.dot(p, v[:, band]).unflatten(1, (GROUP, -1)))
    return torch.cat(out, 2).flatten(0, 1)


def _two_pass(gpu, q, k, v, q_weight, k_weight, mask_keys_edge=True):
    visible = _visible(q)
    if not mask_keys_edge:
        at_edge = torch.arange(q.shape[1], device=q.device) % TILE == TILE - 1
        visible = visible | ((lags(q.shape[1], q) == WINDOW) & at_edge)
    q = (rms_norm(q, EPS)[0] * q_weight).unflatten(0, (-1, GROUP))
    k = (rms_norm(k, EPS)[0] * k_weight)[:, None]
    scores = (gpu.dot(q, k.mT) * SCALE).masked_fill(~visible, HIDDEN)
    peak, mass = softmax_statistics(scores)
    parts = [gpu.dot((scores[..., keys] - peak).exp() / mass, v[:, None, keys]) for keys in tiles(v.shape[1])]
    return sum(parts).flatten(0, 1)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_flash(*inputs):
    """An online softmax over only the key tiles that the window touches, with an explicit backward."""
    return with_backward(_flash, inputs)


def ok_packed_band(*inputs):
    """A group's heads share one tile of rows, whose whole band of keys gets a single softmax."""
    return with_autograd(_packed_band, inputs)


def ok_two_pass(*inputs):
    """One pass for the softmax's statistics, and another for the normalised products."""
    return with_autograd(_two_pass, inputs)


def bad_first_tile_skipped(*inputs):
    """The first key tile is chosen for the tile's last row, so its first rows lose their oldest keys."""
    return with_backward(_flash, inputs, skipped_lag=TILE - 1)


def bad_window_leaks_at_tile_edge(*inputs):
    """The last key of each tile stays visible for one step too long."""
    return with_autograd(_two_pass, inputs, mask_keys_edge=False)


def bad_norm_eps(*inputs):
    """The norms use an epsilon of 1e-5 in place of 1e-6, which shows on tiny inputs and all-zero rows."""
    return with_autograd(_packed_band, inputs, eps=1e-5)


def bad_backward_key_weight_gain(*inputs):
    """The gradient of the key norm's weight is 2% too large."""
    return with_backward(_flash, inputs, weight_gain=1.02)
