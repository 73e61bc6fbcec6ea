"""`harness.low`: a reference's way to say that a kernel may round here."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from ..numerics.formats import Format, torch_dtype
from ..spec.explain import explained
from ..spec.parts import Stored
from ..spec.quantisation import Quantisation
from ..spec.vocabulary import DTYPES, FP4_DTYPES
from .tracker import Tracker

# The tracker that is following a reference, and the dtype under test.
ACTIVE: ContextVar[tuple[Tracker, torch.dtype] | None] = ContextVar("active", default=None)


def low(
    x: Tensor,
    dtype: torch.dtype | str | None = None,
    *,
    block: int | Sequence[int] | None = None,
    scale: torch.dtype | str | None = None,
) -> Tensor:
    """The identity. In a reference, it allows a kernel to round `x`, and its gradient, to the tested dtype.

    `dtype` names another format, for a kernel that rounds to the same one whatever its inputs are. It may be a block
    format such as `"mxfp8"`, or with `block` the dtype of the elements. The three are as an input's keys in a case.
    """
    active = ACTIVE.get()
    if active is None or not x.is_floating_point():
        return x
    tracker, tested = active
    marked: Tensor = Low.apply(x, tracker, _format(dtype or tested, block, scale))  # type: ignore[no-untyped-call]
    return marked


def _format(dtype: torch.dtype | str, block: int | Sequence[int] | None, scale: object) -> Format | Quantisation:
    if isinstance(dtype, torch.dtype) and dtype.is_floating_point and block is None and scale is None:
        return Format.of(dtype)
    try:
        stored = Stored.model_validate({"dtype": dtype, "block": block, "scale": scale})
    except ValidationError as error:
        raise ValueError(f"harness.low: {next(iter(explained(error, Stored))).message}") from None
    if (how := stored.quantisation) is not None and how.block:
        return how
    if stored.dtype not in DTYPES | FP4_DTYPES:
        raise ValueError(f"harness.low: {stored.dtype} needs a scale; give block too, as in block=128")
    return Format.of(torch_dtype(stored.dtype))


def _marked_copy(x: Tensor, tracker: Tracker, fmt: Format | Quantisation) -> Tensor:
    tracker.marker = fmt
    try:
        return x.clone()
    finally:
        tracker.marker = None


class Low(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tracker: Tracker, fmt: Format | Quantisation) -> Tensor:
        ctx.marking = tracker, fmt
        return _marked_copy(x, tracker, fmt)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _marked_copy(grads[0], *ctx.marking), None, None
