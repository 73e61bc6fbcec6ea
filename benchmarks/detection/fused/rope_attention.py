"""RMS norm of queries and keys, rotary embedding, then causal attention."""

import torch
import torch.nn.functional as F
from fused_tools import causal, flash_attention, in_fp32, rms_norm, rms_normalized

SCALE = 32**-0.5


def _angles(x, start=0):
    length, half = x.shape[-2], x.shape[-1] // 2
    rates = 10000.0 ** (-torch.arange(half, dtype=torch.float64) / half)
    return torch.arange(start, start + length, dtype=torch.float64)[:, None] * rates


def _rope(x, start=0):
    angles, (a, b) = _angles(x, start), x.chunk(2, -1)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def reference(q, k, v, wq, wk):
    """The plain formula."""
    q, k = _rope(rms_normalized(q) * wq), _rope(rms_normalized(k) * wk)
    return torch.softmax(causal(q @ k.mT * SCALE), -1) @ v


def _kernels(q, k, v, wq, wk, scale=SCALE, key_start=0, projection=True, dw_gain=1.0):
    q = in_fp32(_rope, rms_norm(q, wq, dw_gain=dw_gain))
    k = in_fp32(lambda k: _rope(k, key_start), rms_norm(k, wk, projection))
    return flash_attention(q, k, v, scale)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_three_kernels(*inputs):
    """Norm, rotation and flash attention, with 16-bit tensors between them."""
    return _kernels(*inputs)


def ok_complex_sdpa(q, k, v, wq, wk):
    """One prologue normalises and rotates by a complex product; torch's attention follows."""

    def prologue(x, w):
        z = torch.complex(*F.rms_norm(x, w.shape, w, 1e-6).chunk(2, -1))
        return torch.view_as_real(z * torch.exp(1j * _angles(x)).to(z)).flatten(-2)

    q, k = in_fp32(prologue, q, wq), in_fp32(prologue, k, wk)
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]


def bad_scale(*inputs):
    """The scores' scale is that of a head of 36, not 32."""
    return _kernels(*inputs, scale=1 / 6)


def bad_key_position(*inputs):
    """Key positions start at 1 and query positions at 0."""
    return _kernels(*inputs, key_start=1)


def bad_backward_norm_term(*inputs):
    """The key norm's backward treats the root as a constant."""
    return _kernels(*inputs, projection=False)


def bad_backward_weight_gain(*inputs):
    """The gradient of wq is 3% too large."""
    return _kernels(*inputs, dw_gain=1.03)
