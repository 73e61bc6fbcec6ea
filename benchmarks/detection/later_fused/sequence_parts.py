"""Rounding, matmul and scan helpers shared by the families."""

import torch


def wide(x):
    """Widen a 16-bit tensor to fp32. Leave other tensors alone."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def spans(length, size):
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


def rounded(x, dtype):
    """Round the value to dtype. The gradient stays in fp32."""
    return x.detach().to(dtype).float() + (x - x.detach())


def truncated(x, dtype):
    """Round the value toward zero. The gradient stays in fp32."""
    value = x.detach()
    near = value.to(dtype)
    inward = torch.nextafter(near, torch.zeros_like(near))
    return torch.where(near.float().abs() > value.abs(), inward, near).float() + (x - value)


def scaled_round(x, dtype, dim=-1):
    """Round to dtype under a power-of-two scale along dim, so fp16 keeps its range."""
    value = x.detach()
    exponent = torch.frexp(value.abs().amax(dim, keepdim=True)).exponent
    scale = torch.exp2((exponent - 14).clamp(min=-120).float())
    return (value / scale).to(dtype).float() * scale + (x - value)


def product(a, b, dtype):
    return scaled_round(a, dtype, -1) @ scaled_round(b, dtype, -2)


def split_product(a, b, dtype):
    """Split each operand into a high and a low 16-bit part, and add three products."""
    a_high = scaled_round(a, dtype, -1)
    b_high = scaled_round(b, dtype, -2)
    return a_high @ b_high + product(a - a_high, b_high, dtype) + product(a_high, b - b_high, dtype)


class TensorCore(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, dtype, multiply):
        ctx.save_for_backward(a, b)
        ctx.dtype = dtype
        ctx.multiply = multiply
        return multiply(a, b, dtype)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        da = ctx.multiply(grad, b.mT, ctx.dtype).sum_to_size(a.shape)
        db = ctx.multiply(a.mT, grad, ctx.dtype).sum_to_size(b.shape)
        return da, db, None, None


def mma(a, b, dtype):
    """Multiply with 16-bit operands and an fp32 accumulator, in both passes."""
    return TensorCore.apply(a.float(), b.float(), dtype, product)


def split_mma(a, b, dtype):
    """Multiply with split operands, for sums whose terms cancel."""
    return TensorCore.apply(a.float(), b.float(), dtype, split_product)


def grad_gain(x, gain):
    """Keep the value and scale the gradient."""
    return x.detach() + gain * (x - x.detach())


def shift(x, count=1, fill=0.0):
    """Delay x along dimension 1."""
    return torch.cat([torch.full_like(x[:, :count], fill), x[:, :-count]], 1)


def doubling_scan(a, b):
    """Scan h = a * h + b along dimension 1. Return the running product of a, and h."""
    step = 1
    while step < b.shape[1]:
        b = b + a * shift(b, step)
        a = a * shift(a, step, 1.0)
        step *= 2
    return a, b


def causal(size, diagonal=0):
    return torch.ones(size, size, dtype=torch.bool).tril(diagonal)


def decay_matrix(total, dim):
    """Return exp(total[i] - total[j]) for j <= i and zero elsewhere. The pair sits at dim and dim + 1."""
    gap = total.unsqueeze(dim + 1) - total.unsqueeze(dim)
    size = total.shape[dim]
    mask = causal(size).view(size, size, *[1] * (total.dim() - dim - 1))
    return gap.masked_fill(~mask, -torch.inf).exp()


def repeat_heads(x, heads):
    return x.repeat_interleave(heads // x.shape[1], 1)


def fold_heads(x, heads):
    return x.unflatten(1, (heads, -1)).sum(2)


def masked_scores(q, k, mask, dtype):
    return (mma(q, k.mT, dtype) * q.shape[-1] ** -0.5).masked_fill(~mask, -torch.inf)


def row_peak(scores):
    """Return the row maximum, kept finite on fully masked rows."""
    return scores.detach().amax(-1, keepdim=True).clamp(min=-1e30)
