"""Right and wrong ways to stack tensors."""

import torch


def ok_cat(tensors, dim):
    """Concatenates the inputs after giving each a new axis."""
    return torch.cat([t.unsqueeze(dim) for t in tensors], dim)


def ok_widened(tensors, dim):
    """Goes through fp32 and back, which loses nothing."""
    return torch.stack([t.float() for t in tensors]).movedim(0, dim).to(tensors[0].dtype)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, dim, route, *tensors):
        ctx.dim, ctx.route = dim, route
        shape = list(tensors[0].unsqueeze(dim).shape)
        shape[dim] = len(tensors)
        out = tensors[0].new_empty(shape)
        for i, t in enumerate(tensors):
            out.select(dim, i).copy_(t)
        return out

    @staticmethod
    def backward(ctx, grad):
        return None, None, *ctx.route([g.clone() for g in grad.unbind(ctx.dim)])


def ok_own_backward(tensors, dim):
    """Fills an empty buffer slice by slice and has its own backward."""
    return _Copy.apply(dim, list, *tensors)


def bad_swapped_grads(tensors, dim):
    """Hands the last two inputs each other's gradient."""
    return _Copy.apply(dim, lambda grads: [*grads[:-2], grads[-1], grads[-2]], *tensors)


def bad_grad_through_fp16_fp32(tensors, dim):
    """Sends fp32 gradients through an fp16 buffer."""

    def route(grads):
        return [g.half().float() if g.dtype == torch.float32 else g for g in grads]

    return _Copy.apply(dim, route, *tensors)


def bad_through_fp16_bf16(tensors, dim):
    """Serves bf16 with the fp16 kernel, whose range is narrower."""
    out = torch.stack(tensors, dim)
    return out.half().bfloat16() if out.dtype == torch.bfloat16 else out


def bad_dropped_tail(tensors, dim):
    """Copies blocks of 256 elements and, once there is a full block, forgets the remainder."""
    out = torch.stack(tensors, dim)
    flat = out.flatten().clone()
    if flat.numel() > 256:
        flat[flat.numel() // 256 * 256 :] = 0
    return flat.view(out.shape)


def bad_ignored_strides(tensors, dim):
    """Reads each input in memory order, as though it were row-major."""

    def memory_order(t):
        axes = sorted(range(t.dim()), key=lambda axis: -t.stride(axis))
        return t.permute(axes).reshape(t.shape)

    return torch.stack([memory_order(t) for t in tensors], dim)
