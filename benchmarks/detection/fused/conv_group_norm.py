"""A padded 1-D convolution of width 3, a group norm and SiLU."""

import torch
import torch.nn.functional as F
from fused_tools import in_fp32, kernel, silu_slope, staged

SCALE, GROUPS, EPS = 48**-0.5, 4, 1e-5


def reference(x, w, gamma, beta):
    """The plain formula."""
    return F.silu(F.group_norm(F.conv1d(x, w, padding=1) * SCALE, GROUPS, gamma, beta, EPS))


def _grouped(y):
    return y.reshape(len(y), GROUPS, -1)


def _fused(*inputs, padding="constant", counted=49, variance_term=1.0, dgamma_gain=1.0):
    def body(low, x, w, gamma, beta):
        columns = F.pad(x, (1, 1), padding).unfold(2, 3, 1)
        y = torch.einsum("bctk,ock->bot", columns, w) * SCALE
        share = y.shape[-1] / counted
        mean = _grouped(y).mean(-1, keepdim=True) * share
        rstd = torch.rsqrt(_grouped(y * y).mean(-1, keepdim=True) * share - mean * mean + EPS)
        unit = (_grouped(low(y)) - mean) * rstd
        z = unit.reshape(y.shape) * gamma[:, None] + beta[:, None]

        def backward(g):
            dz = g * silu_slope(z)
            d = _grouped(dz * gamma[:, None])
            d = d - d.mean(-1, keepdim=True) - variance_term * unit * (d * unit).mean(-1, keepdim=True)
            dy = low(d * rstd).reshape(y.shape)
            dx, dw = F.conv_transpose1d(dy, w, padding=1), torch.einsum("bot,bctk->ock", dy, columns)
            return dx * SCALE, dw * SCALE, (dz * unit.reshape(y.shape)).sum((0, 2)) * dgamma_gain, dz.sum((0, 2))

        return F.silu(z), backward

    return kernel(body, *inputs)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_implicit_gemm(*inputs):
    """One product that takes the statistics from its accumulators and stores 16 bits."""
    return _fused(*inputs)


def ok_folded_affine(*inputs):
    """A product for each tap; the norm is folded into one scale and shift for each channel."""

    def body(low, x, w, gamma, beta):
        padded = F.pad(x, (1, 1))
        y = low(sum(w[..., i] @ padded[..., i : i + x.shape[-1]] for i in range(3)) * SCALE)
        var, mean = (t.repeat_interleave(len(w) // GROUPS, 1) for t in torch.var_mean(_grouped(y), -1, correction=0))
        scale = gamma * torch.rsqrt(var + EPS)
        return F.silu(low(y * scale[..., None] + (beta - mean * scale)[..., None]))

    return staged(body, *inputs)


def bad_clamped_halo(*inputs):
    """Loads beyond the ends are clamped, not masked."""
    return _fused(*inputs, padding="replicate")


def bad_padded_count(*inputs):
    """The statistics divide by the length padded to a multiple of 4."""
    return _fused(*inputs, counted=52)


def bad_backward_variance_term(*inputs):
    """The norm's backward lacks the variance's term."""
    return _fused(*inputs, variance_term=0.0)


def bad_backward_gamma_gain(*inputs):
    """The gradient of gamma is 2.5% too small."""
    return _fused(*inputs, dgamma_gain=0.975)
