"""A diagonal state-space scan with a trapezoidal input rule and a SiLU gate."""

import torch
import torch.nn.functional as F
from sequence_parts import decay_matrix, doubling_scan, outer, scaled_round, shift, spans, truncated, wide


def reference(x, step, rate, b, c, gate):
    dtype = x.dtype
    x, step, rate, b, c, gate = map(wide, (x, step, rate, b, c, gate))
    state = 0
    previous = 0
    rows = []
    for t in range(x.shape[1]):
        width = step[:, t, :, None]
        decay = torch.exp(width * rate)
        drive = outer(x[:, t], b[:, t])
        state = decay * state + 0.5 * width * (decay * previous + drive)
        previous = drive
        rows.append((state * c[:, t, None]).sum(-1))
    return (torch.stack(rows, 1) * F.silu(gate)).to(dtype)


def ok_torch(*inputs):
    return reference(*inputs)


def ok_parallel_scan(x, step, rate, b, c, gate):
    """Scan by doubling. A second kernel applies the gate."""
    dtype = x.dtype
    x, step, rate, b, c, gate = map(wide, (x, step, rate, b, c, gate))
    decay = (step[..., None] * rate).exp()
    drive = outer(x, b)
    _, state = doubling_scan(decay, 0.5 * step[..., None] * (decay * shift(drive) + drive))
    out = scaled_round((state * c[:, :, None]).sum(-1), dtype)
    return (out * F.silu(gate)).to(dtype)


def chunked(x, step, rate, b, c, gate, fault=None):
    dtype = x.dtype
    x, step, rate, b, c, gate = map(wide, (x, step, rate, b, c, gate))
    drive = outer(x, b)
    before = shift(drive)
    state = torch.zeros_like(drive[:, :1])
    rows = []
    for part in spans(x.shape[1], 16):
        width = step[:, part, :, None]
        previous = before[:, part]
        if fault == "lost_halo":
            previous = shift(drive[:, part])
        source = 0.5 * width * ((width * rate).exp() * previous + drive[:, part])
        total = (width * rate).cumsum(1)
        states = (decay_matrix(total, 1) * scaled_round(source, dtype)[:, None]).sum(2) + total.exp() * state
        state = states[:, -1:]
        rows.append((states * c[:, part, None]).sum(-1))
    return (torch.cat(rows, 1) * F.silu(gate)).to(dtype)


def ok_chunked(*inputs):
    return chunked(*inputs)


def sweep(decay, source):
    states = source.clone()
    for t in range(1, source.shape[1]):
        states[:, t] += decay[:, t] * states[:, t - 1]
    return states


def advance(x):
    return shift(x.flip(1)).flip(1)


class Merged(torch.autograd.Function):
    """Both trapezoid weights of a token merge into one. The readout removes the early half."""

    @staticmethod
    def forward(ctx, x, step, rate, b, c, gate, fault):
        ctx.save_for_backward(x, step, rate, b, c, gate)
        ctx.fault = fault
        dtype = x.dtype
        x, step, rate, b, c, gate = map(wide, (x, step, rate, b, c, gate))
        decay = (step[..., None] * rate).exp()
        if fault == "truncated_decay":
            decay = truncated(decay, dtype)
        drive = outer(x, b)
        early = 0.5 * advance(step)[..., None] * drive
        state = sweep(decay, 0.5 * step[..., None] * drive + early) - early
        return ((state * c[:, :, None]).sum(-1) * F.silu(gate)).to(dtype)

    @staticmethod
    def backward(ctx, grad):
        x, step, rate, b, c, gate = map(wide, ctx.saved_tensors)
        half = 0.5 * step[..., None]
        decay = (step[..., None] * rate).exp()
        if ctx.fault == "truncated_decay":
            decay = truncated(decay, grad.dtype)
        drive = outer(x, b)
        ends = decay * shift(drive) + drive
        state = sweep(decay, half * ends)
        sigmoid = gate.sigmoid()
        dgate = grad.float() * (state * c[:, :, None]).sum(-1) * sigmoid * (1 + gate * (1 - sigmoid))
        dout = grad.float() * gate * sigmoid
        dc = (dout[..., None] * state).sum(2)
        dstate = sweep(advance(decay).flip(1), outer(dout, c).flip(1)).flip(1)
        carried = shift(state) if ctx.fault == "decay_grad" else shift(state) + half * shift(drive)
        dlog = dstate * carried * decay
        dstep = (dlog * rate + 0.5 * dstate * ends).sum(-1)
        drate = (dlog * step[..., None]).sum((0, 1))
        ddrive = dstate * half + advance(dstate * half * decay)
        dx = (ddrive * b[:, :, None]).sum(-1)
        db = (ddrive * x[..., None]).sum(2)
        return *(g.to(grad.dtype) for g in (dx, dstep, drate, db, dc, dgate)), None


def ok_merged_weights(*inputs):
    return Merged.apply(*inputs, None)


def bad_lost_halo(*inputs):
    """The first token of each chunk loses the previous token's half of the trapezoid."""
    return chunked(*inputs, fault="lost_halo")


def bad_truncated_decay(*inputs):
    """The per-step decay is truncated to 16 bits, so its error compounds."""
    return Merged.apply(*inputs, "truncated_decay")


def bad_decay_grad(*inputs):
    """The decay gradient omits the decayed previous input."""
    return Merged.apply(*inputs, "decay_grad")


def bad_output_gain(x, step, rate, b, c, gate):
    """The output is 2% too large."""
    return chunked(x, step, rate, b, wide(c) * 1.02, gate)
