"""A router's load-balancing loss plus its z-loss, over the tokens that are not padding."""

import torch
import torch.nn.functional as F
from tile_parts import TILE, iota, merge_stats, softmax_stats, tiles, with_autograd, with_backward

TOP_K, Z_WEIGHT, SCALE = 2, 0.02, 24**-0.5


def reference(x, router, mask):
    """The Switch Transformer's balance loss and the mean squared log-sum-exp, in fp32."""
    logits = F.linear(x.float(), router.float()) * SCALE
    experts = logits.shape[-1]
    share = mask.to(logits.dtype) / mask.sum()
    routed = F.one_hot(logits.topk(TOP_K, dim=-1).indices, experts).sum(1)
    load = (share[:, None] * routed).sum(0) / TOP_K
    importance = (share[:, None] * logits.softmax(-1)).sum(0)
    z_loss = (share * logits.logsumexp(-1).square()).sum()
    return (experts * (load * importance).sum() + Z_WEIGHT * z_loss).to(x.dtype)


def _histogram(logits, mask):
    chosen = logits.topk(TOP_K).indices
    return ((chosen[..., None] == iota(logits.shape[-1], logits)) & mask[:, None, None]).sum((0, 1)).to(logits.dtype)


def _token_tiles(store, x, router, mask, z_factor=2, dw_tail=True):
    live = mask.sum().to(x.dtype)
    counts = mass = squares = 0
    for span in tiles(len(x)):
        logits = x[span] @ router.T * SCALE
        counts = counts + _histogram(logits, mask[span])
        mass = mass + (logits.softmax(-1) * mask[span, None]).sum(0)
        squares = squares + (logits.logsumexp(-1).square() * mask[span]).sum()
    price = counts * len(router) / (TOP_K * live)

    def backward(g):
        dx, dw = torch.empty_like(x), torch.zeros_like(router)
        for span in tiles(len(x)):
            logits = x[span] @ router.T * SCALE
            p = logits.softmax(-1)
            pull = price - (p * price).sum(-1, keepdim=True) + z_factor * Z_WEIGHT * logits.logsumexp(-1, keepdim=True)
            d_logits = store(p * pull * mask[span, None])
            dx[span] = d_logits @ router
            if dw_tail or span.stop - span.start == TILE:
                dw += d_logits.T @ x[span]
        return dx * (g * SCALE / live), dw * (g * SCALE / live), None

    return ((price * mass).sum() + Z_WEIGHT * squares) / live, backward


def _per_token_cost(store, x, router, mask, mask_z=True):
    live = mask.sum().to(x.dtype)
    logits = x @ router.T * SCALE
    price = _histogram(logits, mask) * len(router) / (TOP_K * live)
    peak = logits[:, 0].detach()
    mass = cost = 0
    for span in tiles(len(router), 4):
        old_peak, peak = peak, peak.maximum(logits[:, span].detach().amax(-1))
        carry, weights = (old_peak - peak).exp(), (logits[:, span] - peak[:, None]).exp()
        mass = carry * mass + weights.sum(-1)
        cost = carry * cost + (weights * price[span]).sum(-1)
    squares = (peak + mass.log()).square()
    return ((cost / mass * mask).sum() + Z_WEIGHT * (squares * mask if mask_z else squares).sum()) / live


def _expert_shards(store, x, router, mask, low_accumulator=False):
    live = mask.sum().to(x.dtype)
    logits = x @ router.T * SCALE
    shards = logits.chunk(3, -1)
    stats = None
    for shard in shards:
        stats = merge_stats(stats, softmax_stats(shard))
    peak, mass = stats
    p = torch.cat([(shard - peak[:, None]).exp() for shard in shards], -1) * (mask / mass)[:, None]
    importance = 0
    for span in tiles(len(x), 1 if low_accumulator else 64):
        importance = importance + p[span].sum(0)
        if low_accumulator:
            importance = store(importance)
    balance = (_histogram(logits, mask) * importance).sum() * len(router) / (TOP_K * live)
    return (balance + Z_WEIGHT * ((peak + mass.log()).square() * mask).sum()) / live


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_token_tiles(*inputs):
    """Partial sums over tiles of tokens, with an explicit backward that recomputes the logits."""
    return with_backward(_token_tiles, inputs)


def ok_per_token_cost(*inputs):
    """A histogram first, and then each token's expected load from an online softmax over the experts."""
    return with_autograd(_per_token_cost, inputs)


def ok_expert_shards(*inputs):
    """Three shards of the experts, whose softmax statistics are merged."""
    return with_autograd(_expert_shards, inputs)


def bad_padding_in_z_loss(*inputs):
    """The z-loss also sums the tokens of padding."""
    return with_autograd(_per_token_cost, inputs, mask_z=False)


def bad_low_accumulator(*inputs):
    """Each token adds its probabilities to a total that is kept in 16 bits."""
    return with_autograd(_expert_shards, inputs, low_accumulator=True)


def bad_backward_z_factor(*inputs):
    """The derivative of the squared log-sum-exp lacks its factor of 2."""
    return with_backward(_token_tiles, inputs, z_factor=1)


def bad_backward_token_tail(*inputs):
    """The router's gradient lacks the last, short tile of tokens."""
    return with_backward(_token_tiles, inputs, dw_tail=False)
