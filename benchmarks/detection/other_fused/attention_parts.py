"""Parts shared by the attention and linear attention kernels. The `ok_` and `bad_` labels are model-labelled.

A program takes a `Gpu` and then its inputs, widened to fp32 (float64 is left alone). It rounds only through
`gpu.dot`, for the operands of a tensor core, and `gpu.store`, for 16 bits written to memory.

A fault whose name ends in `_fp16` or `_bf16` reliably exceeds rounding error in that dtype only.
"""

import torch

TILE = 16
HIDDEN = -1e30


def widen(tensor):
    """A 16-bit tensor in fp32; any other tensor as it is."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def tiles(stop, size=TILE, start=0):
    """The spans of a loop from `start` to `stop`, `size` at a time."""
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def lags(length, like):
    """How many steps the column's position lies before the row's."""
    steps = torch.arange(length, device=like.device)
    return steps[:, None] - steps


class _Dot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, store):
        a, b = store(a), store(b)
        ctx.operands, ctx.store = (a.detach(), b.detach()), store
        return a @ b

    @staticmethod
    def backward(ctx, g):
        (a, b), g = ctx.operands, ctx.store(g)
        return (g @ b.mT).sum_to_size(a.shape), (a.mT @ g).sum_to_size(b.shape), None


class Gpu:
    """The two ways in which a kernel rounds to the tested dtype."""

    def __init__(self, dtype):
        self.dtype = dtype

    def store(self, value):
        """The value after a trip through 16-bit memory. Autograd rounds its gradient too."""
        return widen(value.to(self.dtype))

    def dot(self, a, b):
        """A product with 16-bit operands and an fp32 accumulator, in the backward too."""
        return _Dot.apply(a, b, self.store)


def with_autograd(program, inputs, **options):
    """Run a program that returns its output."""
    return program(Gpu(inputs[0].dtype), *map(widen, inputs), **options).to(inputs[0].dtype)


class _OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, program, options, *inputs):
        output, ctx.pull_back = program(Gpu(inputs[0].dtype), *(widen(x.detach()) for x in inputs), **options)
        return output.to(inputs[0].dtype).clone()

    @staticmethod
    def backward(ctx, upstream):
        return None, None, *(gradient.to(upstream.dtype) for gradient in ctx.pull_back(widen(upstream)))


def with_backward(program, inputs, **options):
    """Run a program that returns its output and its backward function."""
    return _OwnBackward.apply(program, options, *inputs)


def rms_norm(x, eps):
    """Rows with a mean square of one, and the factor that made them so."""
    factor = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * factor, factor


def rms_norm_backward(g, normed, factor):
    """The gradient of the rows that `rms_norm` took."""
    return (g - normed * (g * normed).mean(-1, keepdim=True)) * factor


def _online_softmax(gpu, q, k, v, visible, scale):
    peak = torch.full_like(q[..., :1], HIDDEN)
    mass = mixed = 0
    for keys in tiles(k.shape[-2]):
        scores = (gpu.dot(q, k[..., keys, :].mT) * scale).masked_fill(~visible[:, keys], HIDDEN)
        old_peak, peak = peak, peak.maximum(scores.amax(-1, keepdim=True))
        rescale = (old_peak - peak).exp()
        weights = (scores - peak).exp() * visible[:, keys]
        mass = mass * rescale + weights.sum(-1, keepdim=True)
        mixed = mixed * rescale + gpu.dot(weights, v[..., keys, :])
    mass = mass.masked_fill(~visible.any(-1, keepdim=True), 1)
    return mixed / mass, peak + mass.log()


def flash_backward(gpu, g, q, k, v, visible, scale, lse, delta):
    """dq, dk and dv from recomputed probabilities. `delta` is each row's product of `g` and the output."""
    dq, dk, dv = 0, [], []
    for keys in tiles(k.shape[-2]):
        p = (gpu.dot(q, k[..., keys, :].mT) * scale - lse).masked_fill(~visible[:, keys], HIDDEN).exp()
        ds = p * (gpu.dot(g, v[..., keys, :].mT) - delta)
        dq = dq + gpu.dot(ds, k[..., keys, :]) * scale
        dk.append(gpu.dot(ds.mT, q) * scale)
        dv.append(gpu.dot(p.mT, g))
    return dq, torch.cat(dk, -2), torch.cat(dv, -2)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gpu, q, k, v, visible, scale):
        out, lse = _online_softmax(gpu, q, k, v, visible, scale)
        ctx.gpu, ctx.scale = gpu, scale
        ctx.save_for_backward(q, k, v, visible, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx, g, d_lse):
        q, k, v, visible, out, lse = ctx.saved_tensors
        g = ctx.gpu.store(g)  # delta must see the same rounded operand as the tensor core
        delta = (g * out).sum(-1, keepdim=True) - d_lse
        dq, dk, dv = flash_backward(ctx.gpu, g, q, k, v, visible, ctx.scale, lse, delta)
        return None, dq, dk, dv.sum_to_size(v.shape), None, None


def flash(gpu, q, k, v, visible, scale):
    """Attention with an online softmax, and each row's log-sum-exp. A row that sees no key gives 0 and HIDDEN."""
    return _Flash.apply(gpu, q, k, v, visible, scale)


def softmax_statistics(scores):
    """Each row's maximum and its sum of exponentials, gathered tile by tile."""
    peak = torch.full_like(scores[..., :1], HIDDEN)
    mass = 0
    for keys in tiles(scores.shape[-1]):
        old_peak, peak = peak, peak.maximum(scores[..., keys].detach().amax(-1, keepdim=True))
        mass = mass * (old_peak - peak).exp() + (scores[..., keys] - peak).exp().sum(-1, keepdim=True)
    return peak, mass


def merge_all(parts):
    """One output from pairs of a partial output and its log-sum-exp."""
    outputs, lses = map(torch.stack, zip(*parts, strict=True))
    return (lses.softmax(0) * outputs).sum(0)
