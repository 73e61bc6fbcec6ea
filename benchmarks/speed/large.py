"""Kernels at production sizes, forward and backward: each must get a firm verdict within 8 GB."""

import time

import baseline
import torch
from checks import alone, more_memory, seconds
from torch.nn import functional as F

import harness

GB = 8
# Python and torch themselves take the rest.
MAX_MEMORY = "7GiB"


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=baseline.device)


def labels(count, classes):
    return torch.randint(classes, (count,), device=baseline.device)


def matmul(a, b):
    return a @ b


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.float(), targets)


class FusedCrossEntropy(torch.autograd.Function):
    """A few rows at a time, as a kernel does, so that it never holds all logits in float32."""

    @staticmethod
    def forward(ctx, logits, targets):
        normalisers = torch.cat([rows.float().logsumexp(-1) for rows in logits.split(64)])
        ctx.save_for_backward(logits, targets, normalisers)
        return (normalisers - logits.gather(1, targets[:, None])[:, 0].float()).mean()

    @staticmethod
    def backward(ctx, upstream):
        logits, targets, normalisers = ctx.saved_tensors
        grad = torch.empty_like(logits)
        for rows in torch.arange(len(logits), device=logits.device).split(64):
            shares = (logits[rows].float() - normalisers[rows, None]).exp()
            shares[rows - rows[0], targets[rows]] -= 1
            grad[rows] = (shares * (upstream / len(logits))).to(grad.dtype)
        return grad, None


def fused_cross_entropy(logits, targets):
    return FusedCrossEntropy.apply(logits, targets)


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def flash_attention(q, k, v):
    """torch's tiled kernel, with fp32 inside."""
    return attention(q.float(), k.float(), v.float()).to(q.dtype)


# The subject, its reference, and what makes the inputs.
KERNELS = {
    "A 4096x4096x4096 matmul": (matmul, matmul, lambda: [randn(4096, 4096), randn(4096, 4096)]),
    "Cross entropy over 4096 x 128,256": (
        fused_cross_entropy,
        cross_entropy,
        lambda: [randn(4096, 128_256), labels(4096, 128_256)],
    ),
    "Causal attention, 8 heads of length 4096": (
        flash_attention,
        attention,
        lambda: [randn(1, 8, 4096, 64) for _ in "qkv"],
    ),
}


def _cost(name):
    torch.manual_seed(0)
    op, reference, make = KERNELS[name]
    results = []

    def run():
        results.append(harness.check(op, *make(), reference=reference, max_memory=MAX_MEMORY))

    start = time.perf_counter()
    peak = more_memory(run)
    return peak, time.perf_counter() - start, results[0]


def large():
    for name in KERNELS:
        peak, took, result = alone(_cost, name)
        assert result.status == "passed", str(result)
        yield f"{name}, GB", peak / 1e9, GB, f"passed in {took:.3g} s"


def grouped_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def linear_cross_entropy(x, weight, targets):
    return F.cross_entropy(F.linear(x, weight), targets)


def gated_mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def preference_loss(x, weight, targets):
    scores = -F.cross_entropy(F.linear(x, weight).flatten(0, 1), targets.flatten(), reduction="none")
    chosen, rejected = scores.view(targets.shape).mean(1).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def experts(x, shares, chosen, up, down):
    out = torch.zeros_like(x)
    for expert in range(len(up)):
        tokens, places = torch.where(chosen == expert)
        gate, hidden = (x[tokens] @ up[expert]).chunk(2, -1)
        out.index_add_(0, tokens, (F.silu(gate) * hidden) @ down[expert] * shares[tokens, places, None])
    return out


def inputs_of_experts():
    logits, chosen = randn(4096, 8).float().topk(2)
    return [randn(4096, 1536), logits.softmax(-1), chosen, randn(8, 1536, 1536) / 39, randn(8, 768, 1536) / 28]


def paged_decode(q, k_cache, v_cache, pages):
    k, v = (cache[pages].flatten(1, 2).repeat_interleave(4, 2) for cache in (k_cache, v_cache))
    weights = (torch.einsum("bhd,bthd->bht", q, k) / 11.3).softmax(-1)
    return torch.einsum("bht,bthd->bhd", weights, v)


def inputs_of_decode():
    pages = torch.randperm(1100, device=baseline.device)[:1024].view(8, 128)
    return [randn(8, 32, 128), randn(1100, 16, 8, 128), randn(1100, 16, 8, 128), pages]


# Each is too large for the default limit, and small enough for the baseline. The reference, its inputs, and the target.
TOO_LARGE = {
    "RMSNorm, 4 x 2048 x 4096": (rms_norm, lambda: [randn(4, 2048, 4096), randn(4096)], 4),
    "A gated MLP, 4096 tokens, 1024 x 2816": (
        gated_mlp,
        lambda: [randn(4096, 1024), randn(2816, 1024) / 32, randn(2816, 1024) / 32, randn(1024, 2816) / 53],
        10,
    ),
    "Linear cross entropy, 4096 tokens, 512 x 32,000": (
        linear_cross_entropy,
        lambda: [randn(4096, 512), randn(32_000, 512) / 23, labels(4096, 32_000)],
        10,
    ),
    "Grouped attention, 4 x 16 heads of length 2048": (
        grouped_attention,
        lambda: [randn(4, heads, 2048, 64) for heads in (16, 8, 8)],
        10,
    ),
    "8 experts, 2 for each of 4096 tokens, 1536 x 768": (experts, inputs_of_experts, 10),
    "A paged decode, 8 x 32 heads over 2048 tokens": (paged_decode, inputs_of_decode, 10),
}
# Likewise, and no row of these has room for bounds.
WITHOUT_ROWS = {
    "A preference loss, 4 x 512 tokens, 512 x 32,000": (
        preference_loss,
        lambda: [randn(4, 512, 512), randn(32_000, 512) / 23, labels(2048, 32_000).view(4, 512)],
        10,
    ),
    "Causal attention, 8 heads of length 8192": (attention, lambda: [randn(1, 8, 8192, 64) for _ in "qkv"], 10),
}


def _over_baseline(name):
    torch.manual_seed(0)
    reference, make, _ = (TOO_LARGE | WITHOUT_ROWS)[name]
    inputs = make()

    def op(*inputs):
        return reference(*(one.float() if one.is_floating_point() else one for one in inputs)).bfloat16()

    def run():
        result = harness.check(op, *inputs, reference=reference)
        assert result.status == "passed", str(result)

    # A GPU's first run mostly loads kernels. On a CPU one run is long enough.
    ours = seconds(run, least=1 if baseline.device == "cpu" else 2)
    return ours, seconds(lambda: baseline.guessed(op, inputs, reference))


def by_rows():
    for how, kernels in (("by rows", TOO_LARGE), ("without rows", WITHOUT_ROWS)):
        for name, (_, _, target) in kernels.items():
            ours, theirs = alone(_over_baseline, name)
            yield f"`harness.check` {how}: {name}", ours / theirs, target, f"{ours:.3g} s beside {theirs:.2g} s"
