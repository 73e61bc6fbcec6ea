"""The two ends of a reference's backward. Both avoid a copy, which is much of a large check's memory."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..numerics.formats import Format
from . import private
from .expectation import Key
from .marker import ACTIVE


class _Attached(torch.autograd.Function):
    """The values themselves, with their gradient going to a leaf that has no memory. So they may be written to."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, leaf: Tensor) -> Tensor:
        ctx.mark_dirty(values)
        return values

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, grads[0]


def attach(values: Tensor) -> Tensor:
    """Makes `values` differentiable, and gives the leaf that gets their gradient."""
    with private.unobserved():
        leaf = torch.zeros(()).expand(values.shape).requires_grad_()
    _Attached.apply(values, leaf)  # type: ignore[no-untyped-call]
    return leaf


def before_backward(outputs: Mapping[Key, Tensor], dtypes: Mapping[Key, torch.dtype]) -> dict[Key, Tensor]:
    """The outputs, safe from what the backward may do to them.

    One that overflows its dtype is rightly infinite, so a gradient that reads it back cannot be judged.
    """
    with private.unobserved():
        masks = {key: _overflows(out.detach(), dtypes[key]) for key, out in outputs.items()}
        masks = {key: mask for key, mask in masks.items() if mask.any()}
    may_change = bool(masks) or private.has_custom_backward(outputs.values(), besides=_Attached)
    kept = {key: out.detach().clone() if may_change else out.detach() for key, out in outputs.items()}
    if masks and (active := ACTIVE.get()) is not None:
        shadow = active[0].shadow
        with private.unobserved():
            for key, mask in masks.items():
                shadow.put(outputs[key], shadow.dense(outputs[key]).masked_fill(mask, torch.inf))
    return kept


def _overflows(out: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize > 2:
        return torch.tensor(False)
    values, most = out.abs() if out.is_complex() else out, Format.of(dtype).max
    if not values.numel() or -most <= values.min() <= values.max() <= most:
        return torch.tensor(False)
    return (values > most) | (values < -most)
