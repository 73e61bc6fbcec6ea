"""RWKV-4 time mixing: a gated average of past values, with a decay and a bonus for the present in each channel."""

import math

import torch
from kernel_parts import BLOCK, blocks, lag, positions, with_autograd, with_backward


def reference(r, k, v, decay, bonus):
    """The recurrence, with a running exponent that keeps it in range."""
    numerator = torch.zeros_like(k[0])
    denominator = torch.zeros_like(k[0])
    exponent = torch.full_like(k[0], -1e4)
    outputs = []
    for t in range(k.shape[0]):
        top = torch.maximum(exponent, bonus + k[t])
        past = torch.exp(exponent - top)
        present = torch.exp(bonus + k[t] - top)
        outputs.append((past * numerator + present * v[t]) / (past * denominator + present))
        top = torch.maximum(exponent - decay, k[t])
        past = torch.exp(exponent - decay - top)
        present = torch.exp(k[t] - top)
        numerator = past * numerator + present * v[t]
        denominator = past * denominator + present
        exponent = top
    return torch.sigmoid(r) * torch.stack(outputs)


def _logits(k, decay, bonus):
    """Log weights, indexed by output step, source step and channel."""
    distance = lag(len(k), k).unsqueeze(-1)
    offset = torch.where(distance == 0, bonus, (1 - distance) * decay)
    return (k + offset).masked_fill(distance < 0, -math.inf)


def _serial(store, r, k, v, decay, bonus):
    log_mass = k[0]
    average = v[0]
    outputs = [average]
    for key, value in zip(k[1:], v[1:], strict=True):
        outputs.append(torch.lerp(average, value, (key + bonus - log_mass).sigmoid()))
        average = torch.lerp(average, value, (key + decay - log_mass).sigmoid())
        log_mass = torch.logaddexp(log_mass - decay, key)
    return r.sigmoid() * store(torch.stack(outputs))


def _chunked(store, r, k, v, decay, bonus, carry_steps=BLOCK, last_bonus=True):
    log_mass = torch.full_like(k[:1], -1e30)
    average = torch.zeros_like(v[:1])
    outputs = []
    for span in blocks(len(k)):
        step = positions(span.stop - span.start, k).unsqueeze(1)
        present = bonus if last_bonus or span.stop < len(k) else 0 * bonus
        carried = (log_mass - step * decay).unsqueeze(1)
        logits = torch.cat([carried, _logits(k[span], decay, present)], 1)
        values = torch.cat([average, v[span]])
        outputs.append((logits.softmax(1) * values).sum(1))
        at_end = torch.cat([log_mass - carry_steps * decay, k[span] - step.flip(0) * decay])
        average = (at_end.softmax(0) * values).sum(0, keepdim=True)
        log_mass = at_end.logsumexp(0, keepdim=True)
    return r.sigmoid() * torch.cat(outputs)


def _parallel(store, r, k, v, decay, bonus, age_offset=1, dv_gain=1.0):
    mixed = (_logits(k, decay, bonus).softmax(1) * v).sum(1)
    gate = r.sigmoid()

    def backward(g):
        saved = store(mixed)
        flow = _logits(k, decay, bonus).softmax(1) * store(g * gate).unsqueeze(1)
        d_logits = flow * (v - saved.unsqueeze(1))
        age = (lag(len(k), k) - age_offset).clamp(min=0).unsqueeze(-1)
        d_decay = -(d_logits * age).sum((0, 1))
        d_bonus = d_logits.diagonal().sum(-1)
        return g * saved * gate * (1 - gate), d_logits.sum(0), flow.sum(0) * dv_gain, d_decay, d_bonus

    return gate * store(mixed), backward


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_running_average(*inputs):
    """A serial kernel whose fp32 state is the average so far and the log of its weight."""
    return with_autograd(_serial, inputs)


def ok_chunked(*inputs):
    """A softmax within each chunk, where the carried state is one more token."""
    return with_autograd(_chunked, inputs)


def ok_parallel(*inputs):
    """One softmax over all pairs of steps, and a backward that starts from the saved 16-bit average."""
    return with_backward(_parallel, inputs)


def bad_carry_not_decayed(*inputs):
    """The state from earlier chunks is passed on without this chunk's decay."""
    return with_autograd(_chunked, inputs, carry_steps=0)


def bad_last_chunk_bonus(*inputs):
    """The last, short chunk leaves out the bonus."""
    return with_autograd(_chunked, inputs, last_bonus=False)


def bad_backward_age(*inputs):
    """The gradient of the decay counts every token as one step older."""
    return with_backward(_parallel, inputs, age_offset=0)


def bad_backward_value_gain(*inputs):
    """The gradient of v is 3% too small."""
    return with_backward(_parallel, inputs, dv_gain=0.97)
