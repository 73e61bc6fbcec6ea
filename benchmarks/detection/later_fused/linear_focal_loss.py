"""A linear layer and a focal loss with exponent 2, averaged over the targets that are not ignored."""

import torch
from layer_parts import dot, narrow_sum, online_statistics, tiles, wide

IGNORE = -100


def make_targets(tokens, classes):
    position = torch.arange(tokens)
    return ((position * 37 + 11) % classes).masked_fill(position % 29 == 3, IGNORE)


def project(x, weight, bias):
    return wide(x) @ wide(weight).T * x.shape[1] ** -0.5 + wide(bias)


def focal(logp):
    return -torch.expm1(logp).square() * logp


def reference(x, weight, bias):
    target = make_targets(len(x), len(weight))
    logits = torch.nn.functional.linear(x, weight * x.shape[1] ** -0.5, bias)
    entropy = torch.nn.functional.cross_entropy(wide(logits), target, ignore_index=IGNORE, reduction="none")
    loss = (1 - torch.exp(-entropy)) ** 2 * entropy
    return (loss.sum() / (target != IGNORE).sum()).to(x.dtype)


def ok_torch(*inputs):
    return reference(*inputs)


def ok_token_chunks(x, weight, bias):
    """Packs the live tokens and stores the logits of one chunk at a time in 16 bits."""
    target = make_targets(len(x), len(weight))
    live = torch.where(target != IGNORE)[0]
    table = weight.float()
    offset = bias.float()
    total = 0
    for rows in live.split(48):
        logits = project(x[rows], table, offset).to(x.dtype)
        total = total + focal(logits.float().log_softmax(-1).gather(1, target[rows, None])).sum()
    return (total / len(live)).to(x.dtype)


def online(x, weight, bias, skip_last_rescale=False):
    """Streams over class tiles with a running maximum and denominator."""
    target = make_targets(len(x), len(weight))
    hidden = x.float()
    spans = tiles(len(weight), 64)
    blocks = [project(hidden, weight[span], bias[span]) for span in spans]
    peak, total = online_statistics(blocks, skip_last_rescale)
    picked = 0
    for span, block in zip(spans, blocks, strict=False):
        picked = picked + (block * (torch.arange(span.start, span.stop) == target[:, None])).sum(-1)
    live = target != IGNORE
    return focal((picked - peak - total.log())[live]).mean().to(x.dtype)


def ok_online(*inputs):
    return online(*inputs)


class EarlyGradients(torch.autograd.Function):
    """Computes the gradients in the forward. The backward only scales them."""

    @staticmethod
    def forward(ctx, fault, x, weight, bias):
        dtype = x.dtype
        target = make_targets(len(x), len(weight))
        live = target != IGNORE
        dx = torch.zeros(x.shape)
        dweight = torch.zeros(weight.shape)
        dbias = torch.zeros(bias.shape)
        total = 0
        for rows in tiles(len(x), 64):
            logps = project(x[rows], weight, bias).log_softmax(-1)
            index = target[rows, None].clamp(min=0)
            logp = logps.gather(1, index)
            total = total + focal(logp)[live[rows]].sum()
            miss = -torch.expm1(logp)
            exponent = 1 if fault == "exponent" else 2
            factor = miss.square() - exponent * miss * logp.exp() * logp
            dlogits = logps.exp().scatter(1, index, -miss) * factor * live[rows, None]
            dx[rows] = dot(dlogits, weight, dtype)
            dweight += dot(dlogits.T, x[rows], dtype)
            if fault == "narrow_bias":
                dbias = narrow_sum(torch.cat([dbias[None], dlogits]), dtype)
            else:
                dbias += dlogits.sum(0)
        ctx.count = len(x) if fault == "count" else int(live.sum())
        ctx.save_for_backward(dx * x.shape[1] ** -0.5, dweight * x.shape[1] ** -0.5, dbias)
        return (total / live.sum()).to(dtype)

    @staticmethod
    def backward(ctx, grad):
        return None, *((saved * (grad.float() / ctx.count)).to(grad.dtype) for saved in ctx.saved_tensors)


def ok_early_gradients(*inputs):
    return EarlyGradients.apply(None, *inputs)


def bad_last_rescale(*inputs):
    """The denominator is not rescaled when the last class tile raises the maximum."""
    return online(*inputs, skip_last_rescale=True)


def bad_focal_derivative(*inputs):
    """The derivative of the focal factor lacks its exponent."""
    return EarlyGradients.apply("exponent", *inputs)


def bad_narrow_bias_sum(*inputs):
    """The bias gradient is summed token by token in 16 bits."""
    return EarlyGradients.apply("narrow_bias", *inputs)


def bad_counts_ignored(*inputs):
    """The backward divides by all tokens, the ignored ones included."""
    return EarlyGradients.apply("count", *inputs)
