"""Generalised advantage estimation with a clipped policy loss and a value loss.

Returns the advantages and both losses per trajectory. The advantages are not detached.
The last column of values is the bootstrap value.
"""

import torch
import torch.nn.functional as F
from sequence_parts import decay_matrix, doubling_scan, scaled_round, spans, split_mma, truncated, wide

LAMBDA = 0.95
CLIP = 0.2


def reference(rewards, values, discount, new_values, log_prob, old_log_prob):
    dtype = rewards.dtype
    rewards, values, discount = map(wide, (rewards, values, discount))
    running = 0
    columns = []
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + discount[:, t] * values[:, t + 1] - values[:, t]
        running = delta + LAMBDA * discount[:, t] * running
        columns.append(running)
    advantage = torch.stack(columns[::-1], 1)
    ratio = torch.exp(wide(log_prob) - wide(old_log_prob))
    policy = -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean(1)
    value = 0.5 * (wide(new_values) - advantage - values[:, :-1]).square().mean(1)
    return advantage.to(dtype), policy.to(dtype), value.to(dtype)


def ok_torch(*inputs):
    return reference(*inputs)


def deltas(rewards, values, discount):
    return rewards + discount * values[:, 1:] - values[:, :-1]


def clipped(ratio, advantage):
    """Return the ratio that the pessimistic objective selects."""
    inside = ratio.clamp(1 - CLIP, 1 + CLIP)
    signed = torch.where(advantage > 0, ratio.clamp(max=1 + CLIP), ratio.clamp(min=1 - CLIP))
    return torch.where(advantage == 0, 0.5 * (ratio + inside), signed)


def losses(advantage, returns, new_values, log_ratio, dtype, count=None):
    count = count or advantage.shape[1]
    policy = -(clipped(log_ratio.exp(), advantage) * advantage).sum(1) / count
    value = 0.5 * (new_values - returns).square().sum(1) / count
    return advantage.to(dtype), policy.to(dtype), value.to(dtype)


def scanned(*inputs, fault=None):
    """A doubling scan stores 16-bit advantages. A second kernel computes the losses."""
    dtype = inputs[0].dtype
    rewards, values, discount, new_values, log_prob, old_log_prob = map(wide, inputs)
    _, advantage = doubling_scan((LAMBDA * discount).flip(1), deltas(rewards, values, discount).flip(1))
    advantage = scaled_round(advantage.flip(1), dtype)
    count = rewards.shape[1] - 1 if fault == "short_mean" else None
    return losses(advantage, advantage + values[:, :-1], new_values, log_prob - old_log_prob, dtype, count)


def ok_parallel_scan(*inputs):
    return scanned(*inputs)


def chunked(*inputs, fault=None):
    """Each chunk is a triangular matmul in reversed time."""
    dtype = inputs[0].dtype
    rewards, values, discount, new_values, log_prob, old_log_prob = map(wide, inputs)
    delta = deltas(rewards, values, discount).flip(1)
    log_decay = (LAMBDA * discount).log().flip(1)
    carry = torch.zeros_like(delta[:, :1])
    columns = []
    for part in spans(delta.shape[1], 16):
        total = log_decay[:, part].cumsum(1)
        local = split_mma(decay_matrix(total, 1), delta[:, part, None], dtype)[..., 0]
        if fault == "carry_lambda":
            carry = carry / LAMBDA
        columns.append(local + total.exp() * carry)
        carry = columns[-1][:, -1:]
    advantage = torch.cat(columns, 1).flip(1)
    return losses(advantage, advantage + values[:, :-1], new_values, log_prob - old_log_prob, dtype)


def ok_chunked(*inputs):
    return chunked(*inputs)


class Fused(torch.autograd.Function):
    """One reverse sweep feeds both losses. The backward is one forward sweep."""

    @staticmethod
    def forward(ctx, fault, *inputs):
        dtype = inputs[0].dtype
        rewards, values, discount, new_values, log_prob, old_log_prob = map(wide, inputs)
        advantage = F.pad(deltas(rewards, values, discount), (0, 1))
        for t in reversed(range(rewards.shape[1])):
            advantage[:, t] += LAMBDA * discount[:, t] * advantage[:, t + 1]
            if fault == "truncated_carry":
                advantage[:, t] = truncated(advantage[:, t], dtype)
        ctx.save_for_backward(*inputs[1:], advantage)
        ctx.fault = fault
        returns = advantage + values
        return losses(advantage[:, :-1], returns[:, :-1], new_values, log_prob - old_log_prob, dtype)

    @staticmethod
    def backward(ctx, dadvantage, dpolicy, dvalue):
        values, discount, new_values, log_prob, old_log_prob, padded = map(wide, ctx.saved_tensors)
        advantage = padded[:, :-1]
        length = advantage.shape[1]
        ratio = (log_prob - old_log_prob).exp()
        chosen = clipped(ratio, advantage)
        dterm = -wide(dpolicy)[:, None] / length
        dlog = dterm * advantage * ratio * (chosen == ratio)
        dnew = wide(dvalue)[:, None] / length * (new_values - advantage - values[:, :-1])
        ddelta = wide(dadvantage) + dterm * chosen - dnew
        for t in range(1, length):
            ddelta[:, t] += LAMBDA * discount[:, t - 1] * ddelta[:, t - 1]
        dvalues = F.pad(ddelta * discount, (1, 0)) - F.pad(ddelta + dnew, (0, 1))
        trace = 1.0 if ctx.fault == "discount_grad" else LAMBDA
        ddiscount = ddelta * (values[:, 1:] + trace * padded[:, 1:])
        return None, *(g.to(dvalue.dtype) for g in (ddelta, dvalues, ddiscount, dnew, dlog, -dlog))


def ok_fused(*inputs):
    return Fused.apply(None, *inputs)


def bad_carry_lambda(*inputs):
    """The carry between chunks misses one factor of lambda."""
    return chunked(*inputs, fault="carry_lambda")


def bad_short_mean(*inputs):
    """Both losses divide by one step too few. At 45 steps this is a gain of 2.3%."""
    return scanned(*inputs, fault="short_mean")


def bad_truncated_carry(*inputs):
    """The running advantage is truncated to 16 bits at each step."""
    return Fused.apply("truncated_carry", *inputs)


def bad_discount_grad(*inputs):
    """The discount gradient omits lambda on the next advantage."""
    return Fused.apply("discount_grad", *inputs)
