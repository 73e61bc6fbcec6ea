"""Causal attention whose scores are capped by tanh."""

import torch
from fused_tools import causal, in_fp32, kernel, online_softmax, softmax_gradients, staged, tiles

SCALE, CAP = 32**-0.5, 5.0


def _scores(q, k):
    return causal(CAP * torch.tanh(q @ k.mT * (SCALE / CAP)))


def reference(q, k, v):
    """The plain formula."""
    return torch.softmax(_scores(q, k), -1) @ v


def _flash(*inputs, rescale=True, ahead=0, cap_slope=True, dq_gain=1.0):
    def body(low, q, k, v):
        capped = torch.tanh(q @ k.mT * (SCALE / CAP))
        s = causal(CAP * capped, ahead)
        out, lse = online_softmax(low, s, v, rescale)

        def backward(g):
            ds, dv = softmax_gradients(low, g, out, s, lse, v)
            ds = low(ds * (1 - capped * capped) if cap_slope else ds)
            return ds @ k * (SCALE * dq_gain), ds.mT @ q * SCALE, dv

        return out, backward

    return kernel(body, *inputs)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_flash(*inputs):
    """Online softmax; the backward recomputes and reads the saved output."""
    return _flash(*inputs)


def ok_fixed_shift(*inputs):
    """The cap bounds the scores, so no maximum is tracked; the weights are 16-bit operands."""

    def body(low, q, k, v):
        p = _scores(q, k).exp()
        return sum(low(p[..., t]) @ v[:, t] for t in tiles(v.shape[1])) / p.sum(-1, keepdim=True)

    return staged(body, *inputs)


def bad_missed_rescale(*inputs):
    """The accumulator is not rescaled when the maximum grows."""
    return _flash(*inputs, rescale=False)


def bad_mask_off_by_one(*inputs):
    """Each query also sees the next key."""
    return _flash(*inputs, ahead=1)


def bad_backward_no_cap_slope(*inputs):
    """The backward leaves out the derivative of tanh."""
    return _flash(*inputs, cap_slope=False)


def bad_backward_dq_gain(*inputs):
    """The gradient of q is 2.5% too large."""
    return _flash(*inputs, dq_gain=1.025)
