"""Mean over the first dim of a matrix."""

import torch
from reduction_tools import chunks, kernel, misread, running_sum, tiles, tree_sum, truncate


def reference(x):
    """The plain formula."""
    return x.sum(0) / x.shape[0]


def ok_torch(x):
    """Torch's own op."""
    return torch.mean(x, 0)


def ok_reciprocal(x):
    """Multiplies a tree sum by the fp32 reciprocal of the count."""
    return (tree_sum(x.float().T).squeeze(-1) * (1 / x.shape[0])).to(x.dtype)


def ok_split(x):
    """Scales the sum of each block of 16 rows, and adds them in a second stage."""
    return (tiles(x.float().T, 16).sum(-1) / x.shape[0]).sum(-1).to(x.dtype)


def ok_running(x):
    """Updates a running mean chunk by chunk, and has a hand-written backward."""

    def forward(x):
        count, mean = 0, 0.0
        for part in chunks(x.float().T):
            count += part.shape[-1]
            mean = mean + (part.mean(-1) - mean) * (part.shape[-1] / count)
        return mean.to(x.dtype)

    return kernel(forward, lambda grad, out, x: (grad / x.shape[0]).expand(x.shape), x)


def bad_atomic_16bit(x):
    """Each block adds its share of the mean to the output, in the output's dtype."""

    def forward(x):
        return running_sum(x.float().T / x.shape[0], x.dtype).squeeze(-1).to(x.dtype)

    return kernel(forward, lambda grad, out, x: (grad / x.shape[0]).expand(x.shape), x)


def bad_mean_of_means(x):
    """Averages the chunks' means with equal weights, though the last chunk may be short."""
    return torch.stack([part.mean(-1) for part in chunks(x.float().T, 64)]).mean(0).to(x.dtype)


def bad_sum_overflow_fp16(x):
    """Stores the sum in the input's dtype before dividing, so it overflows where the mean would not."""
    return x.float().sum(0).to(x.dtype) / x.shape[0]


def bad_padded_count(x):
    """The path for over 256 rows divides by the count padded to a multiple of 8."""
    n = x.shape[0]
    return (x.float().sum(0) / (n + -n % 8 if n > 256 else n)).to(x.dtype)


def bad_storage_offset(x):
    """Honours the strides, but reads from the start of the storage."""
    return misread(x, x.stride(), 0).float().mean(0).to(x.dtype)


def bad_backward_truncate_16bit(x):
    """The backward stores its result by truncation."""

    def backward(grad, out, x):
        return truncate(grad / x.shape[0], x.dtype).expand(x.shape)

    return kernel(lambda x: x.float().mean(0).to(x.dtype), backward, x)
