"""Logsumexp over the last dim."""

import torch
from reduction_tools import LN2, LOG2E, chunks, kernel, online_max_sum, row_max, running_sum, tree_sum


def _shifted(x, top):
    return ((x - top).exp().sum(-1, keepdim=True).log() + top).squeeze(-1)


def _backward(grad, out, x):
    return grad[..., None] * x.float().softmax(-1)


def reference(x):
    """The plain formula."""
    return _shifted(x, row_max(x))


def ok_torch(x):
    """Torch's own op, which is a chain of ops in the input's dtype."""
    return torch.logsumexp(x, -1)


def ok_online(x):
    """One pass with a running maximum, and a backward that recomputes the softmax."""

    def forward(x):
        top, total = online_max_sum(x.float())
        return (top + total.log()).squeeze(-1).to(x.dtype)

    return kernel(forward, _backward, x)


def ok_split(x):
    """Takes the fp32 logsumexp of each chunk, and then of those."""
    parts = [part.logsumexp(-1) for part in chunks(x.float(), 64)]
    return torch.stack(parts, -1).logsumexp(-1).to(x.dtype)


def ok_exp2(x):
    """Uses exp2 and log2 with full-precision constants, and a tree sum."""
    v = x.float()
    top = row_max(v)
    return (tree_sum(((v - top) * LOG2E).exp2()).log2() * LN2 + top).squeeze(-1).to(x.dtype)


def bad_no_max(x):
    """Does not subtract the maximum."""
    return x.float().exp().sum(-1).log().to(x.dtype)


def bad_max_from_zero(x):
    """Starts the maximum at 0, so a row of very negative values underflows."""
    v = x.float()
    return _shifted(v, row_max(v).clamp_min(0)).to(x.dtype)


def bad_accumulator_16bit(x):
    """Accumulates the chunk sums of the exponentials in the input's dtype."""
    v = x.float()
    top = row_max(v)
    return (running_sum((v - top).exp(), x.dtype).log() + top).squeeze(-1).to(x.dtype)


def bad_clamped_tail(x):
    """Clamps the indices of the last pair and does not mask them, so an odd row counts its last element twice."""
    n = x.shape[-1]
    index = torch.arange(n + n % 2, device=x.device).clamp_max(n - 1)
    return reference(x.float()[..., index]).to(x.dtype)


def bad_backward_tied_max(x):
    """The backward gives the maximum one minus the others' weights, which overcounts where maxima tie."""

    def backward(grad, out, x):
        v = x.float()
        is_top = v == row_max(v)
        p = v.softmax(-1)
        rest = p.masked_fill(is_top, 0).sum(-1, keepdim=True)
        return grad[..., None] * torch.where(is_top, 1 - rest, p)

    return kernel(lambda x: reference(x.float()).to(x.dtype), backward, x)


def bad_backward_short_log2e_fp32(x):
    """The backward recomputes the softmax by exp2, with log2(e) written as 1.4427."""

    def backward(grad, out, x):
        v = x.float()
        e = ((v - row_max(v)) * 1.4427).exp2()
        return grad[..., None] * e / e.sum(-1, keepdim=True)

    return kernel(lambda x: reference(x.float()).to(x.dtype), backward, x)
