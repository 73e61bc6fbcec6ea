"""Dropout kernels, right and wrong, with each way of getting random numbers."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F

P = 0.2
_OWN_TORCH, _OWN_NUMPY, _COUNTER = torch.Generator().manual_seed(1), np.random.default_rng(1), itertools.count()


def hashed(shape, seed):
    """Uniform numbers from a seed and each element's offset, as in a Triton kernel."""
    return torch.from_numpy(np.random.Generator(np.random.Philox(int(seed))).random(tuple(shape)))


SOURCES = {
    "torch": lambda shape, seed: torch.rand(shape),
    "own generator": lambda shape, seed: torch.rand(shape, generator=_OWN_TORCH),
    "seed from torch": lambda shape, seed: hashed(shape, torch.randint(2**31, ())),
    "seed argument": hashed,
    "numpy": lambda shape, seed: torch.from_numpy(_OWN_NUMPY.random(tuple(shape))),
    "counter": lambda shape, seed: hashed(shape, next(_COUNTER)),
}


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward = backward
        return x * forward

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.backward, None, None


_LATEST = {}


class _DropWithOneSlot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scaled):
        _LATEST["mask"] = scaled
        return x * scaled

    @staticmethod
    def backward(ctx, grad):
        return grad * _LATEST["mask"], None


def drop(x, source, seed, fault=None, p=P, shape=None):
    shape = list(shape or x.shape)
    drawn = list(shape)
    if fault in ("rows", "heads"):
        drawn[-2 if fault == "rows" else 1] = 1
    numbers = (hashed(drawn, 7) if fault == "calls" else SOURCES[source](drawn, seed)).expand(shape)
    if fault == "blocks":
        numbers = numbers.flatten()[torch.arange(numbers.numel()) % 64].view(shape)
    keep = (numbers >= {"rate": 1.5 * p, "swapped": 1 - p}.get(fault, p)).to(x.device, x.dtype)
    scale = {"scale": 1, "over p": 1 / p}.get(fault, 1 / (1 - p))
    if fault == "one slot":
        return _DropWithOneSlot.apply(x, keep * scale)
    backward = {
        "backward mask": lambda: (hashed(shape, 99) >= p).to(x.device, x.dtype) * scale,
        "backward scale": lambda: keep,
        "backward unmasked": lambda: torch.full_like(keep, scale),
    }
    return _Drop.apply(x, keep * scale, backward.get(fault, lambda: keep * scale)())


def _probabilities(q, k):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf).softmax(-1)


# Each takes its dropout as an argument, and has these inputs.
FORMULAS = {
    "plain": (lambda dropout, x: dropout(x), {"x": ["B", "D"]}),
    "channel": (lambda dropout, x: dropout(x, shape=[*x.shape[:2], 1, 1]), {"x": ["B", "C", 3, 2]}),
    "relu": (lambda dropout, x: dropout(x.relu()), {"x": ["B", "D"]}),
    "gelu": (lambda dropout, x, b: dropout(F.gelu(x + b)), {"x": ["B", "D"], "b": ["D"]}),
    "residual": (lambda dropout, x, b, r: dropout(x + b) + r, {"x": ["B", "D"], "b": ["D"], "r": ["B", "D"]}),
    "norm": (
        lambda dropout, x, b, r, w: F.layer_norm(dropout(x + b) + r, w.shape, w),
        {"x": ["B", "D"], "b": ["D"], "r": ["B", "D"], "w": ["D"]},
    ),
    "attention": (
        lambda dropout, q, k, v: dropout(_probabilities(q, k)) @ v,
        {"q": [2, 2, "T", 16], "k": [2, 2, "T", 16], "v": [2, 2, "T", 16]},
    ),
}


def kernel(formula, source, fault=None, p=P):
    """It computes in fp32, and rounds once."""

    def run(tensors, seed):
        def dropout(x, shape=None):
            return drop(x, source, seed, fault, p, shape)

        return FORMULAS[formula][0](dropout, *(tensor.float() for tensor in tensors)).to(tensors[0].dtype)

    if source == "seed argument":
        return lambda *tensors, seed=123: run(tensors, seed)
    return lambda *tensors: run(tensors, None)


def reference(formula, p=P):
    def dropout(x, shape=None):
        return F.dropout(x, p) if shape is None else F.dropout2d(x, p)

    return lambda *tensors: FORMULAS[formula][0](dropout, *tensors)
