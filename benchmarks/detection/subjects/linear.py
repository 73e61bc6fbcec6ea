"""x @ weight.T + bias."""

import torch.nn.functional as F
from layer_tools import as_if_contiguous, kernel, rounded, tf32, tiles, truncated, whole_tiles


def reference(x, weight, bias):
    """The plain formula."""
    return x @ weight.T + bias


def _fp32(x, weight, bias):
    """The result before its rounding."""
    return x.float() @ weight.float().T + bias.float()


def _forward(x, weight, bias):
    """The result, rounded once."""
    return _fp32(x, weight, bias).to(x.dtype)


def ok_torch(x, weight, bias):
    """Torch's own op."""
    return F.linear(x, weight, bias)


def ok_split_k(x, weight, bias):
    """Split-K: fp32 partial products are added last to first, on top of the bias."""
    xf, wf, acc = x.float(), weight.float(), bias.float()
    for t in reversed(tiles(x.shape[1])):
        acc = acc + xf[:, t] @ wf[:, t].T
    return acc.to(x.dtype)


def ok_multiply_reduce(x, weight, bias):
    """Elementwise fp32 products and a reduction, as in a GEMV kernel."""
    return ((x.float()[:, None] * weight.float()).sum(-1) + bias.float()).to(x.dtype)


def ok_tiled_backward(x, weight, bias):
    """A hand-written backward that sums the weight and bias gradients over row tiles in fp32."""

    def backward(g, out, x, w, b):
        rows = tiles(len(x))
        return g @ w, sum(g[t].T @ x[t] for t in rows), sum(g[t].sum(0) for t in rows)

    return kernel(_forward, backward, x, weight, bias)


def bad_accumulator_16bit(x, weight, bias):
    """The accumulator is kept in the input's dtype between K tiles."""
    xf, wf, acc = x.float(), weight.float(), bias.float()
    for t in tiles(x.shape[1]):
        acc = rounded(acc + xf[:, t] @ wf[:, t].T, x.dtype)
    return acc.to(x.dtype)


def bad_tf32_fp32(x, weight, bias):
    """The operands are silently rounded to TF32."""
    return _fp32(tf32(x), tf32(weight), bias).to(x.dtype)


def bad_dropped_tail(x, weight, bias):
    """Beyond one tile, the last K % 256 columns are left out."""
    k = whole_tiles(x.shape[1], 256)
    return _forward(x[:, :k], weight[:, :k], bias)


def bad_truncation_16bit(x, weight, bias):
    """The epilogue's cast rounds towards zero."""
    return truncated(_fp32(x, weight, bias), x.dtype)


def bad_weight_strides(x, weight, bias):
    """The weight is read as if it were contiguous."""
    return _forward(x, as_if_contiguous(weight), bias)


def bad_weight_grad_atomics_16bit(x, weight, bias):
    """Each row tile adds its share of the weight gradient into a buffer of the input's dtype."""
    dtype = x.dtype

    def backward(g, out, x, w, b):
        dw = 0
        for t in tiles(len(x)):
            dw = (dw + g[t].T @ x[t]).to(dtype).float()
        return g @ w, dw, g.sum(0)

    return kernel(_forward, backward, x, weight, bias)
