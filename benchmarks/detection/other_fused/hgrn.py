"""HGRN: a gated linear recurrence whose forget gate has a lower bound, followed by an output gate."""

import torch
import torch.nn.functional as F
from attention_parts import lags, tiles, widen, with_autograd, with_backward


def reference(x, forget, gate, bound):
    """The recurrence, in fp32."""
    dtype = x.dtype
    x, forget, gate, bound = map(widen, (x, forget, gate, bound))
    keep = bound + (1 - bound) * forget.sigmoid()
    fed = (1 - bound) * (-forget).sigmoid() * F.silu(x)
    state, rows = 0, []
    for t in range(x.shape[1]):
        state = keep[:, t] * state + fed[:, t]
        rows.append(state)
    return (torch.stack(rows, 1) * gate.sigmoid()).to(dtype)


def _gates(forget, bound):
    return bound + (1 - bound) * forget.sigmoid(), (1 - bound) * (-forget).sigmoid()


def _recurrent(gpu, x, forget, gate, bound, narrow_state=False, carry_across_tiles=True):
    keep, admit = _gates(forget, bound)
    candidate = F.silu(x)
    states = x.new_zeros(len(x), x.shape[1] + 1, x.shape[2])
    for t in range(x.shape[1]):
        state = keep[:, t] * states[:, t] + admit[:, t] * candidate[:, t]
        states[:, t + 1] = gpu.store(state) if narrow_state else state

    def backward(g):
        d_states = g * gate.sigmoid()
        for t in reversed(range(1, x.shape[1])):
            if carry_across_tiles or t % 64:
                d_states[:, t - 1] += d_states[:, t] * keep[:, t]
        d_keep = d_states * (states[:, :-1] - candidate)
        dx = d_states * admit * x.sigmoid() * (1 + x * (-x).sigmoid())
        d_gate = g * states[:, 1:] * gate.sigmoid() * (-gate).sigmoid()
        return dx, d_keep * admit * forget.sigmoid(), d_gate, (d_keep * (-forget).sigmoid()).sum((0, 1))

    return states[:, 1:] * gate.sigmoid(), backward


def _doubling_scan(gpu, x, forget, gate, bound, reach=None, gain=1.0):
    keep, admit = _gates(forget, bound)
    state, stride = admit * F.silu(x), 1
    while stride < (reach or x.shape[1]):
        state = state + keep * F.pad(state[:, :-stride], (0, 0, stride, 0))
        keep = keep * F.pad(keep[:, :-stride], (0, 0, stride, 0), value=1)
        stride *= 2
    return state * gate.sigmoid() * gain


def _log_chunks(gpu, x, forget, gate, bound):
    admit = _gates(forget, bound)[1]
    log_keep, fed = (-admit).log1p(), admit * F.silu(x)
    carry, rows = 0, []
    for chunk in tiles(x.shape[1]):
        lag = lags(chunk.stop - chunk.start, x)[..., None]
        decays = (log_keep[:, chunk, None] * (lag > 0)).cumsum(1).exp() * (lag >= 0)
        rows.append((decays * fed[:, None, chunk]).sum(2) + log_keep[:, chunk].cumsum(1).exp() * carry)
        carry = rows[-1][:, -1:]
    return torch.cat(rows, 1) * gate.sigmoid()


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_recurrent(*inputs):
    """One token at a time with an fp32 state, and an explicit reverse scan for the backward."""
    return with_backward(_recurrent, inputs)


def ok_doubling_scan(*inputs):
    """An associative scan whose stride doubles at each level."""
    return with_autograd(_doubling_scan, inputs)


def ok_log_chunks(*inputs):
    """Decays from sums of logarithms inside each chunk, and an fp32 carry between chunks."""
    return with_autograd(_log_chunks, inputs)


def bad_16_bit_state(*inputs):
    """The state is rounded to 16 bits at each step, which shows most on positive or constant inputs."""
    return with_backward(_recurrent, inputs, narrow_state=True)


def bad_scan_lacks_levels(*inputs):
    """The scan reaches back only 32 steps."""
    return with_autograd(_doubling_scan, inputs, reach=32)


def bad_output_gain(*inputs):
    """The output is 2% too large."""
    return with_autograd(_doubling_scan, inputs, gain=1.02)


def bad_backward_carry_dropped(*inputs):
    """The reverse scan loses its carry between tiles of 64 steps."""
    return with_backward(_recurrent, inputs, carry_across_tiles=False)
