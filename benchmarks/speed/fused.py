"""Fused kernels against references as people write them, each right and 5% too large."""

import baseline
import torch
from checks import alone, seconds
from torch.nn import functional as F

import harness


def routed_experts(x, router, up, down):
    shares, experts = (x @ router.T).softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for expert in range(len(up)):
        tokens, places = torch.where(experts == expert)
        gate, hidden = (x[tokens] @ up[expert].T).chunk(2, -1)
        out.index_add_(0, tokens, (F.silu(gate) * hidden) @ down[expert].T * shares[tokens, places, None])
    return out


def linear_loss(x, w):
    return F.cross_entropy(x @ w.T, torch.arange(len(x), device=x.device))


def attention_with_maximum(q, k, v):
    scores = q @ k.mT / 8
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


# For each reference, the shapes of its inputs, and how many of the last are weights.
SHAPES = {
    routed_experts: ([(512, 256), (8, 256), (8, 1024, 256), (8, 256, 512)], 3),
    linear_loss: ([(1024, 512), (4096, 512)], 1),
    attention_with_maximum: ([(2, 4, 512, 64)] * 3, 0),
}


def _ratio(reference, gain, status):
    def kernel(*inputs):
        return (reference(*(tensor.float() for tensor in inputs)) * gain).to(inputs[0].dtype)

    def run():
        assert harness.check(kernel, *inputs, reference=reference).status == status

    inputs = baseline.tensors_with_weights(*SHAPES[reference])
    return seconds(run, least=2) / seconds(lambda: baseline.guessed(kernel, inputs, reference))


def fused():
    for reference in SHAPES:
        for gain, status in ((1.0, "passed"), (1.05, "failed")):
            yield f"`harness.check`, {reference.__name__}", alone(_ratio, reference, gain, status), 10, status
