"""GRPO's clipped policy loss from logits, with asymmetric clipping and a clamped KL penalty."""

import torch
import torch.nn.functional as F
from tile_parts import iota, merge_stats, pick, softmax_stats, tiles, with_autograd, with_backward

LOW, HIGH, BETA = 0.8, 1.28, 0.1


def reference(logits, tokens, lengths, old_logps, frozen_logps, advantages):
    """Average over each answer's tokens and then over the answers, in fp32."""
    logps = logits.float().log_softmax(-1).gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
    ratio = (logps - old_logps.float()).exp()
    advantage = advantages.float().unsqueeze(-1)
    policy = -torch.minimum(ratio * advantage, ratio.clamp(LOW, HIGH) * advantage)
    gap = (frozen_logps.float() - logps).clamp(-20, 20)
    kl = (gap.exp() - gap - 1).clamp(max=10)
    mask = torch.arange(tokens.shape[-1], device=tokens.device) < lengths.unsqueeze(-1)
    return (((policy + BETA * kl) * mask).sum(-1) / lengths).mean().to(logits.dtype)


def _objective(logps, old_logps, frozen_logps, advantage, high=HIGH):
    """Each token's loss, and the slopes of its policy term and of its penalty."""
    ratio = (logps - old_logps).exp()
    bounded = torch.where(advantage >= 0, ratio.clamp(max=high), ratio.clamp(min=LOW))
    gap = (frozen_logps - logps).clamp(-20, 20)
    kl = gap.expm1() - gap
    policy_slope = torch.where(bounded == ratio, -advantage * ratio, 0)
    kl_slope = torch.where(kl <= 10, -BETA * gap.expm1(), 0)
    return BETA * kl.clamp(max=10) - advantage * bounded, policy_slope, kl_slope


def _shares(tokens, lengths, dtype):
    live = iota(tokens.shape[-1], tokens) < lengths[:, None]
    return live.to(dtype) / (lengths[:, None] * len(lengths))


def _online(store, logits, tokens, lengths, old_logps, frozen_logps, advantages, rescale_last=True, kl_gradient=True):
    words = logits.shape[-1]
    stats = None
    for span in tiles(words):
        stats = merge_stats(stats, softmax_stats(logits[..., span]), rescale_last or span.stop < words)
    peak, mass = stats
    logps = pick(logits, tokens) - peak - mass.log()
    losses, policy_slope, kl_slope = _objective(logps, old_logps, frozen_logps, advantages[:, None])
    shares = _shares(tokens, lengths, logits.dtype)

    def backward(g):
        pull = g * shares * (policy_slope + kl_slope if kl_gradient else policy_slope)
        d_logits = torch.empty_like(logits)
        for span in tiles(words):
            p = (logits[..., span] - peak[..., None]).exp() / mass[..., None]
            hit = iota(words, tokens)[span] == tokens[..., None]
            d_logits[..., span] = pull[..., None] * torch.where(hit, 1 - p, -p)
        return d_logits, None, None, None, None, None

    return (losses * shares).sum(), backward


def _answer_by_answer(store, logits, tokens, lengths, old_logps, frozen_logps, advantages, loss_gain=1.0):
    loss, d_logits = 0, torch.zeros_like(logits)
    for i, length in enumerate(lengths.tolist()):
        for span in tiles(length, 8):
            logps = logits[i, span].log_softmax(-1)
            picked = pick(logps, tokens[i, span])
            losses, *slopes = _objective(picked, old_logps[i, span], frozen_logps[i, span], advantages[i])
            loss = loss + losses.sum() / length
            target = F.one_hot(tokens[i, span], logits.shape[-1])
            d_logits[i, span] = sum(slopes)[:, None] * (target - logps.exp()) / length
    return loss_gain * loss / len(lengths), lambda g: (g * d_logits / len(lengths), None, None, None, None, None)


def _vocabulary_shards(store, logits, tokens, lengths, old_logps, frozen_logps, advantages, high=HIGH):
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    mass = sum(shard.exp().sum(-1) for shard in shifted.chunk(3, -1))
    losses = _objective(pick(shifted, tokens) - mass.log(), old_logps, frozen_logps, advantages[:, None], high)[0]
    return (losses * _shares(tokens, lengths, logits.dtype)).sum()


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_online(*inputs):
    """An online softmax over tiles of the vocabulary, which the backward recomputes."""
    return with_backward(_online, inputs)


def ok_answer_by_answer(*inputs):
    """Chunks of each answer's live tokens, whose fp32 gradient is computed during the forward."""
    return with_backward(_answer_by_answer, inputs)


def ok_vocabulary_shards(*inputs):
    """Three shards of the vocabulary under one maximum, and a clip on the side of the advantage's sign."""
    return with_autograd(_vocabulary_shards, inputs)


def bad_symmetric_clip(*inputs):
    """The ratio is clipped at 1.2 in place of 1.28, which shows where advantages are positive."""
    return with_autograd(_vocabulary_shards, inputs, high=1.2)


def bad_last_tile_rescale(*inputs):
    """The running sum is not rescaled for the last tile of the vocabulary."""
    return with_backward(_online, inputs, rescale_last=False)


def bad_loss_gain(*inputs):
    """The loss is 2% too large, and its gradient is right."""
    return with_backward(_answer_by_answer, inputs, loss_gain=1.02)


def bad_backward_kl_term(*inputs):
    """The gradient lacks the term of the KL penalty."""
    return with_backward(_online, inputs, kl_gradient=False)
