"""A student's linear head and each token's generalised Jensen-Shannon divergence from a teacher's logits."""

import math

import torch
from fused_tools import in_fp32, kernel, staged, tiles

SCALE, BETA = 32**-0.5, 0.3


def reference(x, w, teacher):
    """The plain formula."""
    log_q, log_p = (x @ w.T * SCALE).log_softmax(-1), teacher.log_softmax(-1)
    q, p = log_q.exp(), log_p.exp()
    log_m = torch.log(BETA * p + (1 - BETA) * q)
    return (BETA * p * (log_p - log_m) + (1 - BETA) * q * (log_q - log_m)).sum(-1)


def _fused(*inputs, words=None, gain=1.0, row_term=1.0, dw_chunks=None):
    def body(low, x, w, teacher):
        log_q, log_p = low(x @ w.T * SCALE).log_softmax(-1), teacher.log_softmax(-1)
        log_m = torch.logaddexp(log_p + math.log(BETA), log_q + math.log(1 - BETA))
        student = (1 - BETA) * log_q.exp() * (log_q - log_m)
        terms = student + BETA * log_p.exp() * (log_p - log_m)
        dlogits = low(student - row_term * log_q.exp() * student.sum(-1, keepdim=True))

        def backward(g):
            d = low(dlogits * g[:, None])
            return d @ w * SCALE, sum(d[t].T @ x[t] for t in tiles(len(x))[:dw_chunks]) * SCALE, None

        return terms[:, :words].sum(-1) * gain, backward

    return kernel(body, *inputs)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_gradient_in_forward(*inputs):
    """The forward overwrites its 16-bit logits with their gradient."""
    return _fused(*inputs)


def ok_entropies(*inputs):
    """The mixture's entropy less those of its parts, in fp32 from 16-bit logits."""

    def body(low, x, w, teacher):
        q, p = low(x @ w.T * SCALE).softmax(-1), teacher.softmax(-1)
        hm, hp, hq = (torch.special.entr(t).sum(-1) for t in (torch.lerp(q, p, BETA), p, q))
        return hm - BETA * hp - (1 - BETA) * hq

    return staged(body, *inputs)


def bad_last_vocabulary_tile(*inputs):
    """The loss misses the last, short tile of the vocabulary."""
    return _fused(*inputs, words=64)


def bad_loss_gain(*inputs):
    """The loss is 3% too large."""
    return _fused(*inputs, gain=1.03)


def bad_backward_row_term(*inputs):
    """The gradient lacks log-softmax's row term."""
    return _fused(*inputs, row_term=0.0)


def bad_backward_last_chunk(*inputs):
    """The gradient of w misses the last chunk of tokens."""
    return _fused(*inputs, dw_chunks=-1)
