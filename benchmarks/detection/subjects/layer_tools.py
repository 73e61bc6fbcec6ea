"""Pieces shared by the layer subjects: tiling, roundings, raw reads and hand-written backwards."""

import math

import torch

LOG2E = math.log2(math.e)
LN2 = math.log(2)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, forward, backward, *inputs):
        out = forward(*inputs)
        ctx.rule = backward
        ctx.save_for_backward(out, *inputs)
        return out

    @staticmethod
    def backward(ctx, grad):
        out, *inputs = ctx.saved_tensors
        grads = ctx.rule(grad.float(), out.float(), *(x.float() if x.is_floating_point() else x for x in inputs))
        grads = grads if isinstance(grads, tuple) else (grads,)
        return None, None, *(None if g is None else g.to(x.dtype) for g, x in zip(grads, inputs, strict=True))


def kernel(forward, backward, *inputs):
    """Run forward(*inputs); backward(grad, out, *inputs) gets fp32 copies, and its results are rounded once."""
    return _Kernel.apply(forward, backward, *inputs)


def _unseen(change, x):
    """Apply a change to x that the backward does not see."""
    return kernel(change, lambda grad, out, x: grad, x)


def tiles(n, least=16):
    """At most 32 slices that cover range(n), each but the last a multiple of `least` long."""
    step = least * math.ceil(n / (32 * least))
    return [slice(start, start + step) for start in range(0, n, step)]


def whole_tiles(n, tile):
    """How many of n elements a loop over n // tile tiles visits; a short input takes one masked tile."""
    return n if n < tile else n - n % tile


def rounded(x, dtype):
    """An fp32 tensor after a trip through dtype."""
    return _unseen(lambda x: x.to(dtype, copy=True).float(), x)


def truncated(x, dtype):
    """Cast an fp32 tensor to dtype, rounding towards zero."""

    def cast(x):
        near = x.to(dtype)
        return torch.where(near.float().abs() > x.abs(), torch.nextafter(near, torch.zeros_like(near)), near)

    return _unseen(cast, x)


def tf32(x):
    """x in fp32, rounded to TF32's 10 fraction bits, which 16-bit values survive unchanged."""
    return _unseen(lambda x: ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32), x.float())


def as_if_contiguous(x):
    """What a kernel reads from x's pointer if it ignores the strides; reads past the end wrap around."""

    def read(x):
        span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.as_strided((span,), (1,))[torch.arange(x.numel(), device=x.device).view(x.shape) % span]

    return _unseen(read, x)
