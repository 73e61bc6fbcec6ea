"""Layer norm over the last dim of a matrix, with weight and bias."""

import torch
import torch.nn.functional as F
from reduction_tools import kernel, pad, running_sum, tree_sum, welford


def _mean(x):
    return x.mean(-1, keepdim=True)


def _affine(normed, w, b):
    return (normed * w.float() + b.float()).to(w.dtype)


def _fused(x, w, b, eps, accumulator=torch.float32, mean_term=True, stats=None):
    """A forward and a recomputing backward. The options are where the variants differ."""

    def normalise(x):
        v = x.float()
        if stats:
            mean, m2 = stats(v)
            var = m2 / v.shape[-1]
        else:
            mean = _mean(v)
            var = _mean((v - mean).square())
        rstd = (var + eps).rsqrt()
        return (v - mean) * rstd, rstd

    def backward(grad, out, x, w, b):
        normed, rstd = normalise(x)
        h = grad * w.float()
        dx = h - normed * _mean(h * normed)
        if mean_term:
            dx = dx - _mean(h)
        dw, db = (running_sum(terms.T, accumulator).squeeze(-1) for terms in (grad * normed, grad))
        return dx * rstd, dw, db

    return kernel(lambda x, w, b: _affine(normalise(x)[0], w, b), backward, x, w, b)


def reference(x, w, b, eps):
    """The plain formula."""
    d = x - _mean(x)
    return d / (_mean(d.square()) + eps).sqrt() * w + b


def ok_torch(x, w, b, eps):
    """Torch's own op."""
    return F.layer_norm(x, x.shape[-1:], w, b, eps)


def ok_two_pass(x, w, b, eps):
    """Two passes with tree sums, and a division by the root."""
    v, n = x.float(), x.shape[-1]
    d = v - tree_sum(v) / n
    return _affine(d / (tree_sum(d * d) / n + eps).sqrt(), w, b)


def ok_welford(x, w, b, eps):
    """Merges chunk statistics by Chan's formula, in the forward and again in the backward."""
    return _fused(x, w, b, eps, stats=welford)


def ok_fused_backward(x, w, b, eps):
    """A hand-written backward that recomputes the statistics, and adds row blocks in fp32."""
    return _fused(x, w, b, eps)


def bad_eps_outside(x, w, b, eps):
    """Adds eps to the standard deviation, not to the variance."""
    v = x.float()
    d = v - _mean(v)
    std = torch.linalg.vector_norm(d, dim=-1, keepdim=True) * x.shape[-1] ** -0.5
    return _affine(d / (std + eps), w, b)


def bad_one_pass(x, w, b, eps):
    """Takes the variance as E[x^2] - E[x]^2, which cancels where the mean is large."""
    v = x.float()
    mean = _mean(v)
    return _affine((v - mean) * ((_mean(v * v) - mean * mean).clamp_min(0) + eps).rsqrt(), w, b)


def bad_unbiased(x, w, b, eps):
    """Divides the variance by N - 1, not N."""
    v = x.float()
    d = v - _mean(v)
    return _affine(d * (d.square().sum(-1, keepdim=True) / max(x.shape[-1] - 1, 1) + eps).rsqrt(), w, b)


def bad_padded_variance(x, w, b, eps):
    """Does not mask the padding to a multiple of 4 after centring, so each pad adds the squared mean."""
    v = x.float()
    mean = _mean(v)
    var = (pad(v, 4) - mean).square().sum(-1, keepdim=True) / x.shape[-1]
    return _affine((v - mean) * (var + eps).rsqrt(), w, b)


def bad_backward_accumulator_16bit(x, w, b, eps):
    """Accumulates the weight and bias gradients over row blocks in the input's dtype."""
    return _fused(x, w, b, eps, accumulator=x.dtype)


def bad_backward_mean_term(x, w, b, eps):
    """The input's gradient lacks the term that comes through the mean."""
    return _fused(x, w, b, eps, mean_term=False)
