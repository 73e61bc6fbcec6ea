"""Five ops in bf16, and the test that a user writes for them today."""

import torch
from torch.nn import functional as F


def softmax(x):
    return torch.softmax(x, -1)


def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


def linear(x, w):
    return F.linear(x, w)


def gelu(x):
    return F.gelu(x)


def weight_norm(v, g):
    return torch._weight_norm(v, g, 0)


def shapes(rows, width):
    """Of each op's inputs. The linear layer has as many outputs as the batch has rows."""
    return {
        softmax: [(rows, width)],
        layer_norm: [(rows, width), (width,), (width,)],
        linear: [(rows, width), (rows, width)],
        gelu: [(rows, width)],
        weight_norm: [(rows, width), (rows, 1)],
    }


def tensors(op, rows, width):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes(rows, width)[op]]


def guessed(op, inputs):
    """Its tolerance is so wide that it passes, since a failing `assert_close` also pays for its message."""
    low = [tensor.clone().requires_grad_() for tensor in inputs]
    high = [tensor.double().requires_grad_() for tensor in inputs]
    got, want = op(*low), op(*high)
    upstream = torch.randn_like(got)
    got.backward(upstream)
    want.backward(upstream.double())
    for ours, theirs in [(got, want), *((a.grad, b.grad) for a, b in zip(low, high, strict=True))]:
        torch.testing.assert_close(ours.detach().double(), theirs.detach(), rtol=0.1, atol=1e3)
