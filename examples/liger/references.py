"""What Liger's kernels compute, in plain torch. A reference has the casts that its kernel copies from Hugging Face."""

import math

import torch
import torch.nn.functional as F


def rms_norm(x, weight, eps):
    """Llama's, which rounds before it applies the weight."""
    normalised = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    return weight * normalised.to(x.dtype)


def gemma_rms_norm(x, weight, eps, offset, casting_mode):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (offset + weight)


def add_rms_norm(x, residual, weight, eps):
    total = (x.float() + residual.float()).to(x.dtype)
    return rms_norm(total, weight, eps), total


def layer_norm(x, weight, bias, eps):
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def group_norm(x, weight, bias, num_channels, num_groups, eps):
    return F.group_norm(x, num_groups, weight, bias, eps)


def poly_norm(x, weight, bias, eps):
    cubic, square, linear = (F.rms_norm(x**power, x.shape[-1:], eps=eps) for power in (3, 2, 1))
    return weight[0] * cubic + weight[1] * square + weight[2] * linear + bias


def dynamic_tanh(x, alpha, gamma, beta):
    return gamma * torch.tanh(alpha * x) + beta


def swiglu(gate, up):
    return F.silu(gate.float()).to(up.dtype) * up


def geglu(gate, up):
    return F.gelu(gate.float(), approximate="tanh").to(up.dtype) * up


def relu_squared(x):
    return x.relu().square()


def softmax(x):
    return x.softmax(-1)


def sparsemax(x):
    """Martins and Astudillo 2016, algorithm 1."""
    x = x - x.amax(-1, keepdim=True).detach()
    ordered = x.sort(-1, descending=True).values
    ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
    is_kept = 1 + ranks * ordered > ordered.cumsum(-1)
    threshold = (torch.where(is_kept, ordered, 0).sum(-1, keepdim=True) - 1) / is_kept.sum(-1, keepdim=True)
    return (x - threshold).relu()


def rope(q, k, cos, sin):
    """The kernel reads the first half of each table, since Hugging Face's tables repeat it."""
    half = q.shape[-1] // 2
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]

    def rotated(x):
        first, second = x[..., :half], x[..., half:]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    return rotated(q), rotated(k)


def linear_cross_entropy(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float(), target)


def total_variation(p, q, reduction):
    return (p.float() - q.float()).abs().sum() / 2 / len(p)


def jensen_shannon(log_q, log_p):
    log_mean = torch.logaddexp(log_p, log_q) - math.log(2)
    return (log_p.exp() * (log_p - log_mean) + log_q.exp() * (log_q - log_mean)).sum() / 2 / len(log_q)
