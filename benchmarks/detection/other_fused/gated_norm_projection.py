"""Mamba-2's last steps: a silu gate, an RMSNorm in groups, and the output projection."""

import torch
import torch.nn.functional as F
from tile_parts import TILE, silu_slope, tiles, with_autograd, with_backward

GROUPS, EPS = 3, 1e-5


def reference(x, z, weight, w):
    """Gate and normalise in fp32, and project in the model's dtype."""
    y = (x.float() * F.silu(z.float())).unflatten(-1, (GROUPS, -1))
    y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + EPS)
    return F.linear((y.flatten(-2) * weight.float()).to(x.dtype), w)


def _groups(width):
    return tiles(width, width // GROUPS)


def _norm_then_gemm(store, x, z, weight, w, low_accumulator=False, d_weight_tail=True):
    y = (x * F.silu(z)).unflatten(-1, (GROUPS, -1))
    rstd = (y.square().mean(-1, keepdim=True) + EPS).rsqrt()
    unit = y * rstd
    normed = store(unit.flatten(1) * weight)
    out = 0
    for span in tiles(x.shape[1]):
        out = out + normed[:, span] @ w[:, span].T
        if low_accumulator:
            out = store(out)

    def backward(g):
        d_normed = g @ w
        d_unit = (d_normed * weight).view_as(unit)
        dy = (rstd * (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True))).flatten(1)
        rows = len(x) if d_weight_tail else len(x) // TILE * TILE
        d_weight = sum((d_normed[span] * unit[span].flatten(1)).sum(0) for span in tiles(rows))
        return dy * F.silu(z), dy * x * silu_slope(z), d_weight, g.T @ normed

    return out, backward


def _group_shards(store, x, z, weight, w, centred=False):
    partials = []
    for group in _groups(x.shape[1]):
        y = x[:, group] * z[:, group] * z[:, group].sigmoid()
        spread = y - y.mean(-1, keepdim=True) if centred else y
        rms = (spread.square().sum(-1, keepdim=True) / y.shape[1] + EPS).sqrt()
        partials.append(store(y / rms * weight[group]) @ w[:, group].T)
    return torch.stack(partials).sum(0)


def _streamed(store, x, z, weight, w, rescale_last=True):
    out = 0
    for group in _groups(x.shape[1]):
        y, gains, columns = x[:, group] * F.silu(z[:, group]), weight[group], w[:, group]
        squares, partial, running = 0, 0, None
        for span in tiles(y.shape[1], 64):
            squares = squares + y[:, span].square().sum(-1, keepdim=True)
            rstd = (squares / span.stop + EPS).rsqrt()
            if running is not None and (rescale_last or span.stop < y.shape[1]):
                partial = partial * (rstd / running)
            running = rstd
            partial = partial + store(y[:, span] * running * gains[span]) @ columns[:, span].T
        out = out + partial
    return out, lambda g: _norm_then_gemm(store, x, z, weight, w)[1](g)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_norm_then_gemm(*inputs):
    """A gated norm as the prologue of a tiled GEMM, with an explicit backward."""
    return with_backward(_norm_then_gemm, inputs)


def ok_group_shards(*inputs):
    """Each group is normalised and projected alone, and the fp32 partial outputs are added."""
    return with_autograd(_group_shards, inputs)


def ok_streamed(*inputs):
    """One pass that scales each operand by the running statistic, and rescales the accumulator as that changes."""
    return with_backward(_streamed, inputs)


def bad_low_accumulator(*inputs):
    """The GEMM's accumulator is rounded to 16 bits after each tile."""
    return with_backward(_norm_then_gemm, inputs, low_accumulator=True)


def bad_last_tile_rescale(*inputs):
    """The accumulator is not rescaled for a group's last, short tile."""
    return with_backward(_streamed, inputs, rescale_last=False)


def bad_centred_variance(*inputs):
    """The statistic is a layer norm's variance about the mean, which shows on positive inputs."""
    return with_autograd(_group_shards, inputs, centred=True)


def bad_backward_row_tail(*inputs):
    """The gradient of the norm's weight lacks the last, short tile of rows."""
    return with_backward(_norm_then_gemm, inputs, d_weight_tail=False)
