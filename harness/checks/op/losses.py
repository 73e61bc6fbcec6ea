"""A loss over all rows, from the losses of groups of them. It may be their sum, or a mean with any weights."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...inputs.rows import Loss
from ...oracle import private
from ...oracle.gradients import StepOfHarness
from ...oracle.marker import ACTIVE
from ...oracle.roundoff import drift_of_sum

# The reference's losses, by name, for the given rows alone.
LossesOf = Callable[[Tensor], Mapping[str, float]]
# A count of an argmax's hits may be in doubt in other rows, though it is in none of a group. As a share of the rows,
# that is seldom more than so many of the group's.
_UNSEEN_TIES = 3
# A mean may add an epsilon to its divisor.
_ERROR_OF_A_WEIGHT = 1e-5


def relate(groups: Sequence[Tensor], losses_of: LossesOf, counts: Collection[str] = ()) -> list[dict[str, Loss]] | None:
    """For each of the groups, which hold every row once. None if a loss is neither a sum nor a mean.

    A mean may weigh its rows, as cross entropy leaves out ignored tokens. So each group is also run together with one
    other, the anchor: the result lies between their own losses, and nearer to that of the heavier group.
    """
    alone = [losses_of(group) for group in groups]
    telling = [sum(map(_is_telling, found.values())) for found in alone]
    if not max(telling):
        return None
    anchor = telling.index(max(telling))
    joined = {at: losses_of(torch.cat([groups[anchor], group])) for at, group in enumerate(groups) if at != anchor}
    series = {}
    for name in alone[anchor]:
        series[name] = _Series([found[name] for found in alone], anchor, {at: joined[at][name] for at in joined})
    # Groups may have the same accuracy, and so not show their weights. Another loss's may fit, or their lengths.
    known_weights = [weights for one in series.values() if (weights := one.weights()) is not None]
    known_weights.append([len(group) / len(groups[anchor]) for group in groups])
    rows = sum(map(len, groups))
    related: list[dict[str, Loss]] = [{} for _ in groups]
    means = []
    for name, one in series.items():
        if is_sum := one.is_sum():
            shares, spreads = [1.0] * len(groups), [rows / len(group) for group in groups]
        elif (weights := one.weights() or next(filter(one.is_mean_with, known_weights), None)) is not None:
            shares, spreads = [weight / math.fsum(weights) for weight in weights], [1.0] * len(groups)
        else:
            return None
        total = math.fsum(share * value for share, value in zip(shares, one.own, strict=True) if share)
        for at, found in enumerate(related):
            one_row = 0.0 if name not in counts else 1.0 if is_sum else 1 / len(groups[at])
            found[name] = Loss(total, one.own[at], shares[at], spreads[at], one_row)
        if not is_sum:
            means.append(name)
    others = [at for at in joined if means and all(related[at][name].share for name in means)][-2:]
    if len(others) == 2:
        # Any two losses give some weight. Only a third shows that the loss is a mean with those weights.
        both = losses_of(torch.cat([groups[at] for at in others]))
        if not all(_is_mean_of(related[others[0]][name], related[others[1]][name], both[name]) for name in means):
            return None
    return related


def _is_mean_of(first: Loss, second: Loss, both: float) -> bool:
    mean = (first.share * first.own + second.share * second.own) / (first.share + second.share)
    return math.isclose(mean, both, rel_tol=1e-7, abs_tol=_ERROR_OF_A_WEIGHT * abs(first.own - second.own))


class _Series(NamedTuple):
    """The values of one loss."""

    own: list[float]  # for each group alone
    anchor: int
    joined: dict[int, float]  # for each other group together with the anchor

    def is_sum(self) -> bool:
        base = self.own[self.anchor]
        return all(math.isclose(both - self.own[at], base, rel_tol=1e-9) for at, both in self.joined.items())

    def weights(self) -> list[float] | None:
        """Of the groups in a mean. None if these values cannot tell."""
        weights = [1.0] * len(self.own)
        for at, both in self.joined.items():
            weights[at] = _weight(self.own[self.anchor], self.own[at], both)
        return weights if all(0 <= weight < math.inf for weight in weights) else None

    def is_mean_with(self, weights: list[float]) -> bool:
        for at, both in self.joined.items():
            added = weights[at] * self.own[at] if weights[at] else 0.0
            if not math.isclose((self.own[self.anchor] + added) / (1 + weights[at]), both, rel_tol=1e-7):
                return False
        return True


def _is_telling(loss: float) -> bool:
    """The loss of rows that are all ignored is NaN or zero."""
    return math.isfinite(loss) and loss != 0


def _weight(anchor: float, own: float, both: float) -> float:
    """Of a group in a mean, where the anchor's is 1. NaN if the losses cannot tell."""
    if math.isclose(own, both, rel_tol=1e-9):
        return math.nan
    return 0.0 if math.isclose(anchor, both, rel_tol=1e-13) else (both - anchor) / (own - both)


class _OfAllRows(StepOfHarness):
    """Its steps are the harness's and not a kernel's, so they add no rounding."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, loss: Loss) -> Tensor:
        ctx.share = loss.share
        with private.unobserved():
            total: Tensor = loss.total + loss.spread * (own - loss.own)
            return total if own.is_floating_point() else total.round().to(own.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        with private.unobserved():
            scaled = grads[0] * ctx.share
        _carry_error(grads[0], scaled, ctx.share, roundoffs=1)
        return scaled, None


def of_all_rows(own: Tensor, loss: Loss, rows: int) -> Tensor:
    """The reference's loss for all `rows`, as a function of its loss for some. The others are taken to err alike."""
    total: Tensor = _OfAllRows.apply(own, loss)  # type: ignore[no-untyped-call]
    roundoffs = drift_of_sum(rows) if own.is_floating_point() else 0.0
    _carry_error(own, total, loss.spread, roundoffs, loss.one_row)
    return total


def _carry_error(source: Tensor, result: Tensor, factor: float, roundoffs: float, one_row: float = 0.0) -> None:
    if (active := ACTIVE.get()) is None:
        return
    tracker = active[0]
    with private.unobserved():
        error = tracker.shadow.wide(source) * factor
        if tracker.observer.findings.may_have_ties:
            error += _UNSEEN_TIES * one_row * factor
        if roundoffs:
            error += result.detach().abs() * (roundoffs * tracker.roundoff.u) + tracker.roundoff.sub
        tracker.override_error(result, error, source)
