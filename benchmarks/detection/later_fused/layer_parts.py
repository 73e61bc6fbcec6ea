"""Helpers shared by the families."""

import torch

EPS = 1e-5


def wide(x):
    """Widens 16-bit tensors to fp32 and leaves the others alone."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def rounded(x, dtype):
    return x.to(dtype).float()


def dot(a, b, dtype):
    """A matmul with 16-bit operands and an fp32 result."""
    return rounded(a, dtype) @ rounded(b, dtype)


def tiles(size, step):
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def narrow_sum(rows, dtype):
    """Sums over the first axis in a 16-bit accumulator."""
    total = torch.zeros_like(rows[0])
    for row in rows:
        total = rounded(total + row, dtype)
    return total


def top_indices(scores, count):
    """Indices of the largest scores. Ties go to the lowest index."""
    return scores.detach().sort(dim=-1, descending=True, stable=True).indices[..., :count]


def inverse_rms(x):
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + EPS)


def rms_norm(x, weight):
    """RMS norm with wide statistics and a result in the dtype of the weight."""
    x = wide(x)
    return (x * inverse_rms(x) * wide(weight)).to(weight.dtype)


def rms_backward(grad_unit, unit, inverse):
    """The gradient of x, where unit = x * inverse."""
    return inverse * (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True))


def softmax_backward(grad, probs):
    return probs * (grad - (grad * probs).sum(-1, keepdim=True))


def online_statistics(blocks, skip_last_rescale=False):
    """The row maximum and the softmax denominator over a list of column blocks."""
    peak = torch.full(blocks[0].shape[:-1], -torch.inf)
    total = torch.zeros_like(peak)
    for block in blocks:
        new_peak = torch.maximum(peak, block.detach().amax(-1))
        if not (skip_last_rescale and block is blocks[-1]):
            total = total * torch.exp(peak - new_peak)
        total = total + torch.exp(block - new_peak[..., None]).sum(-1)
        peak = new_peak
    return peak, total


def cast_all(dtype, *tensors):
    return tuple(tensor.to(dtype) for tensor in tensors)


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return (grad.float() * ctx.gain).to(grad.dtype), None
