"""Sigmoid cross-attention over a long context, with a bias of minus the logarithm of the number of keys."""

import math

import torch
from attention_parts import TILE, tiles, widen, with_autograd, with_backward

SCALE = 24**-0.5


def reference(q, k, v):
    """The plain formula, with the scores in fp32."""
    return (widen(q) @ widen(k).mT * SCALE - math.log(k.shape[1])).sigmoid().to(v.dtype) @ v


def _streamed(gpu, q, k, v, narrow_accumulator=False, dq_tail=True):
    def logits(keys):
        return gpu.dot(q, k[:, keys].mT) * SCALE - math.log(k.shape[1])

    out = 0
    for keys in tiles(k.shape[1]):
        out = out + gpu.dot(logits(keys).sigmoid(), v[:, keys])
        if narrow_accumulator:
            out = gpu.store(out)

    def backward(g):
        dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
        for keys in tiles(k.shape[1]):
            z = logits(keys)
            ds = gpu.dot(g, v[:, keys].mT) * z.sigmoid() * (-z).sigmoid()
            dk[:, keys], dv[:, keys] = gpu.dot(ds.mT, q), gpu.dot(z.sigmoid().mT, g)
            if dq_tail or keys.stop % TILE == 0:
                dq += gpu.dot(ds, k[:, keys])
        return dq * SCALE, dk * SCALE, dv

    return out, backward


def _split_exp2(gpu, q, k, v, fold_sign=True):
    parts = []
    for keys in tiles(k.shape[1], 128):
        z = gpu.dot(q, k[:, keys].mT) * (SCALE * math.log2(math.e)) - math.log2(k.shape[1])
        upper = (z > 0) & fold_sign
        e = torch.where(upper, -z, z).exp2()
        parts.append(gpu.dot(torch.where(upper, 1, e) / (1 + e), v[:, keys]))
    return torch.stack(parts).sum(0)


def _transposed(gpu, q, k, v, padded_count=False):
    count = math.ceil(k.shape[1] / 64) * 64 if padded_count else k.shape[1]
    columns = []
    for rows in tiles(q.shape[1]):
        total = 0
        for keys in reversed(tiles(k.shape[1], 64)):
            scores = sum(gpu.dot(k[:, keys, part], q[:, rows, part].mT) for part in tiles(q.shape[-1]))
            total = total + gpu.dot(v[:, keys].mT, (scores * SCALE - math.log(count)).sigmoid())
        columns.append(total)
    return torch.cat(columns, -1).mT.contiguous()


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_streamed(*inputs):
    """One loop over key tiles, with an explicit backward that recomputes the weights."""
    return with_backward(_streamed, inputs)


def ok_split_exp2(*inputs):
    """Splits of the keys with fp32 partial outputs, and a sigmoid built from exp2 of a non-positive number."""
    return with_autograd(_split_exp2, inputs)


def ok_transposed(*inputs):
    """Transposed tiles from the last key to the first, with the scores summed over blocks of features."""
    return with_autograd(_transposed, inputs)


def bad_16_bit_accumulator(*inputs):
    """The output is rounded to 16 bits after each key tile, which shows most on positive inputs."""
    return with_backward(_streamed, inputs, narrow_accumulator=True)


def bad_sigmoid_overflow(*inputs):
    """The sigmoid is e / (1 + e) for either sign, which gives NaN on large logits."""
    return with_autograd(_split_exp2, inputs, fold_sign=False)


def bad_bias_counts_padding(*inputs):
    """The bias counts the keys after padding to whole tiles."""
    return with_autograd(_transposed, inputs, padded_count=True)


def bad_backward_query_tail(*inputs):
    """The gradient of q leaves out the last, partial tile of keys."""
    return with_backward(_streamed, inputs, dq_tail=False)
