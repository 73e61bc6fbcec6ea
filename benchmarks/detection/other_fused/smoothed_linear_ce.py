"""A language model's head and its mean cross entropy, with label smoothing, a z-loss and ignored tokens."""

import torch
import torch.nn.functional as F
from tile_parts import iota, merge_stats, padded, pick, softmax_stats, tiles, with_autograd, with_backward

SMOOTHING, Z_WEIGHT, IGNORE, SCALE = 0.1, 0.02, -100, 40**-0.5


def reference(x, w, targets):
    """Logits in the model's dtype, and the loss in fp32."""
    logits = (F.linear(x, w) * SCALE).float()
    live = targets != IGNORE
    loss = F.cross_entropy(logits, targets, ignore_index=IGNORE, label_smoothing=SMOOTHING)
    z_loss = (logits.logsumexp(-1).square() * live).sum() / live.sum()
    return (loss + Z_WEIGHT * z_loss).to(x.dtype)


def _token_loss(peak, mass, picked, mean):
    smoothed = (1 - SMOOTHING) * (peak - picked) + SMOOTHING * (peak - mean)
    return smoothed + mass.log() + Z_WEIGHT * (peak + mass.log()).square()


def _token_chunks(store, x, w, targets, z_gradient=True, mean_of_means=False):
    live = targets != IGNORE
    spans = tiles(len(x))
    loss, dx, dw = 0, torch.empty_like(x), torch.zeros_like(w)
    for span in spans:
        count = live[span].sum().clamp(min=1) * len(spans) if mean_of_means else live.sum()
        logits = store(x[span] @ w.T * SCALE)
        target = targets[span].clamp(min=0)
        peak, mass = softmax_stats(logits)
        loss = loss + (_token_loss(peak, mass, pick(logits, target), logits.mean(-1)) * live[span]).sum() / count
        p = logits.softmax(-1)
        if z_gradient:
            p = p * (1 + 2 * Z_WEIGHT * (peak + mass.log()))[:, None]
        wanted = (1 - SMOOTHING) * F.one_hot(target, len(w)).to(x.dtype) + SMOOTHING / len(w)
        d_logits = store((p - wanted) * live[span, None])
        dx[span] = store(d_logits @ w * SCALE / count)
        dw += d_logits.T @ x[span] * SCALE / count
    return loss, lambda g: (g * dx, g * dw, None)


def _vocabulary_tiles(store, x, w, targets, padded_smoothing=False):
    live = targets != IGNORE
    classes = padded(len(w), 32) if padded_smoothing else len(w)
    stats, picked, total = None, 0, 0
    for span in tiles(len(w), 32):
        logits = x @ w[span].T * SCALE
        stats = merge_stats(stats, softmax_stats(logits))
        picked = picked + torch.where(iota(len(w), x)[span] == targets[:, None], logits, 0).sum(-1)
        total = total + logits.sum(-1)
    peak, mass = stats

    def backward(g):
        dx, dw = torch.zeros_like(x), torch.empty_like(w)
        boost = (1 + 2 * Z_WEIGHT * (peak + mass.log())) / mass
        for span in tiles(len(w), 32):
            p = (x @ w[span].T * SCALE - peak[:, None]).exp() * boost[:, None] - SMOOTHING / classes
            hit = iota(len(w), x)[span] == targets[:, None]
            d_logits = store(torch.where(hit, p - (1 - SMOOTHING), p) * live[:, None])
            dx += d_logits @ w[span]
            dw[span] = d_logits.T @ x
        return dx * (g * SCALE / live.sum()), dw * (g * SCALE / live.sum()), None

    return (_token_loss(peak, mass, picked, total / classes) * live).sum() / live.sum(), backward


def _compacted_shards(store, x, w, targets, subtract_peak=True):
    live = targets != IGNORE
    rows, targets = x[live], targets[live]
    shards = [store(rows @ shard.T * SCALE) for shard in w.chunk(3)]
    peak = torch.stack([shard.detach().amax(-1) for shard in shards]).amax(0)
    if not subtract_peak:
        peak = torch.zeros_like(peak)
    mass = sum((shard - peak[:, None]).exp().sum(-1) for shard in shards)
    mean = sum(shard.sum(-1) for shard in shards) / len(w)
    return _token_loss(peak, mass, pick(torch.cat(shards, -1), targets), mean).mean()


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_token_chunks(*inputs):
    """Chunks of tokens with 16-bit logits, whose gradients are computed during the forward."""
    return with_backward(_token_chunks, inputs)


def ok_vocabulary_tiles(*inputs):
    """An online softmax over tiles of the vocabulary, whose logits are recomputed in the backward."""
    return with_backward(_vocabulary_tiles, inputs)


def ok_compacted_shards(*inputs):
    """Ignored tokens are removed first, and three shards of the vocabulary reduce a maximum and then their sums."""
    return with_autograd(_compacted_shards, inputs)


def bad_mean_of_chunk_means(*inputs):
    """Each chunk is divided by its own count of live tokens, and the chunks are averaged."""
    return with_backward(_token_chunks, inputs, mean_of_means=True)


def bad_padded_smoothing(*inputs):
    """Smoothing divides by the padded size of the vocabulary, which shows most on positive inputs."""
    return with_backward(_vocabulary_tiles, inputs, padded_smoothing=True)


def bad_no_maximum(*inputs):
    """No maximum is subtracted, so large logits (x scaled by 100) overflow the exponential."""
    return with_autograd(_compacted_shards, inputs, subtract_peak=False)


def bad_backward_z_term(*inputs):
    """The gradient lacks the term of the z-loss."""
    return with_backward(_token_chunks, inputs, z_gradient=False)
