"""Sliding-window attention with ALiBi and a learned sink logit for each head."""

import torch
from fused_tools import distance, in_fp32, kernel, online_softmax, softmax_gradients, staged, tiles

SCALE, WINDOW = 0.25, 24


def _scores(q, k, window=WINDOW):
    back = distance(q)
    slopes = torch.exp2(-2.0 * torch.arange(1, len(q) + 1, device=q.device)).to(q.dtype)
    s = q @ k.mT * SCALE - slopes[:, None, None] * back
    return s.masked_fill((back < 0) | (back >= window), -torch.inf)


def reference(q, k, v, sinks):
    """The sink is one more column of the softmax, with no value."""
    s = torch.cat([_scores(q, k), sinks[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return torch.softmax(s, -1)[..., :-1] @ v


def _flash(*inputs, window=WINDOW, gain=1.0, sink_in_lse=True, sink_rows=None):
    def body(low, q, k, v, sinks):
        s, sink = _scores(q, k, window), sinks[:, None, None]
        out, keys_lse = online_softmax(low, s, v)
        lse = torch.logaddexp(keys_lse, sink)
        out = out * torch.exp(keys_lse - lse)

        def backward(g):
            ds, dv = softmax_gradients(low, g, out, s, lse if sink_in_lse else keys_lse, v)
            dsinks = -(torch.exp(sink - lse) * g * low(out))[:, :sink_rows].sum((1, 2))
            return low(ds) @ k * SCALE, low(ds).mT @ q * SCALE, dv, dsinks

        return out * gain, backward

    return kernel(body, *inputs)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_flash(*inputs):
    """Online softmax with the sink applied in the epilogue, and a recomputing backward."""
    return _flash(*inputs)


def ok_split_keys(*inputs):
    """Each range of keys stores a 16-bit partial result; a second kernel merges them and the sink."""

    def body(low, q, k, v, sinks):
        s, splits = _scores(q, k).clamp_min(-1e4), tiles(k.shape[1], 32)
        parts = torch.stack([low(low(s[..., t].softmax(-1)) @ v[:, t]) for t in splits])
        sums = [s[..., t].logsumexp(-1) for t in splits]
        shares = torch.stack([*sums, sinks[:, None].expand_as(sums[0])]).softmax(0)
        return (shares[:-1, ..., None] * parts).sum(0)

    return staged(body, *inputs)


def bad_window_off_by_one(*inputs):
    """The window holds one key too many."""
    return _flash(*inputs, window=WINDOW + 1)


def bad_output_gain(*inputs):
    """The output is 2.5% too small."""
    return _flash(*inputs, gain=0.975)


def bad_backward_lse_without_sink(*inputs):
    """The log-sum saved for the backward lacks the sink."""
    return _flash(*inputs, sink_in_lse=False)


def bad_backward_sink_last_tile(*inputs):
    """The sinks' gradient misses the last tile of queries."""
    return _flash(*inputs, sink_rows=48)
