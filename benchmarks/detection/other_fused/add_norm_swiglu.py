"""A residual add, an RMSNorm and a SwiGLU projection. The new residual is returned too."""

import torch
import torch.nn.functional as F
from tile_parts import silu_slope, split_k, tiles, with_autograd, with_backward

EPS, SCALE = 1e-5, 56**-0.5


def reference(x, residual, weight, w_gate, w_up):
    """Llama's block, with the norm in fp32."""
    residual = x + residual
    h = residual.float()
    normed = weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)
    return F.silu(F.linear(normed, w_gate) * SCALE) * (F.linear(normed, w_up) * SCALE), residual


def _row_tiles(store, x, residual, weight, w_gate, w_up, residual_stream=True):
    h = store(x + residual)
    rstd = (h.square().mean(-1, keepdim=True) + EPS).rsqrt()

    def recompute(span):
        unit = h[span] * rstd[span]
        normed = store(unit * weight)
        return unit, normed, normed @ w_gate.T * SCALE, normed @ w_up.T * SCALE

    def backward(g, g_residual):
        dh, d_weight, dw_gate, dw_up = torch.empty_like(h), 0, 0, 0
        for span in tiles(len(h)):
            unit, normed, gate, up = recompute(span)
            d_gate, d_up = store(g[span] * up * silu_slope(gate)), store(g[span] * F.silu(gate))
            dw_gate, dw_up = dw_gate + d_gate.T @ normed * SCALE, dw_up + d_up.T @ normed * SCALE
            d_normed = store((d_gate @ w_gate + d_up @ w_up) * SCALE)
            d_weight = d_weight + (d_normed * unit).sum(0)
            d_unit = d_normed * weight
            dh[span] = rstd[span] * (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True))
        return dh + g_residual if residual_stream else dh, dh + g_residual, d_weight, dw_gate, dw_up

    out = torch.cat([F.silu(gate) * up for _, _, gate, up in map(recompute, tiles(len(h)))])
    return (out, h), backward


def _interleaved(store, x, residual, weight, w_gate, w_up, eps_outside=False, low_squares=False):
    h = store(x + residual)
    mean_square = (store(h.square()) if low_squares else h.square()).mean(-1, keepdim=True)
    rms = mean_square.sqrt() + EPS if eps_outside else (mean_square + EPS).sqrt()
    normed = store(store(h / rms) * weight)
    packed = torch.stack([w_gate, w_up], 1).flatten(0, 1)
    both = torch.cat([store(normed @ packed[span].T * SCALE) for span in tiles(len(packed), 32)], -1)
    return store(F.silu(both[:, 0::2])) * both[:, 1::2], h


def _split_width(store, x, residual, weight, w_gate, w_up, out_gain=1.0):
    h = x + residual
    squares = sum(h[:, span].square().sum(-1, keepdim=True) for span in tiles(h.shape[1]))
    normed = store(h * (squares / h.shape[1] + EPS).rsqrt() * weight)
    gate, up = split_k(normed, w_gate.T) * SCALE, split_k(normed, w_up.T) * SCALE
    return gate * gate.sigmoid() * up * out_gain, h


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_row_tiles(*inputs):
    """One kernel for each tile of rows, with two accumulators and an explicit backward that recomputes them."""
    return with_backward(_row_tiles, inputs)


def ok_interleaved(*inputs):
    """A norm kernel, one GEMM on interleaved gate and up weights, and an activation, with 16 bits between them."""
    return with_autograd(_interleaved, inputs)


def ok_split_width(*inputs):
    """The norm reads the fp32 sum, and its statistic and both products are split along the width."""
    return with_autograd(_split_width, inputs)


def bad_epsilon_outside_root(*inputs):
    """Epsilon is added after the square root, which shows on tiny inputs (x and residual scaled by 0.001)."""
    return with_autograd(_interleaved, inputs, eps_outside=True)


def bad_squares_overflow_fp16(*inputs):
    """The squares are taken in 16 bits, and overflow on large inputs (x and residual scaled by 100)."""
    return with_autograd(_interleaved, inputs, low_squares=True)


def bad_output_gain(*inputs):
    """The projected output is 2% too large, and the residual is right."""
    return with_autograd(_split_width, inputs, out_gain=1.02)


def bad_backward_residual_stream(*inputs):
    """The returned residual's gradient reaches the old residual, but not x."""
    return with_backward(_row_tiles, inputs, residual_stream=False)
