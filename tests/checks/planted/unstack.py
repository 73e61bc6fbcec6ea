"""Right and wrong ways to split a tensor along an axis."""

import torch


def ok_views(x, dim):
    """Returns views of the input."""
    return [x.select(dim, i) for i in range(x.shape[dim])]


def ok_gathered(x, dim):
    """Gathers each slice by index, so the backward adds into zeros."""
    indices = torch.arange(x.shape[dim], device=x.device)
    return tuple(x.index_select(dim, i).squeeze(dim) for i in indices.split(1))


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim, route):
        ctx.dim, ctx.route = dim, route
        return tuple(part.clone() for part in x.unbind(dim))

    @staticmethod
    def backward(ctx, *grads):
        return torch.stack(ctx.route(grads), ctx.dim), None, None


def ok_own_backward(x, dim):
    """Copies the slices and stacks their gradients in its own backward."""
    return _Split.apply(x, dim, list)


def bad_reversed_grads(x, dim):
    """Stacks the incoming gradients in reverse order."""
    return _Split.apply(x, dim, lambda grads: grads[::-1])


def bad_last_grad_lost(x, dim):
    """Leaves the last slice out of the graph."""
    *head, last = x.unbind(dim)
    return (*head, last.detach())


def bad_grad_through_bf16_fp16(x, dim):
    """Sends fp16 gradients through bf16, which drops three bits."""

    def route(grads):
        return [g.bfloat16().half() if g.dtype == torch.float16 else g for g in grads]

    return _Split.apply(x, dim, route)


def bad_flushed_subnormals_fp16(x, dim):
    """Flushes fp16 subnormals to zero while it copies."""
    if x.dtype == torch.float16:
        subnormal = x.abs() < torch.finfo(x.dtype).smallest_normal
        x = x - torch.where(subnormal, x, 0).detach()
    return x.unbind(dim)


def bad_ignored_offset(x, dim):
    """Reads from the start of the storage instead of the start of the view."""
    data = x.detach()
    misread = data.as_strided(x.shape, x.stride(), 0)
    return (misread + (x - data)).unbind(dim)
