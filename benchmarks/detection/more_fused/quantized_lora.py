"""A frozen linear layer of 4-bit codes, with a scale and a zero point to a group, plus a low-rank adapter."""

import torch
from kernel_parts import blocks, positions, split_k, with_autograd, with_backward

GROUP = 32
ADAPTER_SCALE = 1 / 64


def reference(x, codes, zeros, scales, a, b):
    """Dequantize the whole weight, and add the adapter's output."""
    width = x.shape[-1]
    zeros = zeros.repeat_interleave(GROUP, dim=0)[:width]
    scales = scales.repeat_interleave(GROUP, dim=0)[:width]
    weight = (codes - zeros).to(x.dtype) * scales
    return x @ weight + (x @ a) @ b * ADAPTER_SCALE


def _weight(codes, zeros, scales, tail_group=True):
    group = positions(len(codes), codes) // GROUP
    scale_group = group if tail_group else group.clamp(max=len(codes) // GROUP - 1)
    return (codes - zeros[group]) * scales[scale_group]


def _fused(store, x, codes, zeros, scales, a, b, tail_group=True, adapter_dx=True, db_gain=1.0):
    thin = store(x @ a)

    def backward(g):
        d_thin = store(g @ b.T * ADAPTER_SCALE)
        dx = g @ store(_weight(codes, zeros, scales, tail_group)).T
        if adapter_dx:
            dx = store(dx) + d_thin @ a.T
        return dx, None, None, None, x.T @ d_thin, thin.T @ g * ADAPTER_SCALE * db_gain

    base = split_k(x, store(_weight(codes, zeros, scales, tail_group)), GROUP)
    return store(base) + thin @ b * ADAPTER_SCALE, backward


def _scaled_after(store, x, codes, zeros, scales, a, b):
    out = store(x @ a) @ b * ADAPTER_SCALE
    for group, span in enumerate(blocks(len(codes), GROUP)):
        raw = x[:, span] @ codes[span].to(x.dtype)
        offset = x[:, span].sum(-1, keepdim=True) * zeros[group]
        out = out + (raw - offset) * scales[group]
    return out


def _merged(store, x, codes, zeros, scales, a, b):
    return x @ store(_weight(codes, zeros, scales) + a @ b * ADAPTER_SCALE)


def _narrow_accumulator(store, *inputs):
    x, codes, zeros, scales, a, b = inputs
    _, backward = _fused(store, *inputs)
    out = store(store(x @ a) @ b * ADAPTER_SCALE)
    for column, row in zip(x.T, store(_weight(codes, zeros, scales)), strict=True):
        out = store(out + torch.outer(column, row))
    return out, backward


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_dequantized_tiles(*inputs):
    """Groups are dequantized to 16 bits on the way to the product, and again in the backward."""
    return with_backward(_fused, inputs)


def ok_scaled_after(*inputs):
    """The product runs on raw codes, and each group's zero point and scale are applied to its sum."""
    return with_autograd(_scaled_after, inputs)


def ok_merged(*inputs):
    """The adapter is merged into one 16-bit weight."""
    return with_autograd(_merged, inputs)


def bad_last_group_scale(*inputs):
    """The last, short group takes the scales of the group before it."""
    return with_backward(_fused, inputs, tail_group=False)


def bad_narrow_accumulator(*inputs):
    """The forward accumulates in 16 bits."""
    return with_backward(_narrow_accumulator, inputs)


def bad_backward_adapter_path(*inputs):
    """The gradient of x lacks the adapter's term."""
    return with_backward(_fused, inputs, adapter_dx=False)


def bad_backward_adapter_gain(*inputs):
    """The gradient of b is 2% too large."""
    return with_backward(_fused, inputs, db_gain=1.02)
