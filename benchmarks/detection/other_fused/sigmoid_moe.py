"""A mixture of SwiGLU experts with sigmoid top-k routing, renormalised weights and a shared expert."""

import torch
import torch.nn.functional as F
from tile_parts import TILE, iota, silu_slope, tiles, with_autograd, with_backward

TOP_K, ROUTE_SCALE = 2, 2.5
IN_SCALE, OUT_SCALE = 24**-0.5, 20**-0.5


def _mlp(x, w_in, w_out):
    gate, up = (F.linear(x, w_in) * IN_SCALE).chunk(2, dim=-1)
    return F.linear(F.silu(gate) * up, w_out) * OUT_SCALE


def reference(x, router, w_in, w_out, shared_in, shared_out):
    """Route in fp32, and loop over the experts."""
    top, chosen = (F.linear(x.float(), router.float()) * IN_SCALE).topk(TOP_K, dim=-1)
    scores = top.sigmoid()
    weights = (ROUTE_SCALE * scores / (scores.sum(-1, keepdim=True) + 1e-20)).to(x.dtype)
    out = _mlp(x, shared_in, shared_out)
    for expert in range(len(router)):
        token, slot = torch.where(chosen == expert)
        out = out.index_add(0, token, weights[token, slot, None] * _mlp(x[token], w_in[expert], w_out[expert]))
    return out


def _route(x, router, naive_sigmoid=False):
    top, chosen = (x @ router.T * IN_SCALE).topk(TOP_K)
    scores = top.exp() / (1 + top.exp()) if naive_sigmoid else top.sigmoid()
    return ROUTE_SCALE * scores / (scores.sum(-1, keepdim=True) + 1e-20), chosen, top


def _expert(store, rows, w_in, w_out):
    gate, up = store(rows @ w_in.T * IN_SCALE).chunk(2, -1)
    hidden = store(F.silu(gate) * up)

    def backward(d_out):
        d_hidden = store(d_out @ w_out * OUT_SCALE)
        d_both = store(torch.cat([d_hidden * up * silu_slope(gate), d_hidden * F.silu(gate)], -1))
        return store(d_both @ w_in * IN_SCALE), d_both.T @ rows * IN_SCALE, d_out.T @ hidden * OUT_SCALE

    return store(hidden @ w_out.T * OUT_SCALE), backward


def _grouped(store, x, router, w_in, w_out, shared_in, shared_out, group_tail=True, sum_term=True, shared_gain=1.0):
    weights, chosen, top = _route(x, router)
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=len(router)).tolist()
    out, shared_backward = _expert(store, x, shared_in, shared_out)
    work = []
    for expert, group in enumerate(order.split(counts)):
        for span in tiles(len(group)):
            if not group_tail and span.start > 0 and span.stop - span.start < TILE:
                continue
            token, slot = group[span] // TOP_K, group[span] % TOP_K
            y, expert_backward = _expert(store, x[token], w_in[expert], w_out[expert])
            out = out.index_add(0, token, weights[token, slot, None] * y)
            work.append((expert, token, slot, y, expert_backward))

    def backward(g):
        dx, d_shared_in, d_shared_out = shared_backward(g)
        dw_in, dw_out, d_weights = torch.zeros_like(w_in), torch.zeros_like(w_out), torch.zeros_like(weights)
        for expert, token, slot, y, expert_backward in work:
            d_rows, tile_in, tile_out = expert_backward(store(g[token] * weights[token, slot, None]))
            dx.index_add_(0, token, d_rows)
            dw_in[expert] += tile_in
            dw_out[expert] += tile_out
            d_weights[token, slot] = (g[token] * y).sum(-1)
        if sum_term:
            d_weights = d_weights - (d_weights * weights).sum(-1, keepdim=True) / ROUTE_SCALE
        d_logits = x.new_zeros(len(x), len(router)).scatter(1, chosen, d_weights * weights * (-top).sigmoid())
        d_logits = d_logits * IN_SCALE
        return dx + d_logits @ router, d_logits.T @ x, dw_in, dw_out, d_shared_in, d_shared_out * shared_gain

    return out, backward


def _masked(store, x, router, w_in, w_out, shared_in, shared_out):
    weights, chosen, _ = _route(x, router)
    hit = chosen == iota(len(router), x)[:, None, None]
    experts = [(shared_in, shared_out, x, 1)]
    for expert, slots in enumerate(hit):
        weight = (weights * slots).sum(-1, keepdim=True)
        experts.append((w_in[expert], w_out[expert], x * slots.any(-1, keepdim=True), weight))
    out = 0
    for first, second, rows, weight in experts:
        gates, ups = first.chunk(2)
        for span in tiles(len(gates)):
            hidden = store(F.silu(rows @ gates[span].T * IN_SCALE) * (rows @ ups[span].T * IN_SCALE))
            out = out + weight * (hidden @ second[:, span].T * OUT_SCALE)
    return out


def _gathered(store, x, router, w_in, w_out, shared_in, shared_out, naive_sigmoid=False):
    weights, chosen, _ = _route(x, router, naive_sigmoid)
    chosen, weights = F.pad(chosen, (0, 1), value=len(router)), F.pad(weights, (0, 1), value=1.0)
    first, second = torch.cat([w_in, shared_in[None]]), torch.cat([w_out, shared_out[None]])
    parts = []
    for span in tiles(len(x)):
        both = sum(torch.einsum("tkhd,td->tkh", first[chosen[span]][..., k], x[span, k]) for k in tiles(x.shape[1]))
        gate, up = store(both * IN_SCALE).chunk(2, -1)
        y = torch.einsum("tkdh,tkh->tkd", second[chosen[span]], store(F.silu(gate) * up))
        parts.append(store(y * OUT_SCALE * weights[span, :, None]).sum(1))
    return torch.cat(parts)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_grouped(*inputs):
    """Tokens sorted by expert and run through grouped GEMMs in tiles, with an explicit backward."""
    return with_backward(_grouped, inputs)


def ok_masked(*inputs):
    """No sort: each expert loads masked rows, and fuses both products over tiles of its hidden width."""
    return with_autograd(_masked, inputs)


def ok_gathered(*inputs):
    """A decode kernel that gathers each token's weights, with the shared expert as one more slot."""
    return with_autograd(_gathered, inputs)


def bad_group_tail(*inputs):
    """An expert's tile count is max(1, rows // 16), so the short tile after a full one is dropped."""
    return with_backward(_grouped, inputs, group_tail=False)


def bad_sigmoid_overflow(*inputs):
    """The sigmoid is exp(s) / (1 + exp(s)), which is NaN for large logits (router scaled by 100)."""
    return with_autograd(_gathered, inputs, naive_sigmoid=True)


def bad_backward_normaliser_term(*inputs):
    """The backward treats the sum of the chosen scores as a constant."""
    return with_backward(_grouped, inputs, sum_term=False)


def bad_backward_shared_gain(*inputs):
    """The gradient of shared_out is 2% too large."""
    return with_backward(_grouped, inputs, shared_gain=1.02)
