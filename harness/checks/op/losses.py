"""A loss over all rows, from the losses of groups of them. It may be their sum, or a mean with any weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...inputs.rows import Loss
from ...oracle import private
from ...oracle.marker import ACTIVE

# The reference's losses, by name, for the given rows alone.
LossesOf = Callable[[Tensor], Mapping[str, float]]


def relate(groups: Sequence[Tensor], losses_of: LossesOf) -> list[dict[str, Loss]] | None:
    """For each of the groups, which hold every row once. None if a loss is neither a sum nor a mean.

    A mean may weigh its rows, as cross entropy leaves out ignored tokens. So each group is also run together with one
    other, the anchor: the result lies between their own losses, and nearer to that of the heavier group.
    """
    alone = [losses_of(group) for group in groups]
    anchor = next((at for at, found in enumerate(alone) if all(map(_is_telling, found.values()))), None)
    if anchor is None:
        return None
    joined = {at: losses_of(torch.cat([groups[anchor], group])) for at, group in enumerate(groups) if at != anchor}
    rows = sum(map(len, groups))
    related: list[dict[str, Loss]] = [{} for _ in groups]
    for name, base in alone[anchor].items():
        own = [found[name] for found in alone]
        if all(math.isclose(both[name] - own[at], base, rel_tol=1e-9) for at, both in joined.items()):
            shares, spreads = [1.0] * len(groups), [rows / len(group) for group in groups]
        else:
            weights = [1.0 if at == anchor else _weight(base, own[at], joined[at][name]) for at in range(len(groups))]
            if not all(0 <= weight < math.inf for weight in weights):
                return None
            shares, spreads = [weight / math.fsum(weights) for weight in weights], [1.0] * len(groups)
        total = math.fsum(share * value for share, value in zip(shares, own, strict=True) if share)
        for at, found in enumerate(related):
            found[name] = Loss(total, own[at], shares[at], spreads[at])
    return related


def _is_telling(loss: float) -> bool:
    """The loss of rows that are all ignored is NaN or zero."""
    return math.isfinite(loss) and loss != 0


def _weight(anchor: float, own: float, both: float) -> float:
    """Of a group in a mean, where the anchor's is 1. NaN if the losses cannot tell."""
    if math.isclose(own, both, rel_tol=1e-9):
        return math.nan
    return 0.0 if math.isclose(anchor, both, rel_tol=1e-13) else (both - anchor) / (own - both)


class _OfAllRows(torch.autograd.Function):
    """Its steps are the harness's and not a kernel's, so they add no rounding."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, loss: Loss) -> Tensor:
        ctx.share = loss.share
        with private.unobserved():
            return loss.total + loss.spread * (own - loss.own)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        with private.unobserved():
            scaled = grads[0] * ctx.share
        _carry_error(grads[0], scaled, ctx.share, roundoffs=1)
        return scaled, None


def of_all_rows(own: Tensor, loss: Loss, rows: int) -> Tensor:
    """The reference's loss for all `rows`, as a function of its loss for some. The others are taken to err alike."""
    total: Tensor = _OfAllRows.apply(own, loss)  # type: ignore[no-untyped-call]
    _carry_error(own, total, loss.spread, roundoffs=math.sqrt(rows) / 2 + rows / 32)
    return total


def _carry_error(source: Tensor, result: Tensor, factor: float, roundoffs: float) -> None:
    if (active := ACTIVE.get()) is None:
        return
    tracker = active[0]
    with private.unobserved():
        own = result.detach().abs() * (roundoffs * tracker.roundoff.u) + tracker.roundoff.sub
        tracker.override_error(result, tracker.shadow.wide(source) * factor + own)
