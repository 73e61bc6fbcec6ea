"""What the first run of a pair hands to the second, step by step.

Once a token has gone to another expert, the tokens after it lie in other rows. Each row is then found again by its
values, which differ between the runs only by their noise.
"""

import math
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

# So many of a row's values tell it from the others. A shorter row than the least is not looked for.
_FEATURES, _LEAST_FEATURES = 8, 4
# A row is in its place if it is this much nearer to its twin than to the mean row, in squares.
_IN_PLACE = 0.05
# So small a share of rows that are not in place is left as it is.
_FEW = 0.02
# Rows are looked for so many at a time, and at most so far from their own places.
_AT_A_TIME, _FURTHEST = 256, 128
# A row keeps its own place, unless another one is this much nearer.
_NEARER = 0.5
_LARGEST = 1e15


class _Kept(NamedTuple):
    tensor: Tensor
    features: Tensor | None


class FirstRun:
    """Each tensor is kept for one step, whose values have its shape."""

    def __init__(self) -> None:
        self._kept: deque[_Kept] = deque()
        self.rows_may_move = False

    def keep(self, tensor: Tensor, values: Tensor) -> None:
        has_rows = self.rows_may_move and values.dim() > 1 and values.shape[-1] >= _LEAST_FEATURES and values.numel()
        self._kept.append(_Kept(tensor, _features(values).bfloat16() if has_rows else None))

    def recall(self, values: Tensor) -> Tensor | None:
        """The next tensor, with its rows in the order of these values. None if it does not belong to them."""
        if not self._kept:
            return None
        tensor, features = self._kept.popleft()
        is_alike = tensor.shape == values.shape
        if features is None or tensor.dim() != values.dim() or tensor.shape[-1] != values.shape[-1]:
            return tensor if is_alike else None
        if not values.numel():
            return None
        before, now = features.float(), _features(values)
        if is_alike and _are_in_place(before, now):
            return tensor
        return tensor.reshape(len(before), -1)[_earlier_places(before, now)].view(values.shape)


def _features(values: Tensor) -> Tensor:
    some = values.detach()[..., :: math.ceil(values.shape[-1] / _FEATURES)]
    return some.reshape(-1, some.shape[-1]).nan_to_num(0.0, 0.0, 0.0).clamp_(-_LARGEST, _LARGEST).float()


def _are_in_place(before: Tensor, now: Tensor) -> bool:
    moved = (now - before).square_().sum(1) > _IN_PLACE * (now - now.mean(0)).square_().sum(1)
    return len(now) == 1 or int(moved.count_nonzero()) <= _FEW * len(now)


def _earlier_places(before: Tensor, now: Tensor) -> Tensor:
    nearest = _nearest(before, now)
    if len(before) != len(now):
        return nearest
    has_moved = (now - before[nearest]).norm(dim=1) < _NEARER * (now - before).norm(dim=1)
    return torch.where(has_moved, nearest, torch.arange(len(now), device=now.device))


def _nearest(before: Tensor, now: Tensor) -> Tensor:
    places = []
    for start in range(0, len(now), _AT_A_TIME):
        first = max(start * len(before) // len(now) - _FURTHEST, 0)
        candidates = before[first : first + _AT_A_TIME + 2 * _FURTHEST]
        places.append(torch.cdist(now[start : start + _AT_A_TIME], candidates).argmin(1) + first)
    return torch.cat(places)
