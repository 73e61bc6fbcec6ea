"""The original transformer's feed-forward sublayer: a ReLU MLP with biases, a residual, then a layer norm."""

import torch
import torch.nn.functional as F
from kernel_parts import (
    BLOCK,
    blocks,
    split_k,
    standardize,
    standardize_backward,
    welford,
    with_autograd,
    with_backward,
)

WIDTH, HIDDEN = 40, 70
IN_SCALE, OUT_SCALE = WIDTH**-0.5, HIDDEN**-0.5
EPS = 1e-5


def reference(x, w1, b1, w2, b2, gamma, beta):
    """The plain formula."""
    hidden = torch.relu(x @ w1 * IN_SCALE + b1)
    return F.layer_norm(x + hidden @ w2 * OUT_SCALE + b2, (WIDTH,), gamma, beta, EPS)


def _epilogues(store, x, w1, b1, w2, b2, gamma, beta, padding=0, mask_bias=True, dgamma_gain=1.0):
    product = x @ w1 * IN_SCALE
    hidden = store((product + b1).clamp(min=0))
    summed = store(hidden @ w2 * OUT_SCALE) + b2 + x
    normed, rstd = standardize(summed, EPS, padding)

    def backward(g):
        saved = (store(summed) - summed.mean(-1, keepdim=True)) * rstd
        d_sum = standardize_backward(g * gamma, saved, rstd)
        d_branch = store(d_sum)
        active = hidden > 0 if mask_bias else product > 0
        d_hidden = store(d_branch @ w2.T * OUT_SCALE * active)
        dx = d_branch + d_hidden @ w1.T * IN_SCALE
        dw1 = x.T @ d_hidden * IN_SCALE
        dw2 = hidden.T @ d_branch * OUT_SCALE
        return dx, dw1, d_hidden.sum(0), dw2, d_sum.sum(0), (g * saved).sum(0) * dgamma_gain, g.sum(0)

    return normed * gamma + beta, backward


def _one_kernel(store, x, w1, b1, w2, b2, gamma, beta, units=HIDDEN):
    summed = x + b2
    for span in blocks(units):
        hidden = store(torch.relu(x @ w1[:, span] * IN_SCALE + b1[span]))
        summed = summed + hidden @ w2[span] * OUT_SCALE
    return welford(summed, EPS) * gamma + beta


def _separate_products(store, x, w1, b1, w2, b2, gamma, beta):
    hidden = store(torch.relu(store(split_k(x, w1) * IN_SCALE) + b1))
    summed = store(split_k(hidden, w2) * OUT_SCALE) + b2 + x
    mean = summed.mean(-1, keepdim=True)
    variance = (summed.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
    return (summed - mean) * (variance + EPS).rsqrt() * gamma + beta


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_epilogues(*inputs):
    """Bias and ReLU in the first product's epilogue, and an explicit backward from the saved 16-bit sum."""
    return with_backward(_epilogues, inputs)


def ok_one_kernel(*inputs):
    """Blocks of hidden units add into an fp32 row, which Welford's method normalizes."""
    return with_autograd(_one_kernel, inputs)


def ok_separate_products(*inputs):
    """Products stored in 16 bits before their biases, and a norm from one pass of fp32 moments."""
    return with_autograd(_separate_products, inputs)


def bad_last_hidden_block(*inputs):
    """The loop over hidden units misses the last, short block."""
    return with_autograd(_one_kernel, inputs, units=HIDDEN - HIDDEN % BLOCK)


def bad_padding_in_variance_fp16(*inputs):
    """The lanes that pad a row to 64 are centred too, and count towards its variance."""
    return with_backward(_epilogues, inputs, padding=64 - WIDTH)


def bad_backward_mask_without_bias(*inputs):
    """ReLU's mask is taken before the bias is added."""
    return with_backward(_epilogues, inputs, mask_bias=False)


def bad_backward_gamma_gain(*inputs):
    """The gradient of gamma is 2.5% too small."""
    return with_backward(_epilogues, inputs, dgamma_gain=0.975)
