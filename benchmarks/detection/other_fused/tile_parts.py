"""Parts shared by these fused kernels. The `ok_` and `bad_` labels in this folder are model-labelled.

A program takes `store` and then its inputs, widened to fp32 (float64 is left alone). `store` rounds a value to the
tested dtype, where a GPU kernel writes 16 bits to memory or hands an operand to a tensor core.

A fault whose name ends in `_fp16` or `_bf16` reliably exceeds rounding error in that dtype only.
"""

import torch

TILE = 16


def tiles(length, size=TILE):
    """The spans of a loop over `length` items, `size` at a time."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def padded(length, size=TILE):
    """`length`, rounded up to whole tiles."""
    return -(-length // size) * size


def iota(length, like):
    """0, 1, ... on the device of `like`."""
    return torch.arange(length, device=like.device)


def pick(values, index):
    """One element of each row."""
    return values.gather(-1, index[..., None])[..., 0]


def split_k(a, b, size=TILE):
    """a @ b as a sum of partial products over the inner dimension."""
    return sum(a[..., span] @ b[span] for span in tiles(len(b), size))


def silu_slope(z):
    """The derivative of silu."""
    return z.sigmoid() * (1 + z * (-z).sigmoid())


def softmax_stats(scores, dim=-1):
    """The maximum, and the sum of exponentials relative to it."""
    peak = scores.detach().amax(dim, keepdim=True)
    return peak.squeeze(dim), (scores - peak).exp().sum(dim)


def merge_stats(old, new, rescale=True):
    """Join the softmax statistics of two parts. `old` is None at the start."""
    if old is None:
        return new
    peak = old[0].maximum(new[0])
    carried = old[1] * (old[0] - peak).exp() if rescale else old[1]
    return peak, carried + new[1] * (new[0] - peak).exp()


def _widen(tensor):
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _call(program, inputs, options):
    def store(value):
        return _widen(value.to(inputs[0].dtype))

    return program(store, *map(_widen, inputs), **options)


def _narrow(output, dtype):
    if isinstance(output, tuple):
        return tuple(_narrow(item, dtype) for item in output)
    return output.to(dtype, copy=True)


def with_autograd(program, inputs, **options):
    """Run a program that returns its outputs. Autograd rounds the gradient wherever the value was stored."""
    return _narrow(_call(program, inputs, options), inputs[0].dtype)


class _OwnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, program, options, *inputs):
        output, ctx.pull_back = _call(program, inputs, options)
        return _narrow(output, inputs[0].dtype)

    @staticmethod
    def backward(ctx, *upstream):
        pairs = zip(ctx.pull_back(*map(_widen, upstream)), ctx.needs_input_grad[2:], strict=True)
        return None, None, *[gradient.to(upstream[0].dtype) if needed else None for gradient, needed in pairs]


def with_backward(program, inputs, **options):
    """Run a program that returns its outputs and its backward function."""
    return _OwnBackward.apply(program, options, *inputs)
