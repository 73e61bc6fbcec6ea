"""Makes an emulated kernel take the close decisions the other way, such as a router's choice between two experts.

Random errors miss about one in a thousand of those that a real kernel takes the other way, and a large sample has many.
The two runs of a pair show how near each decision is and how much noise it has, so the second can tip the near ones.
"""

import math

import torch
from torch import Tensor

from .first_run import FirstRun
from .private import Op
from .tracker import Args, Kwargs

TURNS = 3
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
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
_MOST_FOR_MEDIAN = 2**14
# A ReLU's backward only asks whether its result is over zero.
_JUST_OVER_ZERO = 2.0**-100
# In eps of a row's values. Rounding alone does not move a row so far.
_LEAST_JUMP_OF_ROW = 16.0


class Tipping:
    """Of one run. Three pairs take a `turn` each, since a value can change places with only one other at a time.

    Turns 0 and 1 each swap every other pair of neighbours in rank. Turn 2 swaps those that are two ranks apart, and
    crosses the thresholds.
    """

    def __init__(self, eps: float, first: "Tipping | None", turn: int) -> None:
        self._eps, self._turn, self._is_first_run = eps, turn, first is None
        self._is_last = turn == TURNS - 1
        self.operands: FirstRun = FirstRun() if first is None else first.operands

    def tip_comparison(self, args: Args, result: Tensor) -> None:
        left, right = args
        if not (self._is_last and left.is_floating_point()):
            return
        margins = left.detach() - (right.detach() if isinstance(right, Tensor) else right)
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
        """What a selection chooses from, in which neighbours in rank have changed places if they are near."""
        source: Tensor = args[0].detach()
        if op.name not in _IS_FROM_TOP or not source.dim() or (first := self._beside_first(source)) is None:
            return source
        named = op.bind(args, kwargs)
        dim = named.get("dim")
        first, second = (one.reshape(-1) if dim is None else one.movedim(dim, -1) for one in (first, source))
        chosen, apart = named.get("k", 1), 2 if self._is_last else 1
        ranks = second.shape[-1] if op.name == "sort" else min(chosen + apart, second.shape[-1])
        if ranks <= apart:
            return source
        values, places = second.topk(ranks, largest=named.get("largest", _IS_FROM_TOP[op.name]))
        better, worse, of_first = values[..., :-apart], values[..., apart:], first.gather(-1, places)
        in_first, in_second = of_first[..., :-apart] - of_first[..., apart:], better - worse
        tips = _are_alike(in_first, in_second) & self._are_near(in_first, in_second, worse, columns=ranks - apart)
        # The last turn must not miss the last two that are chosen.
        offset = chosen - apart if self._is_last else self._turn
        tips &= (torch.arange(ranks - apart, device=tips.device) - offset) % (2 * apart) < apart
        swapped = values.clone()
        swapped[..., :-apart] = torch.where(tips, worse, swapped[..., :-apart])
        swapped[..., apart:] = torch.where(tips, better, swapped[..., apart:])
        changed = second.scatter(-1, places, swapped)
        return changed.view(source.shape) if dim is None else changed.movedim(-1, dim)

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
