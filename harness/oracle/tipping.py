"""Makes an emulated kernel take the close decisions the other way, such as a router's choice between two experts.

Random errors miss about one in a thousand of those that a real kernel takes the other way, and a large sample has many.
The two runs of a pair show how near each decision is and how much noise it has, so the second can tip the near ones.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .first_run import FirstRun
from .private import Op
from .tracker import Args, Kwargs

TURNS = 3
_IS_FROM_TOP = {"topk": True, "sort": True, "max": True, "argmax": True, "min": False, "argmin": False}
# Times the median noise, which is magnified. That makes about five standard deviations of a real kernel's error.
_REACH = 2.5
# An element that is far less noisy than the others reaches so many times its own noise, plus this share of theirs.
# The share is for two values that are nearly equal: they err alike here, and tie in a real kernel.
_MOST_REACH, _LEAST_SHARE = 64.0, 1 / 16
# In eps. A few rows may have less noise than one rounding gives, by chance.
_LEAST_NOISE = 0.7
# With more than this, the two runs no longer hold the same tokens in the same places.
_MOST_NOISE = 8.0
# In eps of a row's largest value. Noise alone does not set the two runs so far apart.
_MOST_APART = 32.0
# So many values on each side of a top-k's cut may cross it.
_MOST_LOOSE = 6
_MOST_FOR_MEDIAN = 2**14
# A ReLU's backward only asks whether its result is over zero.
_JUST_OVER_ZERO = 2.0**-100
# In eps of a row's values. Rounding alone does not move a row so far.
_LEAST_JUMP_OF_ROW = 16.0


class _Ranked(NamedTuple):
    """What each run has of the best values in each row, in the order of the exact ones."""

    first: Tensor
    second: Tensor


class Tipping:
    """Of one run. Three pairs take a `turn` each, since one tipped decision can undo another.

    Turn 0 changes what a top-k chooses, the others also change its order, and the last crosses the thresholds.
    """

    def __init__(self, eps: float, first: "Tipping | None", turn: int) -> None:
        self._eps, self._turn, self._is_first_run = eps, turn, first is None
        self._is_last = turn == TURNS - 1
        self.operands: FirstRun = FirstRun() if first is None else first.operands

    def tip_comparison(self, args: Args, result: Tensor) -> None:
        left, right = args
        if not (self._is_last and left.is_floating_point()):
            return
        margins = left.detach() - (right.detach().to(left.dtype) if isinstance(right, Tensor) else float(right))
        if (first := self._beside_first(margins)) is None:
            return
        tips = _are_alike(first, margins)
        if isinstance(right, Tensor):
            # It was its row's k-th value in the first run, and is the next one now. In a real kernel, the two may tie.
            tips |= (first == 0) & (margins != 0)
        result.logical_xor_(tips & self._are_near(first, margins, left.expand(margins.shape), columns=1))

    def tip_relu(self, source: Tensor, result: Tensor) -> None:
        """Upwards. The comparison in its backward tips the other way."""
        if self._is_last and (first := self._beside_first(source)) is not None:
            tips = (first < 0) & (source < 0) & self._are_near(first, source, source, columns=1)
            result.data.masked_fill_(tips, _JUST_OVER_ZERO)

    def reordered(self, op: Op, args: Args, kwargs: Kwargs) -> Tensor:
        """What a selection is to choose from: the exact values, some of which have changed places with near ones."""
        source: Tensor = args[0].detach()
        if op.name not in _IS_FROM_TOP or not source.dim() or (first := self._beside_first(source)) is None:
            return source
        named = op.bind(args, kwargs)
        dim = named.get("dim")
        first, second = (one.reshape(-1) if dim is None else one.movedim(dim, -1) for one in (first, source))
        exact = self._without_noise(first, second)
        chosen = exact.shape[-1] if op.name == "sort" else named.get("k", 1)
        ranks = min(chosen + _MOST_LOOSE, exact.shape[-1])
        values, places = exact.topk(ranks, largest=named.get("largest", _IS_FROM_TOP[op.name]))
        ranked = _Ranked(first.gather(-1, places), second.gather(-1, places))
        if self._turn:
            values = self._with_neighbours_swapped(values, ranked, chosen, apart=1, offset=self._turn)
        elif op.name == "sort":
            # Nothing says where the result will be cut. This offset swaps across ranks 1, 2, 4 and 8.
            values = self._with_neighbours_swapped(values, ranked, chosen, apart=2, offset=-1)
        if 0 < chosen < ranks:
            values = self._across_cut(values, places, ranked, chosen)
        changed = exact.scatter(-1, places, values)
        return changed.view(source.shape) if dim is None else changed.movedim(-1, dim)

    def _without_noise(self, first: Tensor, second: Tensor) -> Tensor:
        """The runs err in opposite ways. A row that an earlier decision has changed stays as it is."""
        apart = (first - second).abs_().nan_to_num_(0.0, math.inf).amax(-1, keepdim=True)
        largest = second.nan_to_num(0.0, 0.0, 0.0).abs_().amax(-1, keepdim=True)
        return torch.where(apart <= _MOST_APART * self._eps * largest, (first + second) / 2, second)

    def _across_cut(self, values: Tensor, places: Tensor, ranked: _Ranked, chosen: int) -> Tensor:
        """As many of the last that are chosen as can go change places with the first that are not.

        One side may have more loose values than the other. Later turns take those that are left over. They also move
        tokens from odd experts to even ones only, or back, since an expert's capacity shows only if its load changes.
        """
        inside = torch.arange(chosen - 1, max(chosen - _MOST_LOOSE, 0) - 1, -1, device=values.device)
        outside = torch.arange(chosen, values.shape[-1], device=values.device)
        may_leave = _up_to_last(self._are_close(ranked, inside, outside[:1]))
        may_enter = _up_to_last(self._are_close(ranked, inside[:1], outside))
        count = torch.minimum(may_leave, may_enter)
        has_turn = self._turn * count < torch.maximum(may_leave, may_enter)
        has_turn |= places[..., chosen, None] % 2 - places[..., chosen - 1, None] % 2 == (1 if self._is_last else -1)
        for at in range(min(len(inside), len(outside))):
            step = self._turn * count + at
            leaves = chosen - 1 - step % may_leave.clamp(min=1)
            enters = chosen + step % may_enter.clamp(min=1)
            values = _swapped(values, leaves, enters, has_turn & (at < count))
        return values

    def _with_neighbours_swapped(self, values: Tensor, ranked: _Ranked, chosen: int, apart: int, offset: int) -> Tensor:
        """Among those that are chosen. A value can change places with only one other at a time."""
        ranks = [rank for rank in range(chosen - apart) if (rank - offset) % (2 * apart) < apart]
        if not ranks:
            return values
        better = torch.tensor(ranks, device=values.device)
        worse = better + apart
        return _swapped(values, better, worse, self._are_close(ranked, better, worse))

    def _are_close(self, ranked: _Ranked, better: Tensor, worse: Tensor) -> Tensor:
        """Whether rounding could swap the values at these ranks."""
        first, second = (one[..., better] - one[..., worse] for one in ranked)
        return self._are_near(first, second, ranked.second[..., worse].expand_as(second), columns=second.shape[-1])

    def _beside_first(self, values: Tensor) -> Tensor | None:
        """What the first run had at this step. None in that run, or if the two have taken other steps."""
        if not values.numel():
            return None
        if self._is_first_run:
            self.operands.keep(values.detach().to(torch.float32, copy=True), values)
            return None
        return self.operands.recall(values)

    def _are_near(self, first: Tensor, second: Tensor, values: Tensor, columns: int) -> Tensor:
        """Given each decision's margin in both runs. Each of the `columns` has a noise of its own."""
        second, sizes = second.detach().float(), values.detach().float().abs()
        noises = (first - second).abs_().mul_(0.5)
        # A value near zero is a sum that cancels, and has the noise of the larger ones.
        sizes.clamp_(min=_median(sizes, columns))
        typical = _median(noises / sizes, columns)
        is_gauged = (typical > 0) & (typical <= _MOST_NOISE * self._eps)
        typical = typical.clamp(min=_LEAST_NOISE * self._eps) * is_gauged
        reach = sizes.mul_(typical * _REACH)
        reach.clamp_(max=noises.mul_(_MOST_REACH).add_(reach, alpha=_LEAST_SHARE))
        return (first + second).abs_().mul_(0.5) < reach


def _are_alike(first: Tensor, second: Tensor) -> Tensor:
    """Whether both runs took a decision the same way. Otherwise it has flipped already."""
    return ((first > 0) & (second > 0)) | ((first < 0) & (second < 0))


def _swapped(values: Tensor, better: Tensor, worse: Tensor, tips: Tensor) -> Tensor:
    """The values at these ranks change places wherever it `tips`."""
    better = better.expand_as(tips)
    worse = torch.where(tips, worse, better)
    of_better, of_worse = values.gather(-1, better), values.gather(-1, worse)
    return values.scatter(-1, better, of_worse).scatter(-1, worse, of_better)


def _up_to_last(mask: Tensor) -> Tensor:
    """How many columns of each row it takes to hold all that are true."""
    return (mask * torch.arange(1, mask.shape[-1] + 1, device=mask.device)).amax(-1, keepdim=True)


def even_out_rows(jumps: Tensor, reference: Tensor, eps: float) -> None:
    """In place. Where most of a row has jumped, no element counts on less than the median jump.

    A kernel may send a token to a third expert, which changes the same row by as much, but in other elements.
    """
    if jumps.dim() < 2:
        return
    middle = jumps.median(-1, keepdim=True).values
    has_jumped = middle > _LEAST_JUMP_OF_ROW * eps * reference.abs().median(-1, keepdim=True).values
    jumps.clamp_(min=middle.where(has_jumped & middle.isfinite(), 0.0))


def _median(values: Tensor, columns: int) -> Tensor:
    """Of each column's values that are finite and not zero. It is zero if there are none."""
    rows = values.reshape(-1, columns)
    some = rows[:: len(rows) // _MOST_FOR_MEDIAN | 1]
    middle = some.masked_fill((some == 0) | some.isinf(), math.nan).nanmedian(0).values
    return middle.nan_to_num_(0.0).squeeze()
