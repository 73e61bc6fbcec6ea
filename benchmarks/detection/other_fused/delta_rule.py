"""DeltaNet: the delta rule on L2-normalised queries and keys, with a sigmoid write strength."""

import torch
from attention_parts import tiles, widen, with_autograd, with_backward

SCALE, EPS = 24**-0.5, 1e-6


def reference(q, k, v, beta):
    """The recurrence, with the norms and the state in fp32."""
    q, k = (widen(x) for x in (q, k))
    q, k = (widen((x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt()).to(v.dtype)) for x in (q, k))
    strength = widen(beta.sigmoid())
    state = q.new_zeros(len(q), k.shape[-1], v.shape[-1])
    rows = []
    for t in range(q.shape[1]):
        error = widen(v[:, t, None]) - k[:, t, None] @ state
        state = state + k[:, t, :, None] * strength[:, t, None, None] * error
        rows.append(q[:, t, None] @ state * SCALE)
    return torch.cat(rows, 1).to(v.dtype)


def _unit(x, eps=EPS):
    factor = (x.square().sum(-1, keepdim=True) + eps).rsqrt()
    return x * factor, factor


def _prepare(gpu, q, k, beta, eps=EPS):
    return gpu.store(_unit(q, eps)[0]), gpu.store(_unit(k, eps)[0]), gpu.store(beta.sigmoid())[..., None]


def _substitute(lower, right):
    """Solve (I + lower) x = right, row by row."""
    solved = right[:, :1]
    for i in range(1, lower.shape[-1]):
        solved = torch.cat([solved, right[:, i, None] - lower[:, i, None, :i] @ solved], 1)
    return solved


def _wy_chunks(gpu, q, k, v, beta, truncated=False, eps=EPS):
    q, k, strength = _prepare(gpu, q, k, beta, eps)
    state = q.new_zeros(len(q), k.shape[-1], v.shape[-1])
    rows = []
    for chunk in tiles(q.shape[1]):
        qc, kc, vc, bc = (x[:, chunk] for x in (q, k, v, strength))
        lower = (gpu.dot(kc, kc.mT) * bc).tril(-1)
        eye = torch.eye(lower.shape[-1], dtype=q.dtype, device=q.device).expand_as(lower)
        if truncated:
            square = lower @ lower
            inverse = (eye - lower) @ (eye + square) @ (eye + square @ square)
        else:
            inverse = _substitute(lower, eye)
        w, u = gpu.store(gpu.dot(inverse, kc * bc)), gpu.store(gpu.dot(inverse, vc * bc))
        written = gpu.store(u - gpu.dot(w, state))
        rows.append(gpu.dot(qc, state) + gpu.dot(gpu.dot(qc, kc.mT).tril(), written))
        state = state + gpu.dot(kc.mT, written)
    return torch.cat(rows, 1) * SCALE


def _stateless(gpu, q, k, v, beta):
    q, k, strength = _prepare(gpu, q, k, beta)
    done, rows = [], []
    for chunk in tiles(q.shape[1]):
        qc, kc, bc = q[:, chunk], k[:, chunk], strength[:, chunk]
        recalled = sum(gpu.dot(gpu.dot(kc, keys.mT), written) for keys, written in done)
        earlier = sum(gpu.dot(gpu.dot(qc, keys.mT), written) for keys, written in done)
        written = gpu.store(_substitute((gpu.dot(kc, kc.mT) * bc).tril(-1), (v[:, chunk] - recalled) * bc))
        rows.append(earlier + gpu.dot(gpu.dot(qc, kc.mT).tril(), written))
        done.append((kc, written))
    return torch.cat(rows, 1) * SCALE


def _recurrent(gpu, q, k, v, beta, read_term=True, beta_gain=1.0):
    (q, q_factor), (k, k_factor) = _unit(q), _unit(k)
    strength = beta.sigmoid()[..., None]
    states = [q.new_zeros(len(q), k.shape[-1], v.shape[-1])]
    out, errors = torch.empty_like(v), torch.empty_like(v)
    for t in tiles(q.shape[1], 1):
        errors[:, t] = v[:, t] - k[:, t] @ states[-1]
        states.append(states[-1] + k[:, t].mT * (errors[:, t] * strength[:, t]))
        out[:, t] = q[:, t] @ states[-1] * SCALE
    errors = gpu.store(errors)

    def backward(g):
        dq, dk, dv, d_strength = (torch.empty_like(x) for x in (q, k, v, strength))
        d_state = 0
        for t in reversed(tiles(q.shape[1], 1)):
            dq[:, t] = g[:, t] @ states[t.stop].mT * SCALE
            d_state = d_state + q[:, t].mT * g[:, t] * SCALE
            d_written = k[:, t] @ d_state
            dv[:, t] = d_written * strength[:, t]
            d_strength[:, t] = (d_written * errors[:, t]).sum(-1, keepdim=True)
            dk[:, t] = (errors[:, t] * strength[:, t]) @ d_state.mT
            if read_term:
                dk[:, t] -= dv[:, t] @ states[t.start].mT
            d_state = d_state - k[:, t].mT * dv[:, t]
        dq = (dq - q * (dq * q).sum(-1, keepdim=True)) * q_factor
        dk = (dk - k * (dk * k).sum(-1, keepdim=True)) * k_factor
        return dq, dk, dv, d_strength[..., 0] * beta.sigmoid() * (-beta).sigmoid() * beta_gain

    return out, backward


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_wy_chunks(*inputs):
    """Chunks in the WY form, with the inverse, W, U and the written values stored in 16 bits."""
    return with_autograd(_wy_chunks, inputs)


def ok_stateless(*inputs):
    """A blocked triangular solve against all earlier keys, which never forms a state."""
    return with_autograd(_stateless, inputs)


def ok_recurrent(*inputs):
    """One token at a time, with an explicit backward that reads the errors saved in 16 bits."""
    return with_backward(_recurrent, inputs)


def bad_inverse_lacks_a_doubling(*inputs):
    """The inverse's series stops at the seventh power, which shows on positive inputs, where keys are alike."""
    return with_autograd(_wy_chunks, inputs, truncated=True)


def bad_norm_without_eps(*inputs):
    """The L2 norm has no epsilon, which shows on all-zero rows and on tiny inputs."""
    return with_autograd(_wy_chunks, inputs, eps=0.0)


def bad_backward_key_read_term(*inputs):
    """The gradient of k lacks the term from reading the old state."""
    return with_backward(_recurrent, inputs, read_term=False)


def bad_backward_beta_gain(*inputs):
    """The gradient of beta is 2% too large."""
    return with_backward(_recurrent, inputs, beta_gain=1.02)
