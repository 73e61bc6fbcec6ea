"""Weight norm for the first dim: each row of v is scaled to the length g."""

import torch
from reduction_tools import kernel, misread, running_sum, tf32, tree_sum


def _squares(v):
    return v.square().sum(-1, keepdim=True)


def _backward(grad, out, v, g):
    u = v.float()
    norm = _squares(u).sqrt()
    unit = u / norm
    dg = (grad * unit).sum(-1, keepdim=True)
    return (grad - unit * dg) * (g.float() / norm), dg


def reference(v, g):
    """The plain formula."""
    return g * v / _squares(v).sqrt()


def ok_torch(v, g):
    """Torch's own op."""
    return torch._weight_norm(v, g, 0)


def ok_rsqrt(v, g):
    """Multiplies by the reciprocal root of a tree sum."""
    u = v.float()
    return (u * tree_sum(u * u).rsqrt() * g.float()).to(v.dtype)


def ok_scaled(v, g):
    """Divides each row by its largest magnitude first, as nrm2 does."""
    u = v.float()
    u = u / u.detach().abs().amax(-1, keepdim=True)
    return (u / _squares(u).sqrt() * g.float()).to(v.dtype)


def ok_fused_backward(v, g):
    """Adds chunk sums in fp32 and forms one scale a row, with a hand-written backward."""

    def forward(v, g):
        u = v.float()
        return (u * (g.float() / running_sum(u * u, torch.float32).sqrt())).to(v.dtype)

    return kernel(forward, _backward, v, g)


def bad_hidden_eps(v, g):
    """Adds 1e-8 under the root, which the formula does not have."""
    u = v.float()
    return (u * (_squares(u) + 1e-8).rsqrt() * g.float()).to(v.dtype)


def bad_accumulator_16bit(v, g):
    """Accumulates the chunk sums of the squares in the input's dtype."""

    def forward(v, g):
        u = v.float()
        return (u * running_sum(u * u, v.dtype).rsqrt() * g.float()).to(v.dtype)

    return kernel(forward, _backward, v, g)


def bad_product_overflow_fp16(v, g):
    """Forms g * v in the input's dtype before dividing, so it overflows or underflows where the result would not."""
    return kernel(lambda v, g: ((g * v).float() / _squares(v.float()).sqrt()).to(v.dtype), _backward, v, g)


def bad_tf32_fp32(v, g):
    """Takes the squared norm from a product that rounds its operands to TF32."""
    u = v.float()
    return (u * _squares(tf32(u)).rsqrt() * g.float()).to(v.dtype)


def bad_assumes_contiguous(v, g):
    """Reads v as if it were contiguous."""
    return reference(misread(v).float(), g.float()).to(v.dtype)


def bad_detached_norm(v, g):
    """Treats the norm as a constant, so the gradient of v lacks its projection term."""
    u = v.float()
    return (u * (g.float() / _squares(u.detach()).sqrt())).to(v.dtype)
