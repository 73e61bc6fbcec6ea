"""Differential attention: the difference of two causal softmax maps, then an RMS norm of each head."""

import torch
from attention_parts import (
    HIDDEN,
    flash,
    lags,
    merge_all,
    rms_norm,
    rms_norm_backward,
    softmax_statistics,
    tiles,
    widen,
    with_autograd,
    with_backward,
)

SCALE, EPS, OUTPUT_SCALE = 12**-0.5, 1e-5, 0.6


def reference(q, k, v, lam):
    """The plain formula, with the scores, the softmax and the norm in fp32. q and k hold the two maps first."""
    scores = (widen(q) @ widen(k).mT * SCALE).masked_fill(lags(v.shape[1], v) < 0, -torch.inf)
    first, second = scores.softmax(-1).to(v.dtype)
    mixed = (first - lam[:, None, None] * second) @ v
    return rms_norm(widen(mixed), EPS)[0].to(v.dtype) * OUTPUT_SCALE


def _two_calls(gpu, q, k, v, lam, gain=1.0):
    visible = lags(v.shape[1], v) >= 0
    first, second = (gpu.store(flash(gpu, q[i], k[i], v, visible, SCALE)[0]) for i in range(2))
    return rms_norm(gpu.store(first - lam[:, None, None] * second), EPS)[0] * OUTPUT_SCALE * gain


def _split_keys(gpu, q, k, v, lam, weigh_splits=True):
    visible = lags(v.shape[1], v) >= 0
    parts = [flash(gpu, q, k[:, :, keys], v[:, keys], visible[:, keys], SCALE) for keys in tiles(v.shape[1], 32)]
    parts = [(gpu.store(out), lse if weigh_splits else lse[:1].expand_as(lse)) for out, lse in parts]
    first, second = merge_all(parts)
    return rms_norm(first - lam[:, None, None] * second, EPS)[0] * OUTPUT_SCALE


def _one_product(gpu, q, k, v, lam, shared_peak=False, second_delta=True):
    lam = lam[:, None, None]
    scores = (gpu.dot(q, k.mT) * SCALE).masked_fill(lags(v.shape[1], v) < 0, HIDDEN)
    peak, mass = softmax_statistics(scores)
    if shared_peak:
        peak = peak.amax(0)
        mass = (scores - peak).exp().sum(-1, keepdim=True)
    p = (scores - peak).exp() / mass
    weights, spans = p[0] - lam * p[1], tiles(v.shape[1])
    normed, factor = rms_norm(gpu.store(sum(gpu.dot(weights[..., keys], v[:, keys]) for keys in spans)), EPS)

    def backward(g):
        g = gpu.store(rms_norm_backward(g * OUTPUT_SCALE, normed, factor))
        d_weights = gpu.dot(g, v.mT)
        delta = (p * d_weights).sum(-1, keepdim=True)
        ds = p * (d_weights - (delta if second_delta else delta[0]))
        ds = torch.stack([ds[0], -lam * ds[1]])
        dq = sum(gpu.dot(ds[..., keys], k[:, :, keys]) for keys in spans)
        return dq * SCALE, gpu.dot(ds.mT, q) * SCALE, gpu.dot(weights.mT, g), -delta[1].sum((1, 2))

    return normed * OUTPUT_SCALE, backward


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_two_calls(*inputs):
    """Two flash attention calls, whose outputs and their difference are stored in 16 bits."""
    return with_autograd(_two_calls, inputs)


def ok_split_keys(*inputs):
    """Both maps over splits of the keys, with 16-bit partial outputs merged by log-sum-exp."""
    return with_autograd(_split_keys, inputs)


def ok_one_product(*inputs):
    """The maps are subtracted before a single product with v, with an explicit backward."""
    return with_backward(_one_product, inputs)


def bad_shared_maximum(*inputs):
    """Both maps subtract one shared maximum, so the lower one underflows on large logits."""
    return with_backward(_one_product, inputs, shared_peak=True)


def bad_merge_reuses_first_lse(*inputs):
    """The second map's splits are merged with the first map's log-sum-exps."""
    return with_autograd(_split_keys, inputs, weigh_splits=False)


def bad_output_gain(*inputs):
    """The output is 2% too large."""
    return with_autograd(_two_calls, inputs, gain=1.02)


def bad_backward_shared_delta(*inputs):
    """The second softmax's backward subtracts the first one's row sums."""
    return with_backward(_one_product, inputs, second_delta=False)
