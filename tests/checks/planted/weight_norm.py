"""Right and wrong ways to compute g * v / |v|."""

import torch


def _slice_sum(x, dim):
    return x.sum([axis for axis in range(x.dim()) if axis != dim], keepdim=True)


def _running_sum(x, dim, dtype, width):
    """Adds up blocks of `width` elements in turn, rounding the total to `dtype` each time."""
    rows = x.movedim(dim, 0).flatten(1)
    total = rows.new_zeros(len(rows), dtype=dtype)
    for block in rows.split(width, 1):
        total = (total + block.sum(1)).to(dtype)
    return total.float().view([-1 if axis == dim else 1 for axis in range(x.dim())])


def _truncate(x, dtype):
    nearest = x.to(dtype)
    inward = torch.nextafter(nearest, torch.zeros_like(nearest))
    return torch.where(nearest.float().abs() > x.abs(), inward, nearest)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, g, dim, total, cast, saved_dtype):
        wide = v.float()
        norm = total(wide * wide, dim).sqrt()
        ctx.dim = dim
        ctx.save_for_backward(v, g, norm.to(saved_dtype))
        return cast(g.float() * (wide / norm), v.dtype)

    @staticmethod
    def backward(ctx, grad):
        v, g, norm = (t.float() for t in ctx.saved_tensors)
        unit = v / norm
        grad_g = _slice_sum(grad.float() * unit, ctx.dim)
        grad_v = g / norm * (grad.float() - unit * grad_g)
        return grad_v.to(grad.dtype), grad_g.to(grad.dtype), None, None, None, None


def _fused(v, g, dim, total=_slice_sum, cast=torch.Tensor.to, saved_dtype=torch.float32):
    return _Fused.apply(v, g, dim, total, cast, saved_dtype)


def ok_rsqrt(v, g, dim):
    """Multiplies by the reciprocal root in fp32 and rounds once."""
    wide = v.float()
    return (wide * _slice_sum(wide.square(), dim).rsqrt() * g.float()).to(v.dtype)


def ok_blocked(v, g, dim):
    """Sums blocks of 32 into an fp32 total and has its own backward."""
    return _fused(v, g, dim, total=lambda x, dim: _running_sum(x, dim, torch.float32, 32))


def ok_low(v, g, dim):
    """Rounds the direction to the input dtype before applying the gain, and declares it."""
    wide = v.float()
    return g * (wide / _slice_sum(wide.square(), dim).sqrt()).to(v.dtype)


def bad_accumulator_16bit(v, g, dim):
    """Keeps the running sum of squares in the input dtype."""
    return _fused(v, g, dim, total=lambda x, dim: _running_sum(x, dim, v.dtype, 32))


def bad_truncating_cast_16bit(v, g, dim):
    """Rounds the output toward zero."""
    return _fused(v, g, dim, cast=_truncate)


def bad_saved_norm_16bit(v, g, dim):
    """Saves the norm for the backward in the input dtype."""
    return _fused(v, g, dim, saved_dtype=v.dtype)


def bad_added_eps(v, g, dim):
    """Adds 1e-6 under the root, where the formula has nothing."""
    return _fused(v, g, dim, total=lambda x, dim: _slice_sum(x, dim) + 1e-6)


def bad_detached_norm(v, g, dim):
    """Treats the norm as a constant in the backward."""
    wide = v.float()
    norm = _slice_sum(wide.square(), dim).sqrt().detach()
    return (g.float() * (wide / norm)).to(v.dtype)
