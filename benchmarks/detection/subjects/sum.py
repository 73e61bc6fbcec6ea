"""Sum over the last dim."""

import torch
from reduction_tools import chunks, kernel, misread, running_sum, tf32, tree_sum, truncate, whole_vectors


def reference(x):
    """The plain formula."""
    return x.sum(-1)


def ok_torch(x):
    """Torch's own op."""
    return torch.sum(x, -1)


def ok_tree(x):
    """Adds by halving, as a shuffle reduction does."""
    return tree_sum(x.float()).squeeze(-1).to(x.dtype)


def ok_chunked(x):
    """Adds chunk sums in order to an fp32 accumulator."""
    return running_sum(x.float(), torch.float32).squeeze(-1).to(x.dtype)


def ok_kahan(x):
    """Adds chunk sums with Kahan compensation, and has a hand-written backward."""

    def forward(x):
        total = lost = 0.0
        for part in chunks(x.float(), 8):
            term = part.sum(-1) - lost
            new = total + term
            lost = torch.where(new.isfinite(), (new - total) - term, 0.0)
            total = new
        return total.to(x.dtype)

    return kernel(forward, lambda grad, out, x: grad[..., None].expand(x.shape), x)


def bad_accumulator_16bit(x):
    """Keeps the running total of the chunk sums in the input's dtype."""
    return running_sum(x.float(), x.dtype).squeeze(-1).to(x.dtype)


def bad_truncate_16bit(x):
    """Stores the result by truncation."""
    return truncate(x.float().sum(-1), x.dtype)


def bad_tf32_fp32(x):
    """Sums by a product with ones, which rounds the input to TF32."""
    return (tf32(x.float()) @ torch.ones(x.shape[-1], device=x.device)).to(x.dtype)


def bad_dropped_tail(x):
    """The path for rows over 1024 loads four at a time, and has no loop for the remainder."""
    return whole_vectors(x.float(), 4, 1024).sum(-1).to(x.dtype)


def bad_inner_stride(x):
    """Honours the row stride, but takes the inner stride to be 1."""
    return misread(x, (*x.stride()[:-1], 1)).float().sum(-1).to(x.dtype)


def bad_backward_tail(x):
    """The backward fills whole blocks of 64 only, and leaves zeros in the tail of a longer row."""

    def backward(grad, out, x):
        dx = torch.zeros(x.shape, device=x.device)
        whole_vectors(dx, 64, 64).copy_(grad[..., None])
        return dx

    return kernel(lambda x: x.float().sum(-1).to(x.dtype), backward, x)
