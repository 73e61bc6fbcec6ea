"""silu(a) * b."""

import torch
import torch.nn.functional as F
from layer_tools import LOG2E, as_if_contiguous, kernel, truncated


def reference(a, b):
    """The plain formula."""
    return a * torch.sigmoid(a) * b


def _forward(a, b):
    """The result, rounded once."""
    return reference(a.float(), b.float()).to(a.dtype)


def _backward(g, out, a, b):
    """Both gradients, from a recomputed sigmoid."""
    s = torch.sigmoid(a)
    return g * b * s * (1 + a * torch.sigmoid(-a)), g * a * s


def _with_exp2(a, b, log2e):
    """The result, with the sigmoid as the reciprocal of 1 + exp2."""
    af = a.float()
    return (af * torch.reciprocal(1 + torch.exp2(af * -log2e)) * b.float()).to(a.dtype)


def ok_torch(a, b):
    """Torch's own two ops, with silu(a) in the input's dtype between them."""
    return F.silu(a) * b


def ok_fused(a, b):
    """Torch's silu and the product in fp32, rounded once."""
    return (F.silu(a.float()) * b.float()).to(a.dtype)


def ok_exp2(a, b):
    """exp2 with a full-precision constant and a reciprocal-multiply, with a recomputing backward."""
    return kernel(lambda a, b: _with_exp2(a, b, LOG2E), _backward, a, b)


def ok_product_first(a, b):
    """Multiplies a by b first, and takes the sigmoid from the exponential of -|a|."""

    def forward(a, b):
        af = a.float()
        e = torch.exp(-af.abs())
        return (af * b.float() * (torch.where(af < 0, e, 1) / (1 + e))).to(a.dtype)

    return kernel(forward, _backward, a, b)


def bad_exp_overflow(a, b):
    """The sigmoid is exp(a) / (1 + exp(a)), which is NaN above 88.7."""

    def forward(a, b):
        e = torch.exp(a.float())
        return (e / (1 + e) * a.float() * b.float()).to(a.dtype)

    return kernel(forward, _backward, a, b)


def bad_short_log2e_fp32(a, b):
    """log2(e) is typed as 1.4427."""
    return kernel(lambda a, b: _with_exp2(a, b, 1.4427), _backward, a, b)


def bad_clamped_gate(a, b):
    """The sigmoid's argument is clamped to [-10, 10], so a very negative gate leaks."""
    af = a.float()
    return (af * torch.sigmoid(af.clamp(-10, 10)) * b.float()).to(a.dtype)


def bad_b_strides(a, b):
    """b is read as if it were contiguous."""
    return _forward(a, as_if_contiguous(b))


def bad_upstream_strides(a, b):
    """The backward reads the upstream gradient as if it were contiguous."""
    out = _forward(a, b)
    if out.requires_grad:
        out.register_hook(lambda g: None if g is None else as_if_contiguous(g))
    return out


def bad_gradient_truncation_16bit(a, b):
    """The backward's casts round towards zero."""
    return kernel(_forward, lambda *saved: tuple(truncated(d, a.dtype) for d in _backward(*saved)), a, b)
