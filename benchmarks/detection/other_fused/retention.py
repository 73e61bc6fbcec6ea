"""RetNet's multi-scale retention, followed by a group norm of each head and a swish gate."""

import torch
import torch.nn.functional as F
from attention_parts import TILE, lags, rms_norm, rms_norm_backward, tiles, widen, with_autograd, with_backward

SCALE, EPS = 24**-0.5, 1e-5


def _gamma(like):
    return (1 - 2 ** (-4 - torch.arange(len(like), dtype=like.dtype, device=like.device)))[:, None, None]


def _decays(length, like):
    lag = lags(length, like)
    return _gamma(like) ** lag.clamp(min=0) * (lag >= 0)


def reference(q, k, v, gate, weight):
    """The parallel form, with the norm in fp32."""
    retained = ((q * SCALE) @ k.mT * _decays(q.shape[1], widen(q)).to(q.dtype)) @ v
    normed = F.layer_norm(widen(retained), v.shape[-1:], eps=EPS).to(q.dtype)
    return F.silu(gate) * normed * weight[:, None]


def _group_norm(x, padding=0):
    mean = x.mean(-1, keepdim=True)
    return rms_norm(x - mean, EPS + padding * mean.square() / x.shape[-1])


def _chunkwise(gpu, q, k, v, gate, weight, first_power=1, scale=SCALE, padding=0):
    q, gamma = gpu.store(q * scale), _gamma(q)
    state = q.new_zeros(len(q), k.shape[-1], v.shape[-1])
    rows = []
    for chunk in tiles(q.shape[1]):
        size = chunk.stop - chunk.start
        decays = _decays(size, q)
        inside = gpu.dot(gpu.dot(q[:, chunk], k[:, chunk].mT) * decays, v[:, chunk])
        rows.append(inside + gpu.dot(q[:, chunk], state) * decays[..., :1] * gamma**first_power)
        state = state * gamma**size + gpu.dot(k[:, chunk].mT * decays[:, -1:], v[:, chunk])
    return F.silu(gate) * _group_norm(gpu.store(torch.cat(rows, 1)), padding)[0] * weight[:, None]


def _recurrent(gpu, q, k, v, gate, weight):
    gamma = _gamma(q)
    retained = 0
    for features in tiles(k.shape[-1]):
        state, rows = 0, []
        for t in tiles(q.shape[1], 1):
            state = state * gamma + k[:, t, features].mT * v[:, t]
            rows.append(q[:, t, features] @ state)
        retained = retained + torch.cat(rows, 1) * SCALE
    return F.silu(gate) * gpu.store(_group_norm(gpu.store(retained))[0] * weight[:, None])


def _parallel(gpu, q, k, v, gate, weight, weight_tail=True):
    length = q.shape[1]
    q, decays = gpu.store(q * SCALE), _decays(length, q)
    pairs = [(rows, keys) for rows in tiles(length) for keys in tiles(rows.stop)]

    def scores(rows, keys):
        return gpu.dot(q[:, rows], k[:, keys].mT) * decays[:, rows, keys]

    retained = torch.zeros_like(v)
    for rows, keys in pairs:
        retained[:, rows] += gpu.dot(scores(rows, keys), v[:, keys])
    normed, factor = _group_norm(gpu.store(retained))

    def backward(g):
        d_gate = g * normed * weight[:, None] * gate.sigmoid() * (1 + gate * (-gate).sigmoid())
        g = g * F.silu(gate)
        d_weight = (g * normed)[:, : length if weight_tail else length // TILE * TILE].sum(1)
        g = rms_norm_backward(g * weight[:, None], normed, factor)
        g = gpu.store(g - g.mean(-1, keepdim=True))
        dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
        for rows, keys in pairs:
            ds = gpu.dot(g[:, rows], v[:, keys].mT) * decays[:, rows, keys]
            dq[:, rows] += gpu.dot(ds, k[:, keys])
            dk[:, keys] += gpu.dot(ds.mT, q[:, rows])
            dv[:, keys] += gpu.dot(scores(rows, keys).mT, g[:, rows])
        return dq * SCALE, dk, dv, d_gate, d_weight

    return F.silu(gate) * normed * weight[:, None], backward


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_chunkwise(*inputs):
    """Products inside each chunk and a decayed state between chunks, stored in 16 bits before the norm."""
    return with_autograd(_chunkwise, inputs)


def ok_recurrent(*inputs):
    """One token at a time for each block of key features, with the norm and the gate as kernels of their own."""
    return with_autograd(_recurrent, inputs)


def ok_parallel(*inputs):
    """The parallel form in causal tiles, with an explicit backward."""
    return with_backward(_parallel, inputs)


def bad_state_decay_off_by_one(*inputs):
    """Queries read the earlier chunks' state with one decay too few, which shows most on small inputs."""
    return with_autograd(_chunkwise, inputs, first_power=0)


def bad_missing_scale(*inputs):
    """The queries are not scaled, which the norm hides except on small inputs, such as randn times 0.03."""
    return with_autograd(_chunkwise, inputs, scale=1.0)


def bad_variance_counts_padding(*inputs):
    """The 12 padding lanes add the squared mean to the variance, which shows most on positive inputs."""
    return with_autograd(_chunkwise, inputs, padding=12)


def bad_backward_weight_tail(*inputs):
    """The gradient of the norm's weight leaves out the last, partial tile of rows."""
    return with_backward(_parallel, inputs, weight_tail=False)
