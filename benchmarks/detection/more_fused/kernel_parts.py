"""Parts shared by the second set of fused kernels. The `ok_` and `bad_` labels in this folder are model-labelled.

A program takes `store` and then its inputs, widened to fp32 (float64 is left alone). `store` rounds a value to the
tested dtype. It marks each place where a GPU kernel writes 16 bits to memory or hands an operand to a tensor core.

A fault whose name ends in `_fp16` or `_bf16` reliably exceeds rounding error in that dtype only.
"""

import torch

BLOCK = 16


def blocks(length, size=BLOCK):
    """The spans of a loop over `length` items, `size` at a time."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def whole_blocks(length, size=BLOCK):
    """How many items a loop reaches if its trip count is rounded down."""
    return length - length % size


def positions(length, like):
    """0, 1, ... on the device of `like`."""
    return torch.arange(length, device=like.device)


def lag(length, like):
    """How many steps the column's position lies before the row's."""
    steps = positions(length, like)
    return steps.unsqueeze(1) - steps.unsqueeze(0)


def widen(tensor):
    """A 16-bit tensor in fp32; any other tensor as it is."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _call(program, inputs, options):
    def store(value):
        return widen(value.to(inputs[0].dtype))

    return program(store, *map(widen, inputs), **options)


def with_autograd(program, inputs, **options):
    """Run a program that returns its output. Autograd rounds the gradient wherever the value was stored."""
    return _call(program, inputs, options).to(inputs[0].dtype)


class _OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, program, options, *inputs):
        output, ctx.pull_back = _call(program, inputs, options)
        return output.to(inputs[0].dtype).clone()

    @staticmethod
    def backward(ctx, upstream):
        pairs = zip(ctx.pull_back(widen(upstream)), ctx.needs_input_grad[2:], strict=True)
        return None, None, *[gradient.to(upstream.dtype) if needed else None for gradient, needed in pairs]


def with_backward(program, inputs, **options):
    """Run a program that returns its output and its backward function."""
    return _OwnBackward.apply(program, options, *inputs)


def split_k(a, b, size=BLOCK):
    """a @ b as a sum of partial products over the inner dimension."""
    return sum(a[..., span] @ b[..., span, :] for span in blocks(a.shape[-1], size))


def streamed_attention(store, scores, values, size=BLOCK, rescale_last=True):
    """softmax(scores) @ values with a running maximum, and each row's log-sum-exp. The first key must be visible."""
    spans = blocks(scores.shape[-1], size)
    peak = scores[..., :1].detach()
    mass = 0
    mixed = 0
    for span in spans:
        old_peak = peak
        peak = old_peak.maximum(scores[..., span].detach().amax(-1, keepdim=True))
        correction = (old_peak - peak).exp()
        weights = (scores[..., span] - peak).exp()
        mass = correction * mass + weights.sum(-1, keepdim=True)
        if rescale_last or span != spans[-1]:
            mixed = correction * mixed
        mixed = mixed + store(weights) @ values[..., span, :]
    return mixed / mass, peak + mass.log()


def standardize(x, eps, padding=0, correction=0):
    """Rows of zero mean and unit variance, and their reciprocal deviations. Padding lanes hold zeros."""
    mean = x.mean(-1, keepdim=True)
    squares = (x - mean).square().sum(-1, keepdim=True) + padding * mean.square()
    rstd = (squares / (x.shape[-1] - correction) + eps).rsqrt()
    return (x - mean) * rstd, rstd


def standardize_backward(d_normed, normed, rstd, mean_term=True):
    """The gradient of the rows that were standardized."""
    d = d_normed - normed * (d_normed * normed).mean(-1, keepdim=True)
    if mean_term:
        d = d - d_normed.mean(-1, keepdim=True)
    return d * rstd


def welford(x, eps):
    """Standardized rows, from means and variances merged block by block."""
    count = 0
    mean = 0
    squares = 0
    for span in blocks(x.shape[-1]):
        part = x[..., span]
        size = part.shape[-1]
        part_mean = part.mean(-1, keepdim=True)
        step = part_mean - mean
        share = size / (count + size)
        squares = squares + (part - part_mean).square().sum(-1, keepdim=True) + step.square() * count * share
        mean = mean + step * share
        count += size
    return (x - mean) * (squares / count + eps).rsqrt()
