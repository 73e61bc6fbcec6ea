"""Linear attention whose state decays by a gate for each head and token."""

import torch
from fused_tools import causal, in_fp32, kernel, serial_scan, staged, tiles

SCALE = 0.25


def reference(q, k, v, log_decay):
    """The recurrence over a matrix state."""
    updates = (k[..., None] * v[:, :, None]).transpose(0, 1)
    states = serial_scan(log_decay.exp().T[..., None, None], updates).transpose(0, 1)
    return (q[:, :, None] * SCALE @ states)[:, :, 0]


def _chunks(low, q, k, v, total, decay_state=True, carry=True):
    """out[i] = sum over j <= i of exp(total[i] - total[j]) (q[i] . k[j]) v[j], with 16-bit operands."""
    state, base, parts = q.new_zeros(len(q), q.shape[-1], v.shape[-1]), total[:, :1], []
    for t in tiles(q.shape[1]):
        c = total[:, t] - base
        inner = low(q[:, t] @ k[:, t].mT * causal(c - c.mT).exp())
        parts.append(inner @ v[:, t] + q[:, t] @ low(state) * c.exp())
        if carry:
            kept = state * c[:, -1:].exp() if decay_state else state
            state = kept + low(k[:, t] * (c[:, -1:] - c).exp()).mT @ v[:, t]
        base = total[:, t][:, -1:]
    return torch.cat(parts, 1)


def _chunked(*inputs, decay_state=True, gain=1.0, carry_dv=True, gate_shift=0):
    def body(low, q, k, v, log_decay):
        total = log_decay.cumsum(1)[..., None]

        def reverse(*operands, carry=True):
            return _chunks(low, *(x.flip(1) for x in operands), -total.flip(1), carry=carry).flip(1) * SCALE

        def backward(g):
            dq, dk = _chunks(low, g, v, k, total) * SCALE, reverse(v, g, q)
            dgate = (q * dq - k * dk).sum(-1).flip(1).cumsum(1).flip(1)
            return dq, dk, reverse(k, q, g, carry=carry_dv), dgate.roll(gate_shift, 1)

        return _chunks(low, q, k, v, total, decay_state) * (SCALE * gain), backward

    return kernel(body, *inputs)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_chunked(*inputs):
    """Chunks with an fp32 state; the gate's gradient is a reverse sum of q dq - k dk."""
    return _chunked(*inputs)


def ok_quadratic(*inputs):
    """The masked attention matrix, rounded for the second product."""

    def body(low, q, k, v, log_decay):
        total = log_decay.cumsum(1)[..., None]
        return low(q @ k.mT * SCALE * causal(total - total.mT).exp()) @ v

    return staged(body, *inputs)


def bad_state_not_decayed(*inputs):
    """The forward does not decay the old state across a chunk."""
    return _chunked(*inputs, decay_state=False)


def bad_output_gain(*inputs):
    """The output is 3% too large."""
    return _chunked(*inputs, gain=1.03)


def bad_backward_state_not_carried(*inputs):
    """The gradient of v lacks the terms from later chunks."""
    return _chunked(*inputs, carry_dv=False)


def bad_backward_exclusive_sum(*inputs):
    """The gate's reverse sum is exclusive."""
    return _chunked(*inputs, gate_shift=-1)
