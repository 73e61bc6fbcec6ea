"""Plain formulas for the cases beside this file, and a subtly wrong version of each op."""

import torch
import torch.nn.functional as F


def conv2d_with_swapped_groups(x, w, b, **args):
    return F.conv2d(x.roll(2, 1), w, b, **args)


def layer_norm(x, shape, w, b, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt() * w + b


def layer_norm_in_fp32(x, shape, w, b, eps):
    return F.layer_norm(x.float(), shape, w.float(), b.float(), eps).to(x.dtype)


def layer_norm_with_eps_outside(x, shape, w, b, eps):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return (centred / (centred.square().mean(-1, keepdim=True).sqrt() + eps) * w + b).to(x.dtype)


def cross_entropy(logits, target, ignore_index):
    kept = target != ignore_index
    return -(logits.log_softmax(-1).gather(-1, target[:, None])[:, 0] * kept).sum() / kept.sum()


def cross_entropy_counting_ignored_rows(logits, target, ignore_index):
    return F.cross_entropy(logits, target, ignore_index=ignore_index, reduction="sum") / len(target)


def attention(q, k, v, attn_mask):
    scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
    return scores.masked_fill(~attn_mask, -torch.inf).softmax(-1) @ v


def attention_with_a_transposed_mask(q, k, v, attn_mask):
    return F.scaled_dot_product_attention(q, k, v, attn_mask.t())


def embedding_in_fp32(index, weight):
    return F.embedding(index, weight.float()).to(weight.dtype)


def embedding_without_its_last_row(index, weight):
    return embedding_in_fp32(index.clamp(max=len(weight) - 2), weight)


def topk_from_the_right(x, k):
    values, indices = x.flip(-1).topk(k)
    return values, x.shape[-1] - 1 - indices


def topk_with_reversed_indices(x, k):
    values, indices = x.topk(k)
    return values, indices.flip(-1)


def addcmul_out_of_place(x, a, b, value):
    return x.addcmul(a, b, value=value)


def linear(x, weight, bias):
    return x @ weight.t() + bias


class LinearWithAFrozenBias(torch.nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight, self.bias.detach())
