"""A pre-norm transformer block: causal attention with two heads, then a GELU MLP."""

import torch
import torch.nn.functional as F
from fused_tools import causal, flash_attention, in_fp32, online_softmax, rms_norm, rms_normalized, staged, tiles

SCALE = 0.25


def _heads(qkv):
    return qkv.unflatten(1, (3, 2, -1)).permute(1, 2, 0, 3)


def _merged(heads):
    return heads.transpose(0, 1).flatten(1)


def reference(x, norm1, wqkv, wo, norm2, up, down):
    """The plain formula."""
    q, k, v = _heads(rms_normalized(x) * norm1 @ wqkv)
    x = x + _merged(torch.softmax(causal(q @ k.mT * SCALE), -1) @ v) @ wo
    return x + F.gelu(rms_normalized(x) * norm2 @ up) @ down


def _kernels(x, norm1, wqkv, wo, norm2, up, down, scale=SCALE, gain=1.0, last_query_tile=True, projection=True):
    q, k, v = _heads(rms_norm(x, norm1) @ wqkv)
    x = torch.addmm(x, _merged(flash_attention(q, k, v, scale, last_query_tile)), wo)
    hidden = in_fp32(lambda y, up: F.gelu(y @ up), rms_norm(x, norm2, projection), up)
    return torch.addmm(x, hidden, down, beta=gain, alpha=gain)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_kernels(*inputs):
    """Norm kernels, flash attention and products with epilogues, with 16-bit tensors between them."""
    return _kernels(*inputs)


def ok_folded_norms(*inputs):
    """One kernel with an fp32 residual, the norms' weights folded into the matrices, and a tiled MLP."""

    def body(low, x, norm1, wqkv, wo, norm2, up, down):
        q, k, v = _heads(low(low(rms_normalized(x)) @ low(norm1[:, None] * wqkv)))
        x = x + low(_merged(online_softmax(low, causal(q @ k.mT * SCALE), v)[0])) @ wo
        y, up = low(rms_normalized(x)), low(norm2[:, None] * up)
        return x + sum(low(F.gelu(y @ up[:, t])) @ down[t] for t in tiles(len(down)))

    return staged(body, *inputs)


def bad_scale(*inputs):
    """The scores' scale is that of a head of 18, not 16."""
    return _kernels(*inputs, scale=18**-0.5)


def bad_output_gain(*inputs):
    """The output is 2.5% too large."""
    return _kernels(*inputs, gain=1.025)


def bad_backward_last_query_tile(*inputs):
    """The gradient of the keys misses the last tile of queries."""
    return _kernels(*inputs, last_query_tile=False)


def bad_backward_norm_term(*inputs):
    """The second norm's backward treats the root as a constant."""
    return _kernels(*inputs, projection=False)
