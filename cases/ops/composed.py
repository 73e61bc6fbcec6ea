"""Ops that models write in a few lines of torch, and those that need a parameter to hold their input."""

from collections.abc import Sequence

import torch
from torch import Tensor


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def _angles(x: Tensor) -> Tensor:
    positions, width = (torch.arange(size, device=x.device, dtype=torch.float32) for size in x.shape[-2:])
    return torch.outer(positions, 1 / 10000 ** (width[::2] / len(width)))


def rotary(x: Tensor) -> Tensor:
    angles = _angles(x).repeat(1, 2)
    first, second = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


def rotary_complex(x: Tensor, interleaved: bool) -> Tensor:
    angles = _angles(x)
    pairs = torch.complex(x[..., ::2].float(), x[..., 1::2].float())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2).to(x.dtype)


def _holding(grads: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Parameters, and the copies of `grads` that are their gradients."""
    params, copies = [torch.zeros_like(grad) for grad in grads], [grad.clone() for grad in grads]
    for param, copy in zip(params, copies, strict=True):
        param.grad = copy
    return params, copies


def clip_grad_norm(grads: Sequence[Tensor], max_norm: float, foreach: bool = False) -> list[Tensor]:
    params, clipped = _holding(grads)
    torch.nn.utils.clip_grad_norm_(params, max_norm, foreach=foreach)
    return clipped


def clip_grad_value(grads: Sequence[Tensor], clip_value: float, foreach: bool = False) -> list[Tensor]:
    params, clipped = _holding(grads)
    torch.nn.utils.clip_grad_value_(params, clip_value, foreach=foreach)
    return clipped
