"""An RMS norm, a GeGLU MLP, a second RMS norm and a residual."""

import torch
from layer_parts import (
    EPS,
    ScaleGradient,
    cast_all,
    dot,
    inverse_rms,
    narrow_sum,
    rms_backward,
    rms_norm,
    rounded,
    tiles,
)
from torch.nn.functional import gelu


def reference(x, pre_gain, w_gate, w_up, w_down, post_gain):
    normed = rms_norm(x, pre_gain)
    gate = normed @ (w_gate * len(w_gate) ** -0.5)
    up = normed @ (w_up * len(w_up) ** -0.5)
    return x + rms_norm(gelu(gate) * up @ (w_down * len(w_down) ** -0.5), post_gain)


def ok_torch(*inputs):
    return reference(*inputs)


def linear(x, weight, dtype):
    return dot(x, weight, dtype) * len(weight) ** -0.5


def staged(x, pre_gain, w_gate, w_up, w_down, post_gain, short_statistic=False):
    """Five kernels with 16-bit buffers. The last merges the sums of squares of column tiles."""
    dtype = x.dtype
    both = rounded(linear(rms_norm(x, pre_gain), torch.cat([w_gate, w_up], 1), dtype), dtype)
    gate, up = both.chunk(2, -1)
    y = rounded(linear(gelu(gate) * up, w_down, dtype), dtype)
    width = y.shape[-1] - 1 if short_statistic else y.shape[-1]
    squares = sum(y[..., span].square().sum(-1, keepdim=True) for span in tiles(width, 16))
    return (x.float() + y * torch.rsqrt(squares / y.shape[-1] + EPS) * post_gain.float()).to(dtype)


def ok_staged(*inputs):
    return staged(*inputs)


def ok_hidden_tiles(x, pre_gain, w_gate, w_up, w_down, post_gain):
    """One kernel walks over hidden tiles and norms its fp32 accumulator."""
    dtype = x.dtype
    stream = x.float()
    normed = rms_norm(stream, pre_gain).float()
    y = 0
    for span in tiles(len(w_down), 32):
        gate = normed @ w_gate[:, span].float() * len(w_gate) ** -0.5
        up = normed @ w_up[:, span].float() * len(w_up) ** -0.5
        y = y + dot(gelu(gate) * up, w_down[span], dtype) * len(w_down) ** -0.5
    return (stream + y * inverse_rms(y) * post_gain.float()).to(dtype)


class Manual(torch.autograd.Function):
    """Saves the projections in 16 bits and repeats the activation in the backward."""

    @staticmethod
    def forward(ctx, fault, x, pre_gain, w_gate, w_up, w_down, post_gain):
        dtype = x.dtype
        normed = rms_norm(x, pre_gain)
        gate = linear(normed, w_gate, dtype)
        up = linear(normed, w_up, dtype)
        y = linear(gelu(gate) * up, w_down, dtype)
        ctx.fault = fault
        ctx.save_for_backward(x, pre_gain, w_gate, w_up, w_down, post_gain, *cast_all(dtype, gate, up, y))
        return (x.float() + y * inverse_rms(y) * post_gain.float()).to(dtype)

    @staticmethod
    def backward(ctx, grad):
        dtype = grad.dtype
        x, pre_gain, w_gate, w_up, w_down, post_gain, gate, up, y = cast_all(torch.float32, *ctx.saved_tensors)
        grad = grad.float()
        inverse = inverse_rms(y)
        terms = grad * y * inverse
        dpost = narrow_sum(terms, dtype) if ctx.fault == "narrow_gain" else terms.sum(0)
        dy = rms_backward(grad * post_gain, y * inverse, inverse)
        dw_down = dot((gelu(gate) * up).T, dy, dtype) * len(w_down) ** -0.5
        dhidden = dot(dy, w_down.T, dtype) * len(w_down) ** -0.5
        slope = 0.5 * torch.erfc(-gate * 0.5**0.5) + gate * torch.exp(-0.5 * gate * gate) * (2 * torch.pi) ** -0.5
        if ctx.fault == "sigmoid_slope":
            sigmoid = torch.sigmoid(1.702 * gate)
            slope = sigmoid * (1 + 1.702 * gate * (1 - sigmoid))
        dboth = torch.cat([dhidden * up * slope, dhidden * gelu(gate)], 1)
        inverse = inverse_rms(x)
        unit = x * inverse
        dweights = dot((unit * pre_gain).T, dboth, dtype) * len(w_gate) ** -0.5
        dnormed = dot(dboth, torch.cat([w_gate, w_up], 1).T, dtype) * len(w_gate) ** -0.5
        dx = grad + rms_backward(dnormed * pre_gain, unit, inverse)
        return None, *cast_all(dtype, dx, (dnormed * unit).sum(0), *dweights.chunk(2, 1), dw_down, dpost)


def ok_manual(*inputs):
    return Manual.apply(None, *inputs)


def bad_short_statistic(*inputs):
    """The second norm leaves the last channel out of its sum of squares."""
    return staged(*inputs, short_statistic=True)


def bad_sigmoid_slope(*inputs):
    """The backward uses the slope of the sigmoid approximation of GELU."""
    return Manual.apply("sigmoid_slope", *inputs)


def bad_narrow_weight_sum(*inputs):
    """The gradient of the second norm weight is summed in 16 bits."""
    return Manual.apply("narrow_gain", *inputs)


def bad_up_gain(x, pre_gain, w_gate, w_up, w_down, post_gain):
    """The gradient of the up projection is 2.2% too small."""
    return staged(x, pre_gain, w_gate, ScaleGradient.apply(w_up, 0.978), w_down, post_gain)
