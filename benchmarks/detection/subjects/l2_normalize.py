"""x / max(norm(x), eps) over the last dim."""

import torch
import torch.nn.functional as F
from layer_tools import kernel, rounded, tiles, whole_tiles


def _norm(x):
    """Each row's length."""
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True)


def _sum(x):
    """Each row's sum."""
    return x.sum(-1, keepdim=True)


def reference(x, eps):
    """The plain formula."""
    return x / _norm(x).clamp_min(eps)


def _scale(x, squares, eps):
    """Multiply by the reciprocal root of a sum of squares."""
    return x * torch.rsqrt(squares.clamp_min(eps * eps))


def _recomputing(forward, x, eps):
    """Give forward, which maps fp32 to fp32, a backward that recomputes the norm from the input."""

    def backward(g, out, x):
        norm = _sum(x * x).sqrt()
        y = x / norm.clamp_min(eps)
        return (g - torch.where(norm < eps, 0, y * _sum(g * y))) / norm.clamp_min(eps)

    return kernel(lambda x: forward(x.float()).to(x.dtype), backward, x)


def ok_torch(x, eps):
    """Torch's own op in fp32, as CUDA autocast runs it; in fp16 its backward overflows where the norm is small."""
    return F.normalize(x.float(), dim=-1, eps=eps).to(x.dtype)


def ok_rsqrt(x, eps):
    """Clamps the sum of squares at eps squared, and multiplies by its reciprocal root."""
    return _recomputing(lambda xf: _scale(xf, _sum(xf * xf), eps), x, eps)


def ok_tiled(x, eps):
    """Sums the squares tile by tile in fp32, and is differentiated by autograd."""
    xf = x.float()
    squares = xf * xf
    return (xf / sum(_sum(squares[:, t]) for t in tiles(x.shape[1])).clamp_min(eps * eps).sqrt()).to(x.dtype)


def ok_max_scaled(x, eps):
    """Divides by the row's largest magnitude before squaring, as BLAS nrm2 does."""

    def forward(xf):
        top = xf.abs().amax(-1, keepdim=True).clamp_min(eps)
        return xf / (top * _sum((xf / top).square()).sqrt()).clamp_min(eps)

    return _recomputing(forward, x, eps)


def bad_eps_under_root(x, eps):
    """eps bounds the sum of squares in place of the norm."""
    xf = x.float()
    return (xf * torch.rsqrt(_sum(xf * xf).clamp_min(eps))).to(x.dtype)


def bad_squares_fp16(x, eps):
    """The squares are formed in the input's dtype; in fp16 they overflow above 255 and vanish below 2e-4."""
    return _recomputing(lambda xf: _scale(xf, _sum(rounded(xf * xf, x.dtype)), eps), x, eps)


def bad_accumulator_16bit(x, eps):
    """The running sum of squares is kept in the input's dtype between tiles."""

    def forward(xf):
        total = 0
        for t in tiles(xf.shape[1], 4):
            total = rounded(total + _sum(xf[:, t].square()), x.dtype)
        return _scale(xf, total, eps)

    return _recomputing(forward, x, eps)


def bad_dropped_tail(x, eps):
    """The norm's vector loop leaves out the last D % 8 elements of rows longer than 8."""
    return _recomputing(lambda xf: _scale(xf, _sum(xf[:, : whole_tiles(xf.shape[1], 8)].square()), eps), x, eps)


def bad_zero_row_gradient(x, eps):
    """Clamps after the root, whose derivative makes the gradient of an all-zero row NaN."""
    xf = x.float()
    return (xf / _sum(xf * xf).sqrt().clamp_min(eps)).to(x.dtype)


def bad_detached_norm(x, eps):
    """The backward treats the norm as a constant, and so lacks the projection term."""
    xf = x.float()
    return _scale(xf, _sum(xf * xf).detach(), eps).to(x.dtype)
