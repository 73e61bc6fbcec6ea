"""The two ends of a reference's backward. Both avoid a copy, which is much of a large check's memory."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..numerics.formats import Format, widened
from . import private
from .marker import ACTIVE, Low
from .sizes import extremes
from .tracing import Key


class StepOfHarness(torch.autograd.Function):
    """One that the harness adds to a reference's graph. Unlike a custom backward of the user's, it hides no kernel."""


class _Attached(StepOfHarness):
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
        leaf = values.new_zeros(()).expand(values.shape).requires_grad_()
    _Attached.apply(values, leaf)  # type: ignore[no-untyped-call]
    return leaf


def before_backward(outputs: Mapping[Key, Tensor], dtypes: Mapping[Key, torch.dtype]) -> dict[Key, Tensor]:
    """The outputs, safe from what the backward may do to them.

    One that overflows its dtype is rightly infinite, so a gradient that reads it back cannot be judged.
    """
    with private.unobserved():
        found = {key: _overflows(out.detach(), dtypes[key]) for key, out in outputs.items()}
    masks = {key: mask for key, mask in found.items() if mask is not None}
    is_custom = private.has_custom_backward(outputs.values(), besides=(StepOfHarness, Low))
    kept = {key: out.detach().clone() if masks or is_custom else out.detach() for key, out in outputs.items()}
    if (active := ACTIVE.get()) is None:
        return kept
    tracker = active[0]
    if is_custom:
        tracker.observer.saw_custom_backward()
    for key, mask in masks.items():
        with private.unobserved():
            tracker.override_error(outputs[key], tracker.shadow.dense(outputs[key]).masked_fill(mask, torch.inf))
    return kept


def _overflows(out: Tensor, dtype: torch.dtype) -> Tensor | None:
    if dtype.itemsize > 2:
        return None
    values, limit = out.abs() if out.is_complex() else out, Format.of(dtype).max
    least, most = extremes(values)
    if -limit <= least and most <= limit:
        return None
    mask = values.abs() > limit
    return mask if mask.any() else None


def wide_upstream(upstream: Mapping[Key, Tensor], outputs: Mapping[Key, Tensor]) -> list[Tensor]:
    """The gradient of each output, in float64 and on its device."""
    active = ACTIVE.get()
    with private.unobserved():
        wide = {key: widened(upstream[key], out.device) for key, out in outputs.items()}
    if active is not None:
        for key, tensor in wide.items():
            active[0].saw_upstream(key, upstream[key], tensor)
    return list(wide.values())
