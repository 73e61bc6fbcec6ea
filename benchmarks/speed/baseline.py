"""Five ops, two blocks and a recurrence in bf16, and the test that a user writes for them today."""

import torch
from torch.nn import functional as F

# Of every input. `run.py` sets it, and each measure's process takes it over.
device = "cpu"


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
    return [torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes(rows, width)[op]]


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
    return tensors_with_weights(BLOCKS[op], 4 if op is transformer_block else 0)


def tensors_with_weights(shapes, weights):
    """The last so many are scaled by their width, as a layer's initial weights are."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    for weight in inputs[len(inputs) - weights :]:
        weight /= weight.shape[-1] ** 0.5
    return [tensor.to(device, torch.bfloat16) for tensor in inputs]


def linear_attention_by_steps(q, k, v, log_gate):
    """A reference as people write it, with a loop over the tokens."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v, log_gate = (tensor.to(wide) for tensor in (q, k, v, log_gate))
    state, out = 0, torch.zeros_like(v)
    for t in range(q.shape[1]):
        state = state * log_gate[:, t, :, None].exp() + k[:, t, :, None] * v[:, t, None]
        out[:, t] = (q[:, t, :, None] * state).sum(1)
    return out.to(dtype)


def linear_attention(q, k, v, log_gate):
    """Its kernel, which rounds the operands of each chunk's matmuls."""

    def operand(tensor):
        return tensor.to(q.dtype).float()

    state, rows = torch.zeros(len(q), k.shape[-1], v.shape[-1], device=q.device), []
    for query, key, value, log in zip(*(one.float().split(16, 1) for one in (q, k, v, log_gate)), strict=True):
        summed = log.cumsum(1)
        query = operand(query * summed.exp())
        scores = operand((query @ operand(key * (-summed).exp()).mT).tril())
        rows.append(query @ operand(state) + scores @ value)
        state = state * summed[:, -1, :, None].exp() + operand(key * (summed[:, -1:] - summed).exp()).mT @ value
    return torch.cat(rows, 1).to(q.dtype)


def linear_attention_tensors(tokens=256):
    q, k, v, gate = torch.randn(4, 4, tokens, 64, generator=torch.Generator().manual_seed(0))
    return [tensor.to(device, torch.bfloat16) for tensor in (q, k, v, F.logsigmoid(gate) / 16)]


def guessed(op, inputs, reference=None):
    """Its tolerance is so wide that it passes, since a failing `assert_close` also pays for its message."""
    low = [tensor.clone().requires_grad_() if tensor.is_floating_point() else tensor for tensor in inputs]
    high = [tensor.double().requires_grad_() if tensor.is_floating_point() else tensor for tensor in inputs]
    got, want = op(*low), (reference or op)(*high)
    upstream = torch.randn_like(got)
    got.backward(upstream)
    want.backward(upstream.double())
    for ours, theirs in [(got, want), *((a.grad, b.grad) for a, b in zip(low, high, strict=True) if a.requires_grad)]:
        torch.testing.assert_close(ours.detach().double(), theirs.detach(), rtol=0.1, atol=1e3)
