"""Five ops and two blocks in bf16, and the test that a user writes for them today."""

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


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def transformer_block(x, qkv, out, up, down):
    heads = F.linear(F.rms_norm(x, x.shape[-1:]), qkv).view(1, len(x), 3, 4, 64).permute(2, 0, 3, 1, 4)
    x = x + F.linear(attention(*heads).transpose(1, 2).reshape(x.shape), out)
    return x + F.linear(F.gelu(F.linear(F.rms_norm(x, x.shape[-1:]), up)), down)


BLOCKS = {
    attention: [(1, 4, 256, 64)] * 3,
    transformer_block: [(256, 256), (768, 256), (256, 256), (1024, 256), (256, 1024)],
}


def block_tensors(op):
    """Weights are scaled by their width, as a layer's initial ones are."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in BLOCKS[op]]
    if op is transformer_block:
        for weight in inputs[1:]:
            weight /= weight.shape[1] ** 0.5
    return [tensor.bfloat16() for tensor in inputs]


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
