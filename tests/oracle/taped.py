"""Small references that have a tape, and their expectations."""

import torch
from support import randn
from torch.nn import functional as F

import harness
from harness.oracle.expectation import Expectation
from harness.oracle.gradients import attach, before_backward, wide_upstream

TABLE = randn(4, 40, seed=5)
LENGTHS, EXPERTS = torch.tensor([1, 3, 2]), torch.tensor([[0, 2], [1, 0], [2, 1], [0, 1], [0, 2], [2, 0]])


def in_place(x, w):
    total = torch.tensor(0.5).expand(x.shape).clone()
    for row in range(len(x)):
        total[row] += x[row] * w
    return total.mul_(x).relu_()


def by_a_loop(x, w):
    total = x[0] * w
    for row in x[1:]:
        total = total + row * w
    return total


def by_experts(x, w):
    out = torch.zeros_like(x)
    for expert in EXPERTS.unique().tolist():
        tokens, _ = torch.where(expert == EXPERTS)
        out = out.index_add(0, tokens, (x[tokens] * w * (expert + 1)).tanh())
    return out


def by_offsets(x, w):
    ends = LENGTHS.cumsum(0)
    return torch.cat([(x[end - length : end] * w).softmax(0) for end, length in zip(ends, LENGTHS, strict=True)])


def rotated(x, w):
    pairs = torch.view_as_complex((x * 2).reshape(6, 20, 2))
    return torch.view_as_real(pairs * torch.polar(w[:20].abs(), w[20:])).flatten(1)


STRAIGHT = {
    "given experts": by_experts,
    "given offsets": by_offsets,
    "given splits": lambda x, w: torch.cat([part.softmax(0) for part in (x * w).tensor_split(LENGTHS.cumsum(0)[:2])]),
    "a given mask": lambda x, w: (x * w)[EXPERTS[:, 0] != 1].exp(),
    "saves nothing": lambda x, w: F.gelu(x) + w,
    "saves its result": lambda x, w: (x * w).softmax(-1),
    "views": lambda x, w: (x.mT[::2].exp().mT @ x[:, 1::2].mT).diagonal() * w[:6],
    "constants": lambda x, w: x[[0, 2, 2, 5]] * TABLE + TABLE[1, ::2].repeat(2) * w,
    "in place": in_place,
    "a loop of additions": by_a_loop,
    "a gate": lambda x, w: x * (x * w).sigmoid(),
    "a marker": lambda x, w: harness.low(x * w).tanh(),
    "a kink": lambda x, w: (x.round() * w).relu(),
    "a mask": lambda x, w: (x * w).masked_fill(TABLE[0] > 0, -torch.inf).softmax(-1),
    "a block": lambda x, w: F.layer_norm(F.scaled_dot_product_attention(x, x, x, is_causal=True), w.shape, w),
    "complex pairs": rotated,
    "an FFT": lambda x, w: torch.fft.irfft(torch.fft.rfft(x, 80) * torch.fft.rfft(w, 80))[:, :40],
    "a conjugate": lambda x, w: (torch.fft.fft(x) * torch.fft.fft(w).conj()).imag,
    "a loss": lambda x, w: F.cross_entropy(x * w, torch.arange(6)),
}


def inputs_in(dtype, scale=1.0):
    return {"x": (randn(6, 40) * scale).to(dtype), "w": randn(40, seed=1).to(dtype)}


def expected_of(op, inputs, seed=2, **keys):
    upstream = {"out": randn(*op(inputs["x"].float(), inputs["w"].float()).shape, 1, seed=seed)[..., 0]}

    def program(wide):
        leaves = {name: attach(tensor) for name, tensor in wide.items()}
        live = {"out": op(**wide)}
        outputs = before_backward(live, {"out": torch.float32})
        if live["out"].shape != upstream["out"].shape:
            return outputs
        grads = torch.autograd.grad(
            live["out"], list(leaves.values()), wide_upstream(upstream, live), materialize_grads=True
        )
        return outputs | dict(zip(leaves, grads, strict=True))

    return Expectation(program, inputs, inputs["x"].dtype, upstream=upstream, **keys)
