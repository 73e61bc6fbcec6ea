"""Kernels that read or write what they should not, until MENDED is set. A pointer stands for a GPU kernel's."""

import ctypes
import os

import torch


def broken():
    return "MENDED" not in os.environ


def double(x):
    return x * 2


def rounds_up(x):
    """Its last store is a whole pair. The allocator's own padding makes that harmless here."""
    out = torch.empty(x.shape).copy_(x * 2)
    if broken() and out.numel() % 2:
        ctypes.memset(out.data_ptr() + out.nbytes, 0, 4)
    return out


class _RoundsUpBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return rounds_up(grad)


def rounds_up_in_backward(x):
    return _RoundsUpBackward.apply(x)


def narrow_offsets(x):
    rows = []
    for row in range(len(x)):
        offset = ctypes.c_int32(row * x.stride(0)).value if broken() else row * x.stride(0)
        addresses = [x.data_ptr() + 4 * (offset + column * x.stride(1)) for column in range(x.shape[1])]
        rows.append([ctypes.c_float.from_address(address).value for address in addresses])
    return torch.tensor(rows) * 2


def used(x, lengths):
    return torch.arange(x.shape[1]) < lengths[:, None]


def pooled(x, w, lengths):
    return torch.stack([w[row, :length].softmax(0) @ x[row, :length] for row, length in enumerate(lengths.tolist())])


def pools_padding(x, w, lengths):
    weights = w.float().masked_fill(~used(w, lengths), -torch.inf).softmax(1)
    values = x.float() if broken() else torch.where(used(x, lengths)[..., None], x.float(), 0)
    return (weights[..., None] * values).sum(1).to(x.dtype)


def squares_times(x, w, lengths):
    return (torch.where(used(x, lengths), x, 0) * w).sum(1)


def weight_gradient_reads_padding(x, w, lengths):
    return torch.where(used(x, lengths), x * w, 0).sum(1) if broken() else squares_times(x, w, lengths)


def softmax(x):
    return x.softmax(-1)


def shares_maximum(x):
    """One maximum serves a whole tile of rows."""
    exp = (x - (x.amax() if broken() else x.amax(-1, keepdim=True)).detach()).exp()
    return exp / exp.sum(-1, keepdim=True)
