"""Linear attention with one decay per head. Returns the output and the final state."""

import torch
from sequence_parts import causal, grad_gain, mma, outer, scaled_round, spans, truncated, wide

CHUNK = 16


def reference(q, k, v, decay, state):
    dtype = q.dtype
    q, k, v, decay, state = map(wide, (q, k, v, decay, state))
    rows = []
    for t in range(q.shape[2]):
        state = decay[:, None, None] * state + outer(k[:, :, t], v[:, :, t])
        rows.append((q[:, :, t, :, None] * state).sum(-2))
    out = torch.stack(rows, 2) * q.shape[-1] ** -0.5
    return out.to(dtype), state.to(dtype)


def ok_torch(*inputs):
    return reference(*inputs)


def chunked(q, k, v, decay, state, fault=None):
    dtype = q.dtype
    q, k, v, decay, state = map(wide, (q, k, v, decay, state))
    rate = decay.log()[:, None, None]
    rows = []
    for part in spans(q.shape[2], CHUNK):
        qc, kc, vc = q[:, :, part], k[:, :, part], v[:, :, part]
        size = qc.shape[2]
        index = torch.arange(size)[:, None]
        weights = (rate * (index - index.T).clamp(min=0)).exp() * causal(size)
        local = mma(mma(qc, kc.mT, dtype) * weights, vc, dtype)
        age = index if fault == "read_decay" else index + 1
        rows.append(local + mma(qc, state, dtype) * (rate * age).exp())
        steps = size + 1 if fault == "tail_decay" and size < CHUNK else size
        keys = kc * (rate * (size - 1 - index)).exp()
        state = (rate * steps).exp() * state + mma(keys.mT, vc, dtype)
    out = torch.cat(rows, 2) * q.shape[-1] ** -0.5
    return out.to(dtype), state.to(dtype)


def ok_chunked(*inputs):
    return chunked(*inputs)


def ok_quadratic(q, k, v, decay, state):
    """Sweep key tiles with no running state. A second kernel adds the initial state's part."""
    dtype = q.dtype
    q, k, v, decay, state = map(wide, (q, k, v, decay, state))
    length = q.shape[2]
    rate = decay.log2()[:, None, None]
    index = torch.arange(length)[:, None]
    out = torch.zeros_like(v)
    final = state * (rate * length).exp2()
    for part in spans(length, 32):
        gap = index - index[part].T
        weights = (rate * gap.clamp(min=0)).exp2() * (gap >= 0)
        out = out + mma(mma(q, k[:, :, part].mT, dtype) * weights, v[:, :, part], dtype)
        values = v[:, :, part] * (rate * (length - 1 - index[part])).exp2()
        final = final + mma(k[:, :, part].mT, values, dtype)
    out = scaled_round(out, dtype) + mma(q, state, dtype) * (rate * (index + 1)).exp2()
    return (out * q.shape[-1] ** -0.5).to(dtype), final.to(dtype)


class Recurrent(torch.autograd.Function):
    """The backward carries the state's derivative in the decay, so it saves no states."""

    @staticmethod
    def forward(ctx, q, k, v, decay, state, truncate):
        ctx.save_for_backward(q, k, v, decay, state)
        dtype = q.dtype
        q, k, v, decay, state = map(wide, (q, k, v, decay, state))
        out = torch.empty_like(v)
        for t in range(q.shape[2]):
            state = torch.addcmul(outer(k[:, :, t], v[:, :, t]), decay[:, None, None], state)
            if truncate:
                state = truncated(state, dtype)
            out[:, :, t] = (q[:, :, t, None] @ state)[:, :, 0]
        return (out * q.shape[-1] ** -0.5).to(dtype), state.to(dtype)

    @staticmethod
    def backward(ctx, dout, dfinal):
        dtype = dout.dtype
        q, k, v, decay, state = map(wide, ctx.saved_tensors)
        decay = decay[:, None, None]
        dout = dout.float() * q.shape[-1] ** -0.5
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        tangent = torch.zeros_like(state)
        ddecay = torch.zeros_like(state)
        for t in range(q.shape[2]):
            tangent = decay * tangent + state
            state = decay * state + outer(k[:, :, t], v[:, :, t])
            dq[:, :, t] = (state * dout[:, :, t, None]).sum(-1)
            ddecay += tangent * outer(q[:, :, t], dout[:, :, t])
        dstate = dfinal.float()
        ddecay = (ddecay + tangent * dstate).sum((0, 2, 3))
        for t in reversed(range(q.shape[2])):
            dstate = dstate + outer(q[:, :, t], dout[:, :, t])
            dk[:, :, t] = (dstate * v[:, :, t, None]).sum(-1)
            dv[:, :, t] = (dstate * k[:, :, t, :, None]).sum(-2)
            dstate = dstate * decay
        return *(x.to(dtype) for x in (dq, dk, dv, ddecay, dstate)), None


def ok_recurrent(*inputs):
    return Recurrent.apply(*inputs, False)


def bad_read_decay(*inputs):
    """Queries read the carried state with one decay step too few."""
    return chunked(*inputs, fault="read_decay")


def bad_tail_decay(*inputs):
    """The short last chunk decays the carried state once too often."""
    return chunked(*inputs, fault="tail_decay")


def bad_truncated_state(*inputs):
    """The forward truncates the state to 16 bits at each step."""
    return Recurrent.apply(*inputs, True)


def bad_state_grad_gain(q, k, v, decay, state):
    """The gradient of the initial state is 2.5% too large."""
    return chunked(q, k, v, decay, grad_gain(wide(state), 1.025))
