"""A linear layer and a KTO-like loss. Returns the mean loss and the reward of each sequence."""

import torch
from layer_parts import cast_all, dot, online_statistics, rounded, tiles, wide

BETA = 0.1
UNDESIRABLE_WEIGHT = 1.33


def labels(x, weight, early=0):
    """The targets and the mask of the completion tokens."""
    batch, length, _ = x.shape
    sequence = torch.arange(batch)[:, None]
    position = torch.arange(length)
    target = (sequence * 53 + position * 29 + 7) % len(weight)
    return target, (position >= 3 + sequence % 4 - early) & (position < length - 2 * (sequence % 3))


def preference(reward, kl):
    """The mean loss and its derivative by each reward. Even sequences are the desirable ones."""
    desirable = torch.arange(len(reward)) % 2 == 0
    sign = torch.where(desirable, 1.0, -1.0).to(reward.dtype)
    weight = torch.full_like(reward, UNDESIRABLE_WEIGHT).masked_fill(desirable, 1) / len(reward)
    margin = sign * (reward - BETA * wide(kl))
    miss = torch.sigmoid(-margin)
    return (weight * miss).sum(), -sign * weight * miss * torch.sigmoid(margin)


def finish(ratio, kl):
    reward = BETA * ratio
    return cast_all(kl.dtype, preference(reward, kl)[0], reward)


def project(x, weight):
    return wide(x) @ wide(weight).T * x.shape[-1] ** -0.5


def reference(x, weight, frozen_logps, kl):
    target, mask = labels(x, weight)
    logits = x @ (weight * x.shape[-1] ** -0.5).T
    logps = wide(logits).log_softmax(-1).gather(-1, target[..., None]).squeeze(-1)
    return finish((logps * mask).sum(-1) - (wide(frozen_logps) * mask).sum(-1), kl)


def ok_torch(*inputs):
    return reference(*inputs)


def by_sequence(x, weight, frozen_logps, kl, narrow_total=False):
    """Projects the completion of one sequence at a time and stores its logits in 16 bits."""
    target, mask = labels(x, weight)
    table = weight.float()
    ratios = []
    for row, live in enumerate(mask):
        logits = rounded(project(x[row, live], table), x.dtype)
        total = logits.log_softmax(-1).gather(1, target[row, live, None]).sum()
        if narrow_total:
            total = rounded(total, x.dtype)
        ratios.append(total - frozen_logps[row, live].float().sum())
    return finish(torch.stack(ratios), kl)


def ok_by_sequence(*inputs):
    return by_sequence(*inputs)


def online(x, weight, frozen_logps, kl, early=0, padding=0):
    """Streams over vocabulary tiles and sums the log ratios of the tokens."""
    target, mask = labels(x, weight, early)
    hidden = x.float()
    table = weight.float()
    blocks = [project(hidden, table[span]) for span in tiles(len(weight), 64)]
    blocks[-1] = torch.nn.functional.pad(blocks[-1], (0, padding))
    peak, total = online_statistics(blocks)
    picked = torch.cat(blocks, -1).gather(-1, target[..., None]).squeeze(-1)
    return finish(((picked - peak - total.log() - frozen_logps.float()) * mask).sum(-1), kl)


def ok_online(*inputs):
    return online(*inputs)


class Recomputed(torch.autograd.Function):
    """Saves two statistics for each token. The backward rebuilds each tile of logits."""

    @staticmethod
    def forward(ctx, fault, x, weight, frozen_logps, kl):
        target, mask = labels(x, weight)
        blocks = [project(x, weight[span]) for span in tiles(len(weight), 48)]
        peak, total = online_statistics(blocks)
        picked = torch.cat(blocks, -1).gather(-1, target[..., None]).squeeze(-1)
        reward = BETA * ((picked - peak - total.log() - frozen_logps.float()) * mask).sum(-1)
        loss, slope = preference(reward, kl)
        ctx.fault = fault
        ctx.save_for_backward(x, weight, peak, total, slope)
        return cast_all(x.dtype, loss, reward)

    @staticmethod
    def backward(ctx, dloss, dreward):
        x, weight, peak, total, slope = ctx.saved_tensors
        target, mask = labels(x, weight)
        dlogp = BETA * (dloss.float() * slope + dreward.float())[:, None] * mask
        # A power of two keeps the 16-bit operand in range.
        unit = torch.exp2(dlogp.abs().max().clamp(min=1e-30).log2().ceil())
        dx = torch.zeros(x.shape)
        dweight = torch.zeros(weight.shape)
        for span in tiles(len(weight), 48):
            probs = torch.exp(project(x, weight[span]) - peak[..., None]) / total[..., None]
            if ctx.fault == "last_column" and span.stop == len(weight):
                probs[..., -1] = 0
            hit = torch.arange(span.start, span.stop) == target[..., None]
            dlogits = (hit.float() - probs) * (dlogp / unit)[..., None]
            dx += dot(dlogits, weight[span], x.dtype)
            dweight[span] = dot(dlogits.flatten(0, 1).T, x.flatten(0, 1), x.dtype)
        scale = unit * x.shape[-1] ** -0.5
        dkl = -BETA * dloss.float() * slope.sum()
        return None, *cast_all(x.dtype, dx * scale, dweight * scale, -dlogp, dkl)


def ok_recomputed(*inputs):
    return Recomputed.apply(None, *inputs)


def bad_narrow_sequence_total(*inputs):
    """The log-probability of each sequence is stored in 16 bits before the subtraction."""
    return by_sequence(*inputs, narrow_total=True)


def bad_prompt_edge(*inputs):
    """The mask includes the last token of the prompt."""
    return online(*inputs, early=1)


def bad_padded_column(*inputs):
    """One padding column with logit zero enters the denominator."""
    return online(*inputs, padding=1)


def bad_last_column_gradient(*inputs):
    """The backward masks the probability of the last vocabulary entry."""
    return Recomputed.apply("last_column", *inputs)
