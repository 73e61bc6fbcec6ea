"""RMS norm over the last dim of a matrix, with weight."""

import torch
import torch.nn.functional as F
from reduction_tools import kernel, misread, tree_sum, truncate, whole_vectors


def _rstd(v, eps):
    return (v.square().mean(-1, keepdim=True) + eps).rsqrt()


def _plain(x, w, eps):
    v = x.float()
    return v * _rstd(v, eps) * w.float()


def _fused(x, w, eps, rstd=_rstd, rows=lambda terms: terms):
    """A forward with the given rstd, and a recomputing backward whose weight gradient sums the given rows."""

    def forward(x, w):
        v = x.float()
        return (v * rstd(v, eps) * w.float()).to(x.dtype)

    def backward(grad, out, x, w):
        v = x.float()
        r = _rstd(v, eps)
        normed, h = v * r, grad * w.float()
        return (h - normed * (h * normed).mean(-1, keepdim=True)) * r, rows((grad * normed).T).sum(-1)

    return kernel(forward, backward, x, w)


def reference(x, w, eps):
    """The plain formula."""
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * w


def ok_torch(x, w, eps):
    """Torch's own op."""
    return F.rms_norm(x, x.shape[-1:], w, eps)


def ok_tree(x, w, eps):
    """Uses a tree sum, applies the weight first, and divides by the root."""
    v = x.float()
    return (v * w.float() / (tree_sum(v * v) * (1 / x.shape[-1]) + eps).sqrt()).to(x.dtype)


def ok_cast_before_weight(x, w, eps):
    """Rounds the normalised value to the input's dtype before the weight, as Llama does."""
    v = x.float()
    return (v * _rstd(v, eps)).to(x.dtype) * w


def ok_fused_backward(x, w, eps):
    """A hand-written backward that recomputes the statistic."""
    return _fused(x, w, eps)


def bad_eps_in_sum(x, w, eps):
    """Adds eps to the sum of squares, before the division by N."""
    v = x.float()
    return (v * ((v.square().sum(-1, keepdim=True) + eps) / x.shape[-1]).rsqrt() * w.float()).to(x.dtype)


def bad_square_overflow_fp16(x, w, eps):
    """Squares in the input's dtype, which overflows from 256."""

    def rstd(v, eps):
        return (v.square().to(x.dtype).float().mean(-1, keepdim=True) + eps).rsqrt()

    return _fused(x, w, eps, rstd=rstd)


def bad_truncate_16bit(x, w, eps):
    """Stores the result by truncation."""
    return truncate(_plain(x, w, eps), x.dtype)


def bad_fast_rsqrt_fp32(x, w, eps):
    """Takes rsqrt from the integer trick and two Newton steps, which leaves it up to 5e-6 too low."""

    def rstd(v, eps):
        a = v.square().mean(-1, keepdim=True) + eps
        r = (0x5F3759DF - (a.view(torch.int32) >> 1)).view(torch.float32)
        for _ in range(2):
            r = r * (1.5 - 0.5 * a * r * r)
        return r

    return _fused(x, w, eps, rstd=rstd)


def bad_weight_stride(x, w, eps):
    """Honours the input's strides, but takes the weight to be contiguous."""
    return _plain(x, misread(w), eps).to(x.dtype)


def bad_backward_dropped_rows(x, w, eps):
    """With over 64 rows, the weight's gradient omits those beyond the last whole group of 4."""
    return _fused(x, w, eps, rows=lambda terms: whole_vectors(terms, 4, 64))
