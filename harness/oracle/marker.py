"""`harness.low`: a reference's way to say that a kernel may round here."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..numerics.formats import Format
from .tracker import Tracker

# The tracker that is following a reference, and the dtype under test.
ACTIVE: ContextVar[tuple[Tracker, torch.dtype] | None] = ContextVar("active", default=None)


def low(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The identity. In a reference, it allows a kernel to round `x`, and its gradient, to the tested dtype.

    `dtype` names another format, for a kernel that rounds to the same one whatever its inputs are.
    """
    active = ACTIVE.get()
    if active is None or not x.is_floating_point():
        return x
    tracker, tested = active
    marked: Tensor = Low.apply(x, tracker, Format.of(dtype or tested))  # type: ignore[no-untyped-call]
    return marked


def _marked_copy(x: Tensor, tracker: Tracker, fmt: Format) -> Tensor:
    tracker.marker = fmt
    try:
        return x.clone()
    finally:
        tracker.marker = None


class Low(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tracker: Tracker, fmt: Format) -> Tensor:
        ctx.marking = tracker, fmt
        return _marked_copy(x, tracker, fmt)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _marked_copy(grads[0], *ctx.marking), None, None
