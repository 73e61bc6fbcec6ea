"""A diffusion transformer's branch: a layer norm shifted and scaled by a condition, a projection, a gated residual."""

import torch
import torch.nn.functional as F
from kernel_parts import (
    BLOCK,
    positions,
    split_k,
    standardize,
    standardize_backward,
    welford,
    with_autograd,
    with_backward,
)

CONDITION_SCALE, SCALE = 24**-0.5, 40**-0.5
EPS = 1e-6


def reference(x, condition, w_condition, w):
    """The plain formula, with the norm in fp32."""
    modulation = F.linear(F.silu(condition), w_condition) * CONDITION_SCALE
    shift, scale, gate = modulation.unsqueeze(1).chunk(3, dim=-1)
    normed = F.layer_norm(x.float(), x.shape[-1:], eps=EPS).to(x.dtype)
    return x + gate * (F.linear(normed * (1 + scale) + shift, w) * SCALE)


def _modulation(store, condition, w_condition):
    return store(store(F.silu(condition)) @ w_condition.T * CONDITION_SCALE)


def _fused(store, x, condition, w_condition, w, correction=0, mean_term=True, dw_gain=1.0):
    shift, scale, gate = _modulation(store, condition, w_condition)[:, None].chunk(3, -1)
    normed, rstd = standardize(x, EPS, correction=correction)
    hidden = store(normed * (1 + scale) + shift)
    branch = store(hidden @ w.T * SCALE)

    def backward(g):
        d_branch = store(g * gate)
        d_hidden = store(d_branch @ w * SCALE)
        dx = g + standardize_backward(d_hidden * (1 + scale), normed, rstd, mean_term)
        d_modulation = store(torch.cat([d_hidden, d_hidden * normed, g * branch], -1).sum(1))
        sigmoid = condition.sigmoid()
        slope = sigmoid + condition * sigmoid * (1 - sigmoid)
        d_condition = store(d_modulation @ w_condition * CONDITION_SCALE) * slope
        dw_condition = d_modulation.T @ store(condition * sigmoid) * CONDITION_SCALE
        dw = d_branch.flatten(0, 1).T @ hidden.flatten(0, 1) * SCALE
        return dx, d_condition, dw_condition, dw * dw_gain

    return x + gate * branch, backward


def _flat_rows(store, x, condition, w_condition, w, rows_per_lookup=1):
    rows = x.flatten(0, 1)
    sample = positions(len(rows), x) // rows_per_lookup * rows_per_lookup // x.shape[1]
    shift, scale, gate = _modulation(store, condition, w_condition)[sample].chunk(3, -1)
    hidden = store(torch.addcmul(shift, welford(rows, EPS), 1 + scale))
    return (rows + gate * split_k(hidden, w.T) * SCALE).reshape(x.shape)


def _folded(store, x, condition, w_condition, w):
    shift, scale, gate = _modulation(store, condition, w_condition)[:, None].chunk(3, -1)
    weights = store(w * (1 + scale))
    normed = store(standardize(x, EPS)[0])
    return x + gate * (normed @ weights.mT + shift @ w.T) * SCALE


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fused(*inputs):
    """The norm and its modulation in one kernel, with an explicit backward."""
    return with_backward(_fused, inputs)


def ok_flat_rows(*inputs):
    """Welford statistics on flattened rows, with the gate and the residual in the product's epilogue."""
    return with_autograd(_flat_rows, inputs)


def ok_folded(*inputs):
    """Each sample's scale is folded into the weight, and its shift into a bias."""
    return with_autograd(_folded, inputs)


def bad_block_spans_samples(*inputs):
    """A block of rows uses its first row's condition, even where it runs into the next sample."""
    return with_autograd(_flat_rows, inputs, rows_per_lookup=BLOCK)


def bad_unbiased_variance(*inputs):
    """The variance is divided by one less than the width."""
    return with_backward(_fused, inputs, correction=1)


def bad_backward_mean_term(*inputs):
    """The norm's gradient lacks the term of the mean."""
    return with_backward(_fused, inputs, mean_term=False)


def bad_backward_weight_gain(*inputs):
    """The gradient of w is 3% too large."""
    return with_backward(_fused, inputs, dw_gain=1.03)
