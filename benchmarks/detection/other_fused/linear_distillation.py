"""The heads of a student and a frozen teacher, and the KL divergence between them at a temperature."""

import torch
import torch.nn.functional as F
from tile_parts import merge_stats, padded, softmax_stats, split_k, tiles, with_autograd, with_backward

TEMPERATURE, STUDENT_SCALE, TEACHER_SCALE = 2.0, 0.25, 0.25


def reference(x, w, teacher_x, teacher_w):
    """Logits in the model's dtype, and the divergence in fp32, times the squared temperature."""
    student = (F.linear(x, w) * STUDENT_SCALE).float() / TEMPERATURE
    teacher = (F.linear(teacher_x, teacher_w) * TEACHER_SCALE).float() / TEMPERATURE
    kl = F.kl_div(student.log_softmax(-1), teacher.log_softmax(-1), reduction="batchmean", log_target=True)
    return (kl * TEMPERATURE**2).to(x.dtype)


def _token_chunks(store, x, w, teacher_x, teacher_w, log_of_probability=False, dx_gain=1.0):
    loss, dx, dw = 0, torch.empty_like(x), torch.zeros_like(w)
    factor = TEMPERATURE * STUDENT_SCALE / len(x)
    for span in tiles(len(x)):
        log_q = (store(x[span] @ w.T * STUDENT_SCALE) / TEMPERATURE).log_softmax(-1)
        log_p = (store(teacher_x[span] @ teacher_w.T * TEACHER_SCALE) / TEMPERATURE).log_softmax(-1)
        p = log_p.exp()
        loss = loss + (p * ((p.log() if log_of_probability else log_p) - log_q)).sum()
        d_logits = store(log_q.exp() - p)
        dx[span] = store(d_logits @ w * factor)
        dw += d_logits.T @ x[span] * factor
    return loss * TEMPERATURE**2 / len(x), lambda g: (g * dx * dx_gain, g * dw, None, None)


def _one_pass(store, x, w, teacher_x, teacher_w, rescale_cross=True):
    def logits(span):
        return x @ w[span].T * STUDENT_SCALE / TEMPERATURE, teacher_x @ teacher_w[span].T * TEACHER_SCALE / TEMPERATURE

    s_peak, t_peak = logits(slice(0, 1))
    s_mass = t_mass = cross = 0
    for span in tiles(len(w)):
        s, t = logits(span)
        s_old, s_peak = s_peak, s_peak.maximum(s.amax(-1, keepdim=True))
        t_old, t_peak = t_peak, t_peak.maximum(t.amax(-1, keepdim=True))
        s, t, s_step, t_step = s - s_peak, t - t_peak, s_old - s_peak, t_old - t_peak
        cross = (cross + t_mass * (t_step - s_step)) * (t_step.exp() if rescale_cross else 1)
        cross = cross + (t.exp() * (t - s)).sum(-1, keepdim=True)
        s_mass = s_mass * s_step.exp() + s.exp().sum(-1, keepdim=True)
        t_mass = t_mass * t_step.exp() + t.exp().sum(-1, keepdim=True)

    def backward(g):
        dx, dw = torch.zeros_like(x), torch.empty_like(w)
        for span in tiles(len(w)):
            s, t = logits(span)
            d_logits = store((s - s_peak).exp() / s_mass - (t - t_peak).exp() / t_mass)
            dx += d_logits @ w[span]
            dw[span] = d_logits.T @ x
        factor = g * TEMPERATURE * STUDENT_SCALE / len(x)
        return dx * factor, dw * factor, None, None

    return (cross / t_mass + (s_mass / t_mass).log()).mean() * TEMPERATURE**2, backward


def _sharded_log_softmax(store, x, w, scale, mask_padding):
    shards = [store(split_k(x, shard.T) * scale) / TEMPERATURE for shard in w.chunk(2)]
    stats = None
    for shard in shards:
        lanes = shard if mask_padding else F.pad(shard, (0, padded(shard.shape[1]) - shard.shape[1]))
        stats = merge_stats(stats, softmax_stats(lanes))
    return [shard - stats[0][:, None] - stats[1].log()[:, None] for shard in shards]


def _vocabulary_shards(store, x, w, teacher_x, teacher_w, mask_padding=True):
    student = _sharded_log_softmax(store, x, w, STUDENT_SCALE, mask_padding)
    teacher = _sharded_log_softmax(store, teacher_x, teacher_w, TEACHER_SCALE, mask_padding)
    total = sum((log_p.exp() * (log_p - log_q)).sum() for log_q, log_p in zip(student, teacher, strict=True))
    return total * TEMPERATURE**2 / len(x)


def ok_torch(*inputs):
    """The reference, run eagerly in the tested dtype."""
    return reference(*inputs)


def ok_token_chunks(*inputs):
    """Chunks of tokens with 16-bit logits, whose gradients are computed during the forward."""
    return with_backward(_token_chunks, inputs)


def ok_one_pass(*inputs):
    """One pass over the vocabulary with two online softmaxes and a running cross term, and an explicit backward."""
    return with_backward(_one_pass, inputs)


def ok_vocabulary_shards(*inputs):
    """Two shards of the vocabulary with split-K logits, which merge statistics and then add their divergences."""
    return with_autograd(_vocabulary_shards, inputs)


def bad_cross_term_rescale(*inputs):
    """The running cross term is not rescaled when the teacher's maximum rises."""
    return with_backward(_one_pass, inputs, rescale_cross=False)


def bad_padding_lanes(*inputs):
    """The padding lanes of each shard's last tile enter both softmaxes as logits of zero."""
    return with_autograd(_vocabulary_shards, inputs, mask_padding=False)


def bad_log_of_zero(*inputs):
    """The log is taken of the teacher's probability, which is 0 for large logits (teacher_x scaled by 100)."""
    return with_backward(_token_chunks, inputs, log_of_probability=True)


def bad_backward_input_gain(*inputs):
    """The gradient of x is 2% too large."""
    return with_backward(_token_chunks, inputs, dx_gain=1.02)
