"""The recurrences of flash-linear-attention, one token at a time. Tensors are [batch, token, head, channel]."""

import itertools

import torch


def _outer(key, value):
    """As a matmul, since the kernels use one, and `intermediates: tf32` covers only the reference's matmuls."""
    return key[..., :, None] @ value[..., None, :]


def _read(state, query):
    return (query[..., None, :] @ state)[..., 0, :]


def gated_linear_attention(q, k, v, log_gate, scale):
    """Yang et al. 2023. Each channel of the keys has its own gate."""
    state, outputs = 0, []
    for t in range(q.shape[1]):
        state = log_gate[:, t, :, :, None].exp() * state + _outer(k[:, t], v[:, t])
        outputs.append(_read(state, q[:, t] * scale))
    return torch.stack(outputs, 1), None


def simple_gla(q, k, v, log_gate, scale):
    """One gate for each head, as in Mamba 2."""
    return gated_linear_attention(q, k, v, log_gate[..., None], scale)


def packed_simple_gla(q, k, v, log_gate, cu_seqlens, scale):
    """The sequences lie one after another in a batch of one."""
    outputs = []
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        if end > start:
            outputs.append(simple_gla(*(x[:, start:end] for x in (q, k, v, log_gate)), scale)[0])
    return torch.cat(outputs, 1), None


def gated_delta_rule(q, k, v, log_gate, beta, scale):
    """Yang et al. 2024. Each token moves the value that the state holds for its key towards its own."""
    state, outputs = torch.zeros_like(_outer(k[:, 0], v[:, 0])), []
    for t in range(q.shape[1]):
        state = log_gate[:, t, :, None, None].exp() * state
        correction = beta[:, t, :, None] * (v[:, t] - _read(state, k[:, t]))
        state = state + _outer(k[:, t], correction)
        outputs.append(_read(state, q[:, t] * scale))
    return torch.stack(outputs, 1), None


def hgrn(x, log_gate):
    """Qin et al. 2023. It has no heads."""
    state, outputs = 0, []
    for t in range(x.shape[1]):
        state = log_gate[:, t].exp() * state + x[:, t]
        outputs.append(state)
    return torch.stack(outputs, 1), None
