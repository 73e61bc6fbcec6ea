"""A selective state-space scan with a diagonal transition and a skip connection."""

import torch
from fused_tools import chunked_scan, delayed, in_fp32, kernel, reverse_scan, serial_scan, staged


def reference(u, delta, a, b, c, skip):
    """The plain recurrence."""
    h = serial_scan(torch.exp(delta[..., None] * a), (delta * u)[..., None] * b[:, None])
    return (h * c[:, None]).sum(-1) + skip * u


def _fused(*inputs, rate=1.0, carry_back=lambda h: h, decay_term=1.0, da_gain=1.0):
    def body(low, u, delta, a, b, c, skip):
        exponent, drive = delta[..., None] * a, (delta * u)[..., None] * b[:, None]

        def backward(g):
            decay = exponent.exp()
            h = chunked_scan(decay, drive)
            dh = reverse_scan(decay, g[..., None] * c[:, None], carry_back)
            dexponent, dinput = dh * delayed(h) * decay, (dh * b[:, None]).sum(-1)
            return (
                dinput * delta + g * skip,
                dinput * u + decay_term * (dexponent * a).sum(-1),
                (dexponent * delta[..., None]).sum(0) * da_gain,
                (dh * (delta * u)[..., None]).sum(1),
                (h * g[..., None]).sum(1),
                (g * u).sum(0),
            )

        return (chunked_scan(torch.exp(exponent * rate), drive) * c[:, None]).sum(-1) + skip * u, backward

    return kernel(body, *inputs)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_recomputing(*inputs):
    """A chunked scan whose backward recomputes the states."""
    return _fused(*inputs)


def ok_segment_sums(*inputs):
    """No scan: a token-by-token mixing matrix from sums of delta, as a 16-bit operand."""

    def body(low, u, delta, a, b, c, skip):
        total = delta.cumsum(0).T
        decay = torch.exp((total[:, :, None] - total[:, None]).tril()[..., None] * a[:, None, None])
        mixing = low((decay * (c[:, None] * b)).sum(-1).tril())
        return low(mixing @ low(delta * u).T[..., None])[..., 0].T + skip * u

    return staged(body, *inputs)


def bad_exp2_without_log2e(*inputs):
    """The forward calls exp2 without scaling by log2(e)."""
    return _fused(*inputs, rate=0.6931471805599453)


def bad_backward_state_not_carried(*inputs):
    """Each chunk of the reverse scan starts from zero."""
    return _fused(*inputs, carry_back=torch.zeros_like)


def bad_backward_delta_term(*inputs):
    """The gradient of delta lacks the path through the decay."""
    return _fused(*inputs, decay_term=0.0)


def bad_backward_da_gain(*inputs):
    """The gradient of a is 3% too small."""
    return _fused(*inputs, da_gain=0.97)
