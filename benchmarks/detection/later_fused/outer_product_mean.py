"""The outer product mean of a masked alignment, indexed by sequence, residue and channel."""

import torch
from layer_parts import cast_all, dot, inverse_rms, rms_backward, rms_norm, rounded, tiles


def make_mask(msa):
    sequence = torch.arange(msa.shape[0])[:, None]
    residue = torch.arange(msa.shape[1])
    return ((sequence * 7 + residue * residue * 3) % 41 != 5).to(msa.dtype)[..., None]


def pair_counts(mask):
    return torch.einsum("sic,sjc->ijc", mask, mask).clamp(min=1)


def outer(left, right):
    return torch.einsum("sia,sjb->ijab", left, right).flatten(2)


def reference(msa, gain, w_left, w_right, w_out, b_out):
    mask = make_mask(msa)
    normed = rms_norm(msa, gain)
    left = normed @ (w_left * len(w_left) ** -0.5) * mask
    right = normed @ (w_right * len(w_right) ** -0.5) * mask
    return outer(left, right) / pair_counts(mask) @ (w_out * len(w_out) ** -0.5) + b_out


def ok_torch(*inputs):
    return reference(*inputs)


def projections(msa, gain, w_left, w_right):
    """The norm and both projections, each stored in 16 bits."""
    mask = make_mask(msa).float()
    both = dot(rms_norm(msa, gain), torch.cat([w_left, w_right], 1), msa.dtype) * len(w_left) ** -0.5
    return *rounded(both * mask, msa.dtype).chunk(2, -1), mask


def chunked(msa, gain, w_left, w_right, w_out, b_out, fault=None):
    """Accumulates the outer products over chunks of sequences."""
    left, right, mask = projections(msa, gain, w_left, w_right)
    total = 0
    for span in tiles(len(msa), 1 if fault == "narrow" else 16):
        total = total + outer(left[span], right[span])
        if fault == "narrow":
            total = rounded(total, msa.dtype)
    count = pair_counts(mask)
    if fault == "count":
        count = torch.minimum(mask.sum(0)[:, None], mask.sum(0)[None])
    return (dot(total / count, w_out, msa.dtype) * len(w_out) ** -0.5 + b_out.float()).to(msa.dtype)


def ok_chunked(*inputs):
    return chunked(*inputs)


def ok_folded(msa, gain, w_left, w_right, w_out, b_out):
    """Folds the output weight into the right projection and never forms the outer product."""
    left, right, mask = projections(msa, gain, w_left, w_right)
    cube = w_out.float().view(left.shape[-1], right.shape[-1], -1)
    columns = []
    for span in tiles(msa.shape[1], 4):
        folded = torch.einsum("sjb,abo->sjao", right[:, span], cube) * len(w_out) ** -0.5
        # A power of two keeps the 16-bit operand in range.
        unit = torch.exp2(folded.detach().abs().max().clamp(min=1e-20).log2().ceil())
        operand = folded + (rounded(folded / unit, msa.dtype) * unit - folded).detach()
        columns.append(torch.einsum("sia,sjao->ijo", left, operand))
    return (torch.cat(columns, 1) / pair_counts(mask) + b_out.float()).to(msa.dtype)


class Manual(torch.autograd.Function):
    """Saves the pair means in 16 bits and repeats the projections in the backward."""

    @staticmethod
    def forward(ctx, fault, msa, gain, w_left, w_right, w_out, b_out):
        left, right, mask = projections(msa, gain, w_left, w_right)
        mean = torch.cat([outer(left[:, span], right) for span in tiles(msa.shape[1], 4)]) / pair_counts(mask)
        ctx.fault = fault
        ctx.save_for_backward(msa, gain, w_left, w_right, w_out, mean.to(msa.dtype))
        return (dot(mean, w_out, msa.dtype) * len(w_out) ** -0.5 + b_out.float()).to(msa.dtype)

    @staticmethod
    def backward(ctx, grad):
        msa, gain, w_left, w_right, w_out, mean = ctx.saved_tensors
        dtype = msa.dtype
        left, right, mask = projections(msa, gain, w_left, w_right)
        dw_out = dot(mean.flatten(0, 1).T, grad.flatten(0, 1), dtype) * len(w_out) ** -0.5
        dpair = rounded(dot(grad, w_out.T, dtype) * len(w_out) ** -0.5 / pair_counts(mask), dtype)
        dpair = dpair.unflatten(2, (left.shape[-1], right.shape[-1]))
        dleft = torch.einsum("ijab,sjb->sia", dpair, right) * mask
        dright = torch.einsum("ijab,sia->sjb", dpair, left)
        if ctx.fault != "mask":
            dright = dright * mask
        dboth = torch.cat([dleft, dright], -1)
        scale = len(w_left) ** -0.5
        dweights = dot(rms_norm(msa, gain).flatten(0, 1).T, dboth.flatten(0, 1), dtype) * scale
        dnormed = dot(dboth, torch.cat([w_left, w_right], 1).T, dtype) * scale
        inverse = inverse_rms(msa.float())
        unit = msa.float() * inverse
        dmsa = rms_backward(dnormed * gain.float(), unit, inverse)
        rows = len(msa) - 1 if ctx.fault == "last_sequence" else len(msa)
        dgain = (dnormed * unit)[:rows].sum((0, 1))
        return None, *cast_all(dtype, dmsa, dgain, *dweights.chunk(2, 1), dw_out, grad.float().sum((0, 1)))


def ok_manual(*inputs):
    return Manual.apply(None, *inputs)


def bad_narrow_accumulator(*inputs):
    """The sum over sequences is kept in 16 bits. It qualifies on positive inputs."""
    return chunked(*inputs, fault="narrow")


def bad_pair_count(*inputs):
    """The divisor is the smaller of the two residue counts and not the count of the pair."""
    return chunked(*inputs, fault="count")


def bad_unmasked_gradient(*inputs):
    """The gradient of the right projection is not masked."""
    return Manual.apply("mask", *inputs)


def bad_last_sequence_gain_gradient(*inputs):
    """The gradient of the norm weight misses the last sequence."""
    return Manual.apply("last_sequence", *inputs)
