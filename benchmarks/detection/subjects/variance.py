"""Unbiased variance over the last dim."""

import torch
from reduction_tools import chunks, kernel, tree_sum, welford


def _centred(x):
    return x - x.mean(-1, keepdim=True)


def _backward(grad, out, x):
    return _centred(x.float()) * (grad[..., None] * (2 / (x.shape[-1] - 1)))


def reference(x):
    """The plain formula."""
    return _centred(x).square().sum(-1) / (x.shape[-1] - 1)


def ok_torch(x):
    """Torch's own op."""
    return torch.var(x, -1)


def ok_two_pass(x):
    """Two passes with tree sums and reciprocal multiplies."""
    v, n = x.float(), x.shape[-1]
    d = v - tree_sum(v) * (1 / n)
    return (tree_sum(d * d).squeeze(-1) * (1 / (n - 1))).to(x.dtype)


def ok_welford(x):
    """Merges chunk statistics by Chan's formula, and recomputes the mean in the backward."""
    return kernel(lambda x: (welford(x.float())[1].squeeze(-1) / (x.shape[-1] - 1)).to(x.dtype), _backward, x)


def ok_recentred(x):
    """Centres twice, which removes the rounding error of the first mean."""
    return (_centred(_centred(x.float())).square().sum(-1) / (x.shape[-1] - 1)).to(x.dtype)


def bad_one_pass(x):
    """Subtracts the squared sum from the sum of squares, which cancels where the mean is large."""
    v, n = x.float(), x.shape[-1]
    return ((v.square().sum(-1) - v.sum(-1).square() / n).clamp_min(0) / (n - 1)).to(x.dtype)


def bad_biased_long_rows(x):
    """The split path for rows over 64 divides by N, not N - 1."""
    n = x.shape[-1]
    return (_centred(x.float()).square().sum(-1) / (n if n > 64 else n - 1)).to(x.dtype)


def bad_square_overflow_fp16(x):
    """Holds the squared deviations in the input's dtype, so they overflow where the variance would not."""

    def forward(x):
        return (_centred(x.float()).square().to(x.dtype).float().sum(-1) / (x.shape[-1] - 1)).to(x.dtype)

    return kernel(forward, _backward, x)


def bad_rounded_mean_16bit(x):
    """The first pass hands over the mean in the input's dtype."""
    v = x.float()
    mean = v.detach().mean(-1, keepdim=True).to(x.dtype)
    return ((v - mean).square().sum(-1) / (x.shape[-1] - 1)).to(x.dtype)


def bad_merge_term(x):
    """Adds the chunks' squared deviations without the term for the differences of their means."""
    m2 = sum(_centred(part).square().sum(-1) for part in chunks(x.float(), 1024))
    return (m2 / (x.shape[-1] - 1)).to(x.dtype)


def bad_backward_count(x):
    """The backward divides by N, not N - 1."""

    def backward(grad, out, x):
        return _centred(x.float()) * (grad[..., None] * (2 / x.shape[-1]))

    return kernel(lambda x: reference(x.float()).to(x.dtype), backward, x)
