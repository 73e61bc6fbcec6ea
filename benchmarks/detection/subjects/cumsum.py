"""Inclusive cumulative sum over the last dim."""

import torch
import torch.nn.functional as F
from reduction_tools import chunks, kernel, tf32, tiles, truncate


def _shift(x, by=1):
    return F.pad(x, (by, 0))[..., :-by]


def _join(local, n):
    """Add to each tile's own scan the totals of the tiles before it."""
    return (local + _shift(local[..., -1].cumsum(-1))[..., None]).flatten(-2)[..., :n]


def _matmul_scan(x):
    return _join(tiles(x, 16) @ torch.ones(16, 16, device=x.device).triu(), x.shape[-1])


def _chained(x, carry_dtype):
    carry, parts = 0.0, []
    for part in chunks(x, 16):
        parts.append(part.cumsum(-1) + carry)
        carry = parts[-1][..., -1:].to(carry_dtype).float()
    return torch.cat(parts, -1)


def _forward(x):
    return x.float().cumsum(-1).to(x.dtype)


def _backward(grad, out, x):
    return grad.flip(-1).cumsum(-1).flip(-1)


def reference(x):
    """The plain formula."""
    return x.cumsum(-1)


def ok_torch(x):
    """Torch's own op."""
    return torch.cumsum(x, -1)


def ok_doubling(x):
    """A Hillis-Steele scan, which doubles its reach at each step."""
    v = x.float()
    for step in range((x.shape[-1] - 1).bit_length()):
        v = v + _shift(v, 1 << step)
    return v.to(x.dtype, copy=True)


def ok_chained(x):
    """Scans chunk by chunk with an fp32 carry, and does the same from the right in the backward."""

    def backward(grad, out, x):
        return _chained(grad.flip(-1), torch.float32).flip(-1)

    return kernel(lambda x: _chained(x.float(), torch.float32).to(x.dtype), backward, x)


def ok_matmul(x):
    """Scans tiles of 16 by an fp32 product with a triangular matrix, then adds their offsets."""
    return _matmul_scan(x.float()).to(x.dtype)


def bad_carry_16bit(x):
    """Reads the carry between chunks back from the rounded output."""
    return kernel(lambda x: _chained(x.float(), x.dtype).to(x.dtype), _backward, x)


def bad_tf32_fp32(x):
    """Scans tiles by a triangular product that rounds the input to TF32."""
    return _matmul_scan(tf32(x.float())).to(x.dtype)


def bad_truncate_16bit(x):
    """Stores the result by truncation."""
    return truncate(x.float().cumsum(-1), x.dtype)


def bad_lookback(x):
    """Each tile of 2048 adds the previous tile's own total, not its inclusive prefix."""
    local = tiles(x.float(), 2048).cumsum(-1)
    return (local + _shift(local[..., -1])[..., None]).flatten(-2)[..., : x.shape[-1]].to(x.dtype)


def bad_backward_exclusive(x):
    """The backward is the total minus the inclusive scan, which omits each element's own term."""
    return kernel(_forward, lambda grad, out, x: grad.sum(-1, keepdim=True) - grad.cumsum(-1), x)


def bad_backward_carry_16bit(x):
    """The backward keeps its carry between chunks in the input's dtype."""
    return kernel(_forward, lambda grad, out, x: _chained(grad.flip(-1), x.dtype).flip(-1), x)
