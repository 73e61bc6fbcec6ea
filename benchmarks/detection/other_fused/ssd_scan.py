"""Mamba-2's state space dual: a scalar decay for each head, B and C shared by the heads, and a skip term."""

import torch
import torch.nn.functional as F
from attention_parts import lags, tiles, widen, with_autograd, with_backward

THRESHOLD = 40


def _decays(log_decay):
    """The decay from each column's step to each row's, and zero above the diagonal."""
    lag = lags(log_decay.shape[-1], log_decay)
    return (log_decay[..., None] * (lag > 0)).cumsum(-2).exp() * (lag >= 0)


def reference(x, dt, rate, b, c, skip):
    """The masked quadratic form, with the steps and the decays in fp32."""
    step = F.softplus(widen(dt), threshold=THRESHOLD)
    decays = _decays(-widen(rate)[:, None] * step).to(x.dtype)
    return (c @ b.T * decays) @ (x * step.to(x.dtype)[..., None]) + skip[:, None, None] * x


def _chunk_scan(gpu, x, dt, rate, b, c, skip, naive_softplus=False, decay_carry=True):
    step = dt.exp().log1p() if naive_softplus else F.softplus(dt, threshold=THRESHOLD)
    log_decay = -rate[:, None] * step
    state = x.new_zeros(len(x), b.shape[-1], x.shape[-1])
    rows = []
    for chunk in tiles(x.shape[1]):
        decays = _decays(log_decay[:, chunk])
        from_start = log_decay[:, chunk].cumsum(-1).exp()[..., None]
        fed = gpu.store(x[:, chunk] * step[:, chunk, None])
        inside = gpu.dot(gpu.store(gpu.dot(c[chunk], b[chunk].T)) * decays, fed)
        rows.append(inside + gpu.dot(c[chunk], gpu.store(state)) * from_start)
        carried = state * from_start[:, -1:] if decay_carry else state * decays[:, -1:, :1]
        state = carried + gpu.dot(b[chunk].T * decays[:, -1:], fed)
    return torch.cat(rows, 1) + skip[:, None, None] * x


def _dual_tiles(gpu, x, dt, rate, b, c, skip):
    step = F.softplus(dt, threshold=THRESHOLD)
    decays = _decays(-rate[:, None] * step)
    fed = gpu.store(x * step[..., None])
    rows = []
    for queries in tiles(x.shape[1], 32):
        total = skip[:, None, None] * x[:, queries]
        for keys in tiles(queries.stop):
            total = total + gpu.dot(gpu.dot(c[queries], b[keys].T) * decays[:, queries, keys], fed[:, keys])
        rows.append(total)
    return torch.cat(rows, 1)


def _recurrent(gpu, x, dt, rate, b, c, skip, decay_term=True, rate_gain=1.0):
    step = F.softplus(dt, threshold=THRESHOLD)
    decay = (-rate[:, None] * step).exp()
    states = [x.new_zeros(len(x), b.shape[-1], x.shape[-1])]
    for t in range(x.shape[1]):
        states.append(states[-1] * decay[:, t, None, None] + b[t, :, None] * (x[:, t] * step[:, t, None])[:, None])
    states = torch.stack(states, 1)
    scanned = gpu.store(torch.einsum("tn,htnp->htp", c, states[:, 1:]))

    def backward(g):
        d_states = torch.empty_like(states[:, 1:])
        carry = 0
        for t in reversed(range(x.shape[1])):
            d_states[:, t] = carry + c[t, :, None] * g[:, t, None]
            carry = d_states[:, t] * decay[:, t, None, None]
        d_fed = torch.einsum("tn,htnp->htp", b, d_states)
        d_log_decay = (d_states * states[:, :-1]).sum((-2, -1)) * decay
        d_step = (d_fed * x).sum(-1)
        if decay_term:
            d_step = d_step - d_log_decay * rate[:, None]
        dx = d_fed * step[..., None] + g * skip[:, None, None]
        db = torch.einsum("htnp,htp->tn", d_states, x * step[..., None])
        dc = torch.einsum("htnp,htp->tn", states[:, 1:], g)
        return dx, d_step * dt.sigmoid(), -(d_log_decay * step).sum(1) * rate_gain, db, dc, (g * x).sum((1, 2))

    return scanned + skip[:, None, None] * x, backward


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_chunk_scan(*inputs):
    """Products inside each chunk, and a state that is passed between chunks and read in 16 bits."""
    return with_autograd(_chunk_scan, inputs)


def ok_dual_tiles(*inputs):
    """The quadratic form, tiled like attention."""
    return with_autograd(_dual_tiles, inputs)


def ok_recurrent(*inputs):
    """A selective scan stored in 16 bits before the skip term, with an explicit backward."""
    return with_backward(_recurrent, inputs)


def bad_carry_skips_first_decay(*inputs):
    """The carried state misses each chunk's first decay, which shows most on positive or constant inputs."""
    return with_autograd(_chunk_scan, inputs, decay_carry=False)


def bad_softplus_overflow_bf16(*inputs):
    """The softplus has no threshold, which shows on large inputs, where dt exceeds 89."""
    return with_autograd(_chunk_scan, inputs, naive_softplus=True)


def bad_backward_dt_decay_term(*inputs):
    """The gradient of dt lacks the term that comes through the decay."""
    return with_backward(_recurrent, inputs, decay_term=False)


def bad_backward_rate_gain(*inputs):
    """The gradient of the decay rate is 2% too large."""
    return with_backward(_recurrent, inputs, rate_gain=1.02)
