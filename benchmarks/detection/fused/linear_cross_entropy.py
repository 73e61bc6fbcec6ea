"""A linear head and each token's cross entropy, with label smoothing and a z-loss."""

import torch
from fused_tools import in_fp32, kernel, staged, tiles

SCALE, SMOOTHING, Z_LOSS = 32**-0.5, 0.1, 0.01


def _loss(lse, picked, mean):
    return lse - (1 - SMOOTHING) * picked - SMOOTHING * mean + Z_LOSS * lse * lse


def _from_logits(logits, target):
    return _loss(logits.logsumexp(-1), logits.gather(1, target[:, None])[:, 0], logits.mean(-1))


def reference(x, w, target):
    """The plain formula."""
    return _from_logits(x @ w.T * SCALE, target)


def _streamed(*inputs, words=None, rescale=True, z_factor=2, tokens=None):
    def body(low, x, w, target):
        top, total = torch.full_like(x[:, 0], -torch.inf), 0
        for t in tiles(words or len(w), 32):
            logits = x @ w[t].T * SCALE
            new = torch.maximum(top, logits.amax(-1))
            total = total * (torch.exp(top - new) if rescale else 1) + torch.exp(logits - new[:, None]).sum(-1)
            top = new
        lse = top + total.log()

        def backward(g):
            d = torch.exp(x @ w.T * SCALE - lse[:, None]) * (1 + z_factor * Z_LOSS * lse[:, None])
            d[torch.arange(len(x)), target] -= 1 - SMOOTHING
            d = low((d - SMOOTHING / len(w)) * g[:, None])
            return d @ w * SCALE, d[:tokens].T @ x[:tokens] * SCALE, None

        return _loss(lse, (x * w[target]).sum(-1) * SCALE, x @ w.mean(0) * SCALE), backward

    return kernel(body, *inputs)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_streamed(*inputs):
    """An online log-sum over tiles of the vocabulary; the backward recomputes the logits."""
    return _streamed(*inputs)


def ok_token_chunks(*inputs):
    """Chunks of tokens, whose logits and their gradients are stored in 16 bits."""

    def body(low, x, w, target):
        return torch.cat([_from_logits(low(x[t] @ w.T * SCALE), target[t]) for t in tiles(len(x))])

    return staged(body, *inputs)


def bad_last_vocabulary_tile(*inputs):
    """The log-sum misses the last, short tile of the vocabulary."""
    return _streamed(*inputs, words=192)


def bad_missed_rescale(*inputs):
    """The running sum is not rescaled when the maximum grows."""
    return _streamed(*inputs, rescale=False)


def bad_backward_no_z_loss(*inputs):
    """The backward leaves out the z-loss."""
    return _streamed(*inputs, z_factor=0)


def bad_backward_last_token(*inputs):
    """The gradient of w misses the last token."""
    return _streamed(*inputs, tokens=-1)
