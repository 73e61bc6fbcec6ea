"""Kernels that choose by a matmul's result, which they store in 16 bits as a library's matmul does.

Each function is a reference as it stands. `as_kernel` makes a correct kernel of it, and a keyword plants a fault.
"""

import torch
from support import randn
from torch.nn import functional as F


def as_kernel(function, **faults):
    def op(*inputs):
        dtype = inputs[0].dtype
        wide = [one.float() if one.is_floating_point() else one for one in inputs]
        return function(*wide, stored=lambda t: t.to(dtype).float(), **faults).to(dtype)

    return op


def exact(values):
    return values


def router(x, w, *, stored=exact, k=2, gain=1.0):
    values, chosen = stored(x @ w.T).topk(k)
    return gain * x.new_zeros(len(x), len(w)).scatter(1, chosen, values.softmax(-1))


def sorting_router(x, w, *, stored=exact, k=2):
    shares = stored(x @ w.T).softmax(-1)
    chosen = shares.sort(descending=True).indices[:, :k]
    return shares * torch.zeros_like(shares).scatter(1, chosen, 1.0)


def router_by_threshold(x, w, *, stored=exact, k=2):
    logits = stored(x @ w.T)
    return logits.softmax(-1) * (logits >= logits.topk(k).values[:, -1:])


def max_sim(queries, documents, *, stored=exact, skipped=0):
    return stored(queries @ documents.mT)[..., skipped:].amax(-1).sum(-1)


def jump_relu(x, w, log_threshold, decoder, *, stored=exact, shift=0.0):
    before = stored(x @ w.T)
    return stored(before * (before > log_threshold.exp() + shift)) @ decoder


def sparse_autoencoder(x, w, decoder, *, stored=exact, k=16):
    before = stored(x @ w.T)
    values, chosen = before.topk(k)
    return torch.zeros_like(before).scatter(1, chosen, values.relu()) @ decoder


def product_keys(x, first, second, table, *, stored=exact, k=4):
    left, right = x.chunk(2, -1)
    left_scores, left_places = stored(left @ first.T).topk(k)
    right_scores, right_places = stored(right @ second.T).topk(k)
    scores, best = (left_scores[:, :, None] + right_scores[:, None]).flatten(1).topk(k)
    places = (left_places[:, :, None] * len(second) + right_places[:, None]).flatten(1).gather(1, best)
    return (scores.softmax(-1)[..., None] * table[places]).sum(1)


def looped_experts(x, w, up, down, *, stored=exact, gain=1.0):
    values, chosen = stored(x @ w.T).topk(2)
    gates = values.softmax(-1)
    out = torch.zeros_like(x)
    for expert in range(len(w)):
        tokens, slots = torch.where(chosen == expert)
        result = stored(stored(F.silu(stored(x[tokens] @ up[expert]))) @ down[expert])
        out = out.index_add(0, tokens, result * gates[tokens, slots, None] * (gain if expert == 1 else 1.0))
    return out


def experts_with_capacity(x, w, experts, *, stored=exact, spare=0):
    gates, chosen = stored(x @ w.T).softmax(-1).max(-1)
    is_chosen = F.one_hot(chosen, len(w))
    has_room = is_chosen * (is_chosen.cumsum(0) <= len(x) // len(w) + spare)
    return torch.einsum("te,ted->td", has_room * gates[:, None], stored(torch.einsum("th,ehd->ted", x, experts)))


def expert_choice(x, w, experts, *, stored=exact, spare=0):
    gates, tokens = stored(x @ w.T).softmax(-1).T.topk(len(x) // len(w) + spare)
    results = stored(x[tokens] @ experts) * gates[..., None]
    return torch.zeros_like(x).index_add(0, tokens.flatten(), results.flatten(0, 1))


def _shapes(function, tokens):
    """Of each input, with its standard deviation."""
    x = ((tokens, 32), 1)
    if function is max_sim:
        return [((tokens // 32, 32, 32), 1), ((tokens // 32, 100, 32), 0.2)]
    if function is jump_relu:
        return [x, ((128, 32), 0.2), ((128,), 0.2), ((128, 32), 0.1)]
    if function is sparse_autoencoder:
        return [x, ((512, 32), 0.2), ((512, 32), 0.2)]
    if function is product_keys:
        return [x, ((32, 16), 0.25), ((32, 16), 0.25), ((1024, 32), 1)]
    if function is looped_experts:
        return [x, ((4, 32), 0.2), ((4, 32, 48), 0.2), ((4, 48, 32), 0.2)]
    if function in (experts_with_capacity, expert_choice):
        return [x, ((8, 32), 0.2), ((8, 32, 32), 0.2)]
    return [x, ((64, 32), 0.2)]


def inputs_of(function, seed, tokens=512, dtype=torch.bfloat16):
    shapes = _shapes(function, tokens)
    return [(scale * randn(*shape, seed=10 * seed + at)).to(dtype) for at, (shape, scale) in enumerate(shapes)]
