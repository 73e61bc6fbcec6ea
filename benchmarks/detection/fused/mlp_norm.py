"""A ReLU MLP with biases, a residual connection and a layer norm."""

import torch
import torch.nn.functional as F
from fused_tools import in_fp32, kernel, staged, tiles

UP, DOWN, EPS = 24**-0.5, 56**-0.5, 1e-5


def reference(x, w1, b1, w2, b2, gamma, beta):
    """The plain formula."""
    hidden = torch.relu(torch.addmm(b1, x, w1.T, alpha=UP))
    return F.layer_norm(x + torch.addmm(b2, hidden, w2.T, alpha=DOWN), gamma.shape, gamma, beta, EPS)


def _fused(*inputs, correction=0, units=None, mean_term=1.0, db1_gain=1.0):
    def body(low, x, w1, b1, w2, b2, gamma, beta):
        hidden = low(torch.relu(x @ w1.T * UP + b1))
        y = x + hidden[:, :units] @ w2[:, :units].T * DOWN + b2
        mean, rstd = y.mean(-1, keepdim=True), torch.rsqrt(y.var(-1, keepdim=True, correction=correction) + EPS)

        def backward(g):
            unit, d = (low(y) - mean) * rstd, g * gamma
            dy = low(rstd * (d - mean_term * d.mean(-1, keepdim=True) - unit * (d * unit).mean(-1, keepdim=True)))
            dz = low(dy @ w2 * DOWN * (hidden > 0))
            first = dy + dz @ w1 * UP, dz.T @ x * UP, dz.sum(0) * db1_gain
            return *first, dy.T @ hidden * DOWN, dy.sum(0), (g * unit).sum(0), g.sum(0)

        return (y - mean) * rstd * gamma + beta, backward

    return kernel(body, *inputs)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_epilogues(*inputs):
    """Two products with fused epilogues; the backward reads 16-bit activations."""
    return _fused(*inputs)


def ok_split_hidden(*inputs):
    """Two shards of the hidden layer exchange 16-bit partial sums; the norm takes one pass."""

    def body(low, x, w1, b1, w2, b2, gamma, beta):
        shards = (low(torch.relu(x @ w1[t].T * UP + b1[t])) @ w2[:, t].T * DOWN for t in tiles(len(w1), 28))
        y = x + b2 + sum(low(shard) for shard in shards)
        mean = y.mean(-1, keepdim=True)
        return (y - mean) * torch.rsqrt((y * y).mean(-1, keepdim=True) - mean * mean + EPS) * gamma + beta

    return staged(body, *inputs)


def bad_unbiased_variance(*inputs):
    """The variance divides by n - 1, which shrinks the normalised values by 2.1%."""
    return _fused(*inputs, correction=1)


def bad_last_hidden_unit(*inputs):
    """The second product misses the last hidden unit."""
    return _fused(*inputs, units=-1)


def bad_backward_mean_term(*inputs):
    """The norm's backward lacks the mean's term."""
    return _fused(*inputs, mean_term=0.0)


def bad_backward_bias_gain(*inputs):
    """The gradient of b1 is 2.5% too large."""
    return _fused(*inputs, db1_gain=1.025)
