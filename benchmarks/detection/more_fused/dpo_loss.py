"""The scalar loss of direct preference optimization, from the logits of chosen and rejected answers."""

import torch
import torch.nn.functional as F
from kernel_parts import blocks, positions, whole_blocks, with_autograd, with_backward

BETA = 0.1


def reference(logits, tokens, lengths, frozen_logps):
    """Sum each answer's log-probabilities in fp32, and compare the pair's margin with the frozen model's."""
    token_logps = logits.float().log_softmax(-1).gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
    mask = torch.arange(tokens.shape[-1], device=tokens.device) < lengths.unsqueeze(-1)
    chosen, rejected = (token_logps * mask).sum(-1) - frozen_logps.float()
    return -F.logsigmoid(BETA * (chosen - rejected)).mean().to(logits.dtype)


def _picked(logits, tokens):
    return logits.take_along_dim(tokens[..., None], -1)[..., 0]


def _margins(token_logps, live, frozen_logps):
    rewards = BETA * (torch.where(live, token_logps, 0).sum(-1) - frozen_logps)
    return rewards[0] - rewards[1]


def _softplus(z):
    return torch.logaddexp(z, torch.zeros_like(z))


def _streamed_lse(logits, rescale_last):
    peak = logits[..., 0]
    mass = 0
    for span in blocks(logits.shape[-1]):
        old_peak = peak
        peak = old_peak.maximum(logits[..., span].amax(-1))
        if rescale_last or span.stop < logits.shape[-1]:
            mass = mass * (old_peak - peak).exp()
        mass = mass + (logits[..., span] - peak[..., None]).exp().sum(-1)
    return peak + mass.log()


def _online(store, logits, tokens, lengths, frozen_logps, rescale_last=True, softmax_tail=True):
    words = logits.shape[-1]
    live = positions(tokens.shape[-1], tokens) < lengths[..., None]
    lse = _streamed_lse(logits, rescale_last)
    margins = _margins(_picked(logits, tokens) - lse, live, frozen_logps)

    def backward(g):
        pull = g * BETA * torch.sigmoid(-margins) / len(margins)
        weight = torch.stack([pull, -pull])[..., None] * live
        word = positions(words, tokens)
        p = (logits - lse[..., None]).exp()
        if not softmax_tail:
            p = p * (word < whole_blocks(words))
        d_logits = weight[..., None] * torch.where(word == tokens[..., None], p - 1, p)
        return d_logits, None, None, None

    return _softplus(-margins).mean(), backward


def _pair_by_pair(store, logits, tokens, lengths, frozen_logps, loss_gain=1.0):
    pairs = logits.shape[1]
    loss = 0
    gradients = []
    for i in range(pairs):
        live = positions(tokens.shape[-1], tokens) < lengths[:, i, None]
        logps = logits[:, i].log_softmax(-1)
        margin = _margins(_picked(logps, tokens[:, i]), live, frozen_logps[:, i])
        loss = loss + _softplus(-margin) / pairs
        pull = BETA * torch.sigmoid(-margin) / pairs
        weight = torch.stack([pull, -pull])[:, None] * live
        target = F.one_hot(tokens[:, i], logits.shape[-1])
        gradients.append(store(weight[..., None] * (logps.exp() - target)))
    return loss * loss_gain, lambda g: (g * torch.stack(gradients, 1), None, None, None)


def _vocabulary_shards(store, logits, tokens, lengths, frozen_logps, overrun=0):
    lse = torch.stack([shard.logsumexp(-1) for shard in logits.chunk(3, -1)]).logsumexp(0)
    live = positions(tokens.shape[-1], tokens) < lengths[..., None] + overrun
    return _softplus(-_margins(_picked(logits, tokens) - lse, live, frozen_logps)).mean()


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_online(*inputs):
    """An online log-sum-exp, from which the backward recomputes the softmax."""
    return with_backward(_online, inputs)


def ok_gradient_in_forward(*inputs):
    """One pair at a time, storing its 16-bit gradient for the backward to scale."""
    return with_backward(_pair_by_pair, inputs)


def ok_vocabulary_shards(*inputs):
    """Three shards of the vocabulary, whose log-sum-exps are merged."""
    return with_autograd(_vocabulary_shards, inputs)


def bad_padding_token(*inputs):
    """Each answer includes its first token of padding."""
    return with_autograd(_vocabulary_shards, inputs, overrun=1)


def bad_last_block_rescale(*inputs):
    """The running sum is not rescaled for the last block of the vocabulary."""
    return with_backward(_online, inputs, rescale_last=False)


def bad_loss_gain(*inputs):
    """The loss is 2.5% too large, and its gradient is right."""
    return with_backward(_pair_by_pair, inputs, loss_gain=1.025)


def bad_backward_vocabulary_tail(*inputs):
    """The gradient lacks the softmax term in the last, short block of the vocabulary."""
    return with_backward(_online, inputs, softmax_tail=False)
