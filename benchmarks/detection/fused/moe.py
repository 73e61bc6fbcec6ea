"""Top-2 mixture of SiLU experts. The router's logits are an input; a tie goes to the first expert."""

import torch
import torch.nn.functional as F
from fused_tools import in_fp32, kernel, silu_slope, staged

UP, DOWN = 32**-0.5, 48**-0.5


def _chosen(logits):
    return logits.detach().argsort(dim=-1, descending=True, stable=True)[:, :2]


def _mask(logits):
    return torch.zeros_like(logits, dtype=torch.bool).scatter(1, _chosen(logits), True)


def _gates(logits):
    return logits.masked_fill(~_mask(logits), -torch.inf).softmax(-1)


def reference(x, logits, up, down):
    """Every expert on every token, weighted by gates that are zero outside the top two."""
    return (_gates(logits).T[..., None] * (F.silu(x @ up * UP) @ down * DOWN)).sum(0)


def _grouped(*inputs, capacity=None, gate_eps=0.0, accumulate=True, ddown_gain=1.0):
    def body(low, x, logits, up, down):
        gates, out, saved = _gates(logits) / (1 + gate_eps), torch.zeros_like(x), []
        for e, mask in enumerate(_mask(logits).T):
            rows = mask.nonzero()[:capacity, 0]
            z = low(x[rows] @ up[e] * UP)
            y = low(low(F.silu(z)) @ down[e] * DOWN)
            out[rows] += gates[rows, e, None] * y
            saved.append((rows, z, y))

        def backward(g):
            dx, dgates, dup, ddown = (torch.zeros_like(t) for t in (x, logits, up, down))
            for e, (rows, z, y) in enumerate(saved):
                dy = low(g[rows] * gates[rows, e, None])
                dz = low(dy @ down[e].T * DOWN * silu_slope(z))
                dgates[rows, e] = (g[rows] * y).sum(-1)
                dup[e], ddown[e] = x[rows].T @ dz * UP, low(F.silu(z)).T @ dy * DOWN
                dx[rows] = low(dz @ up[e].T * UP) + (dx[rows] if accumulate else 0)
            return dx, gates * (dgates - (gates * dgates).sum(-1, keepdim=True)), dup, ddown * ddown_gain

        return out, backward

    return kernel(body, *inputs)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_fp32(*inputs):
    """All fp32 inside, with one final cast."""
    return in_fp32(reference, *inputs)


def ok_grouped(*inputs):
    """Tokens are gathered for each expert; the backward reads 16-bit activations."""
    return _grouped(*inputs)


def ok_gathered_weights(*inputs):
    """Each token gathers its experts' weights, and the gate is applied before the second product."""

    def body(low, x, logits, up, down):
        chosen = _chosen(logits)
        gates = logits.gather(1, chosen).softmax(-1)
        hidden = low(F.silu(torch.einsum("td,tkdh->tkh", x, up[chosen]) * UP) * gates[..., None])
        return torch.einsum("tkh,tkhd->td", hidden, down[chosen]) * DOWN

    return staged(body, *inputs)


def bad_capacity(*inputs):
    """Each expert silently drops the tokens after its 29th."""
    return _grouped(*inputs, capacity=29)


def bad_gate_gain(*inputs):
    """The gates are renormalised by a sum that is 2.5% too large."""
    return _grouped(*inputs, gate_eps=0.025)


def bad_backward_overwrite(*inputs):
    """The second expert overwrites the first one's gradient of x."""
    return _grouped(*inputs, accumulate=False)


def bad_backward_weight_gain(*inputs):
    """The gradient of the down projection is 2.5% too large."""
    return _grouped(*inputs, ddown_gain=1.025)
