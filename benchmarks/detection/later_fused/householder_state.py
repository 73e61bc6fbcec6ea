"""The recurrence S = (I - beta k k^T) diag(gate) S + beta k v^T with unit keys.

Returns the output and the final state.
"""

import torch
from sequence_parts import causal, decay_matrix, mma, outer, rounded, spans, wide

EPS = 1e-6


def unit(k):
    return k * torch.rsqrt((k * k).sum(-1, keepdim=True) + EPS)


def read(state, x):
    return (x[..., None] * state).sum(-2)


def reference(q, k, v, gate, beta):
    dtype = q.dtype
    q, k, v, gate, beta = map(wide, (q, k, v, gate, beta))
    k = unit(k)
    eye = torch.eye(k.shape[-1], dtype=k.dtype)
    state = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1])
    rows = []
    for t in range(q.shape[2]):
        write = beta[:, :, t, None] * k[:, :, t]
        transition = (eye - outer(write, k[:, :, t])) * gate[:, :, t, None]
        state = transition @ state + outer(write, v[:, :, t])
        rows.append(read(state, q[:, :, t]))
    return (torch.stack(rows, 2) * q.shape[-1] ** -0.5).to(dtype), state.to(dtype)


def ok_torch(*inputs):
    return reference(*inputs)


def chunked(q, k, v, gate, beta, fault=None):
    """Solve a triangular system for the corrected values of each chunk."""
    dtype = q.dtype
    q, k, v, gate, beta = map(wide, (q, k, v, gate, beta))
    k = unit(k)
    log_gate = gate.log()
    whole = rounded(log_gate.cumsum(2), dtype) if fault == "narrow_log_sum" else None
    state = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1])
    rows = []
    for part in spans(q.shape[2], 16):
        qc, kc, vc, bc = q[:, :, part], k[:, :, part], v[:, :, part], beta[:, :, part, None]
        size = qc.shape[2]
        total = log_gate[:, :, part].cumsum(2)
        if whole is not None:
            total = whole[:, :, part] - (whole[:, :, part.start - 1, None] if part.start else 0)
        decayed = decay_matrix(total, 2) * kc[:, :, None]
        system = torch.eye(size) + bc * (kc[:, :, :, None] * decayed).sum(-1) * causal(size, -1)
        residual = bc * (vc - mma(kc * total.exp(), state, dtype))
        update = torch.linalg.solve_triangular(system, residual, upper=False)
        scores = (qc[:, :, :, None] * decayed).sum(-1)
        rows.append(mma(qc * total.exp(), state, dtype) + mma(scores, update, dtype))
        edge = -2 if fault == "carry_gate" and size > 1 else -1
        state = total[:, :, edge, :, None].exp() * state + mma(decayed[:, :, -1].mT, update, dtype)
    return (torch.cat(rows, 2) * q.shape[-1] ** -0.5).to(dtype), state.to(dtype)


def ok_chunk_solve(*inputs):
    return chunked(*inputs)


def ok_chunk_transitions(q, k, v, gate, beta):
    """Build each chunk's transition and local state from zero, then join the chunks by matmul."""
    dtype = q.dtype
    q, k, v, gate, beta = map(wide, (q, k, v, gate, beta))
    k = unit(k)
    width = k.shape[-1]
    state = q.new_zeros(*q.shape[:2], width, v.shape[-1])
    start = torch.cat([torch.eye(width).expand(*q.shape[:2], -1, -1), state], -1)
    targets = torch.cat([torch.zeros_like(k), v], -1)
    rows = []
    for part in spans(q.shape[2], 24):
        pair = start
        reads = []
        for t in range(part.start, part.stop):
            pair = gate[:, :, t, :, None] * pair
            pair = pair + outer(beta[:, :, t, None] * k[:, :, t], targets[:, :, t] - read(pair, k[:, :, t]))
            reads.append(read(pair, q[:, :, t]))
        reads = torch.stack(reads, 2)
        rows.append(mma(reads[..., :width], state, dtype) + reads[..., width:])
        state = mma(pair[..., :width], state, dtype) + pair[..., width:]
    return (torch.cat(rows, 2) * width**-0.5).to(dtype), state.to(dtype)


class Recurrent(torch.autograd.Function):
    """Rank-one updates in fp32. The states saved for the backward stay in fp32."""

    @staticmethod
    def forward(ctx, q, k, v, gate, beta, fault):
        inputs = (q, k, v, gate, beta)
        dtype = q.dtype
        q, k, v, gate, beta = map(wide, inputs)
        k = unit(k)
        states = [q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1])]
        for t in range(q.shape[2]):
            faded = gate[:, :, t, :, None] * states[-1]
            residual = v[:, :, t] - read(faded, k[:, :, t])
            states.append(faded + outer(k[:, :, t], beta[:, :, t, None] * residual))
        states = torch.stack(states, 2)
        ctx.save_for_backward(*inputs, states)
        ctx.fault = fault
        return (read(states[:, :, 1:], q) * q.shape[-1] ** -0.5).to(dtype), states[:, :, -1].to(dtype)

    @staticmethod
    def backward(ctx, dout, dfinal):
        q, raw, v, gate, beta, states = map(wide, ctx.saved_tensors)
        k = unit(raw)
        dout = dout.float() * q.shape[-1] ** -0.5
        dq = read(states[:, :, 1:].mT, dout)
        dk, dv, dgate, dbeta = map(torch.empty_like, (k, v, gate, beta))
        dstate = dfinal.float()
        for t in reversed(range(q.shape[2])):
            key, strength = k[:, :, t], beta[:, :, t, None]
            faded = gate[:, :, t, :, None] * states[:, :, t]
            residual = v[:, :, t] - read(faded, key)
            dstate = dstate + outer(q[:, :, t], dout[:, :, t])
            dupdate = read(dstate, key)
            dv[:, :, t] = strength * dupdate
            dbeta[:, :, t] = (dupdate * residual).sum(-1)
            probed = states[:, :, t] if ctx.fault == "unfaded_key_grad" else faded
            dk[:, :, t] = read(dstate.mT, strength * residual) - read(probed.mT, dv[:, :, t])
            dstate = dstate - outer(key, dv[:, :, t])
            dgate[:, :, t] = (dstate * states[:, :, t]).sum(-1)
            dstate = dstate * gate[:, :, t, :, None]
        dk = (dk - k * (dk * k).sum(-1, keepdim=True)) * torch.rsqrt((raw * raw).sum(-1, keepdim=True) + EPS)
        if ctx.fault == "beta_gain":
            dbeta = dbeta * 0.98
        return *(g.to(dfinal.dtype) for g in (dq, dk, dv, dgate, dbeta)), None


def ok_recurrent(*inputs):
    return Recurrent.apply(*inputs, None)


def bad_carry_gate(*inputs):
    """The carried state misses the last gate of each chunk."""
    return chunked(*inputs, fault="carry_gate")


def bad_narrow_log_sum(*inputs):
    """The running sum of log gates spans the whole sequence and is stored in 16 bits."""
    return chunked(*inputs, fault="narrow_log_sum")


def bad_unfaded_key_grad(*inputs):
    """One term of the key gradient reads the state before its gate."""
    return Recurrent.apply(*inputs, "unfaded_key_grad")


def bad_beta_grad_gain(*inputs):
    """The gradient of beta is 2% too small."""
    return Recurrent.apply(*inputs, "beta_gain")
