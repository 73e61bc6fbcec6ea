"""Softmax over the last dim."""

import torch
from reduction_tools import LOG2E, kernel, online_max_sum, pad, row_max, running_sum, tree_sum, whole_vectors


def _backward(grad, out, x):
    y = out.float()
    return y * (grad - (grad * y).sum(-1, keepdim=True))


def _online(x, rescale):
    v = x.float()
    top, total = online_max_sum(v, rescale)
    return ((v - top).exp() / total).to(x.dtype)


def _base_two(x, log2e):
    v = x.float()
    e = ((v - row_max(v)) * log2e).exp2()
    return (e * tree_sum(e).reciprocal()).to(x.dtype)


def reference(x):
    """The plain formula."""
    e = (x - row_max(x)).exp()
    return e / e.sum(-1, keepdim=True)


def ok_torch(x):
    """Torch's own op."""
    return torch.softmax(x, -1)


def ok_online(x):
    """Online softmax, with a hand-written backward that reads the saved output."""
    return kernel(lambda x: _online(x, rescale=True), _backward, x)


def ok_exp2(x):
    """Uses exp2 with a full-precision constant, a tree sum and a reciprocal multiply."""
    return _base_two(x, LOG2E)


def ok_staged(x):
    """Stages the exponentials in the input's dtype, sums them in fp32, and recomputes in the backward."""

    def forward(x):
        v = x.float()
        e = (v - row_max(v)).exp().to(x.dtype).float()
        return (e / e.sum(-1, keepdim=True)).to(x.dtype)

    return kernel(forward, lambda grad, out, x: _backward(grad, reference(x.float()), x), x)


def bad_no_max(x):
    """Does not subtract the maximum."""

    def forward(x):
        e = x.float().exp()
        return (e / e.sum(-1, keepdim=True)).to(x.dtype)

    return kernel(forward, _backward, x)


def bad_short_log2e_fp32(x):
    """Writes log2(e) as 1.4427."""
    return _base_two(x, 1.4427)


def bad_zero_padding(x):
    """Pads rows over 128 to a multiple of 4 with 0, not with minus infinity."""
    n = x.shape[-1]
    return reference(pad(x.float(), 4 if n > 128 else 1))[..., :n].to(x.dtype)


def bad_accumulator_16bit(x):
    """Accumulates the denominator's chunk sums in the input's dtype."""

    def forward(x):
        v = x.float()
        e = (v - row_max(v)).exp()
        return (e / running_sum(e, x.dtype)).to(x.dtype)

    return kernel(forward, _backward, x)


def bad_no_rescale(x):
    """Online softmax that does not rescale the running sum when the maximum rises."""
    return kernel(lambda x: _online(x, rescale=False), _backward, x)


def bad_backward_tail(x):
    """The backward's dot product drops the remainder modulo 4 of rows over 32."""

    def backward(grad, out, x):
        y = out.float()
        return y * (grad - whole_vectors(grad * y, 4, 32).sum(-1, keepdim=True))

    return kernel(lambda x: reference(x.float()).to(x.dtype), backward, x)
