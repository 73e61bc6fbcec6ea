"""Pieces shared by the reduction and normalisation subjects. All work along the last dim."""

import math

import torch
import torch.nn.functional as F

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
        grads = ctx.rule(grad.float(), out, *inputs)
        grads = grads if isinstance(grads, tuple) else (grads,)
        return None, None, *(g.to(x.dtype) for g, x in zip(grads, inputs, strict=True))


def kernel(forward, backward, *inputs):
    """Run forward(*inputs). The gradients are backward(fp32 upstream, out, *inputs), rounded to the inputs' dtypes."""
    return _Kernel.apply(forward, backward, *inputs)


def _straight_through(forward, x):
    return kernel(forward, lambda grad, *_: grad, x)


def chunks(x, least=32):
    """At most 32 chunks, each a multiple of `least` long except for a shorter last one."""
    return x.split(least * math.ceil(x.shape[-1] / (32 * least)), -1)


def pad(x, multiple, fill=0.0):
    """Pad to a multiple of the given length."""
    return F.pad(x, (0, -x.shape[-1] % multiple), value=fill)


def tiles(x, size, fill=0.0):
    """Pad, and reshape to [..., tiles, size]."""
    return pad(x, size, fill).unflatten(-1, (-1, size))


def whole_vectors(x, width, block):
    """Drop the remainder modulo `width` from rows longer than one block."""
    n = x.shape[-1]
    return x[..., : n - n % width] if n > block else x


def tree_sum(x):
    """Sum by halving, as a shuffle reduction does. Keeps the dim."""
    while x.shape[-1] > 1:
        low, high = pad(x, 2).chunk(2, -1)
        x = low + high
    return x


def running_sum(x, dtype, least=4):
    """Add fp32 chunk sums to an accumulator of the given dtype. Keeps the dim, and returns fp32."""
    total = 0.0
    for part in chunks(x, least):
        total = (total + part.sum(-1, keepdim=True)).to(dtype).float()
    return total


def welford(x):
    """The mean and the sum of squared deviations, merged over chunks by Chan's formula. Keeps the dim."""
    count, mean, m2 = 0, 0.0, 0.0
    for part in chunks(x):
        n = part.shape[-1]
        part_mean = part.mean(-1, keepdim=True)
        m2 = m2 + (part - part_mean).square().sum(-1, keepdim=True)
        delta = part_mean - mean
        if count:
            m2 = m2 + delta.square() * (count * n / (count + n))
        mean = mean + delta * (n / (count + n))
        count += n
    return mean, m2


def row_max(x):
    """The maximum, as a constant. Keeps the dim."""
    return x.detach().amax(-1, keepdim=True)


def online_max_sum(x, rescale=True):
    """The maximum and the sum of exp(x - maximum), in one pass over chunks. Keeps the dim."""
    top = torch.full_like(x[..., :1], torch.finfo(x.dtype).min)
    total = torch.zeros_like(top)
    for part in chunks(x, 64):
        new = torch.maximum(top, row_max(part))
        if rescale:
            total = total * (top - new).exp()
        total = total + (part - new).exp().sum(-1, keepdim=True)
        top = new
    return top, total


def truncate(x, dtype):
    """Cast fp32 to the dtype, rounding towards zero."""

    def cast(x):
        near = x.to(dtype)
        return torch.where(near.float().abs() > x.abs(), torch.nextafter(near, torch.zeros_like(near)), near)

    return _straight_through(cast, x)


def tf32(x):
    """Round fp32 to TF32's 10 fraction bits. Values from fp16 and bf16 are unchanged."""

    def cast(x):
        rounded = ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
        return torch.where(x.isfinite(), rounded, x)

    return _straight_through(cast, x)


def misread(x, strides=None, offset=None):
    """Read x's storage with these strides (default: contiguous) and offset. Reads past its end wrap around."""

    def read(x):
        size = x.untyped_storage().nbytes() // x.element_size()
        steps = strides or [math.prod(x.shape[dim + 1 :]) for dim in range(x.dim())]
        index = torch.tensor(x.storage_offset() if offset is None else offset, device=x.device)
        for n, step in zip(x.shape, steps, strict=True):
            index = index[..., None] + torch.arange(n, device=x.device) * step
        return x.as_strided((size,), (1,), 0)[index % size]

    return _straight_through(read, x)
