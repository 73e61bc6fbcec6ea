"""Whether masks drop as often as they should, and independently.

A fair mask fails each test with a chance below `_ALARM`, by Chernoff's bound. A check makes under 50,000 tests.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_ALARM = 1e-9
# Kernels round p to 8 bits, or compare it with a random number in bf16.
RATE_SLACK = 0.006
# A simple hash has small correlations, which do no harm. A reused offset repeats everything.
_REPEATED = 0.75
_MOST_ELEMENTS = 2**20


class Repetition(NamedTuple):
    dim: int | None  # None for the flattened mask
    period: int


def surprise(count: float, trials: int, chance: float) -> float:
    """So many successes, or a count that is further from the mean on that side, have a chance below exp(-this)."""
    total = 0.0
    for seen, expected in ((count, trials * chance), (trials - count, trials * (1 - chance))):
        if seen > 0:
            total += seen * math.log(seen / expected) if expected > 0 else math.inf
    return total


def _is_beyond_chance(count: float, trials: int, chance: float) -> bool:
    return surprise(count, trials, chance) > -math.log(_ALARM)


def is_wrong_rate(dropped: int, trials: int, rate: float) -> bool:
    if not trials or abs(dropped / trials - rate) <= RATE_SLACK:
        return False
    return _is_beyond_chance(dropped, trials, rate + math.copysign(RATE_SLACK, dropped / trials - rate))


def passing_rates(trials: int, rate: float) -> tuple[float, float]:
    """The least and the greatest share of so many elements that may be dropped."""
    shares = [step / 2000 for step in range(2001)]
    passing = [share for share in shares if not is_wrong_rate(round(share * trials), trials, rate)]
    return min(passing, default=rate), max(passing, default=rate)


def repeats(kept: Tensor, known: Tensor, dim: int, period: int, rate: float) -> bool:
    """Whether the rarer outcome recurs `period` further along `dim`. No element is in two of the pairs."""
    firsts = torch.arange(max(kept.shape[dim] - period, 0))
    firsts = firsts[firsts // period % 2 == 0]
    rare, chance = (~kept, rate) if rate <= 0.5 else (kept, 1 - rate)
    # A wrong rate is no repetition.
    chance = max(chance + RATE_SLACK, int((rare & known).sum()) / max(int(known.sum()), 1))
    pairs = (rare & known).index_select(dim, firsts) & known.index_select(dim, firsts + period)
    trials, count = int(pairs.sum()), int((pairs & rare.index_select(dim, firsts + period)).sum())
    return count > trials * (chance + _REPEATED * (1 - chance)) and _is_beyond_chance(count, trials, chance)


def repetition(kept: Tensor, known: Tensor, rate: float) -> Repetition | None:
    """In masks that are stacked along the first dimension."""
    flat_kept, flat_known = (values.reshape(len(values), -1)[:, :_MOST_ELEMENTS] for values in (kept, known))
    while kept.numel() > _MOST_ELEMENTS:
        longest = max(range(kept.dim()), key=kept.size)
        kept, known = (values.narrow(longest, 0, values.shape[longest] // 2) for values in (kept, known))
    dims = range(kept.dim() - 1)
    # The simplest explanation comes first.
    candidates = [Repetition(dim, 1) for dim in dims]
    candidates += [Repetition(None, period) for period in _periods(flat_kept.shape[1])]
    candidates += [Repetition(dim, period) for dim in dims for period in _periods(kept.shape[dim + 1])]
    for dim, period in candidates:
        if dim is None and repeats(flat_kept, flat_known, 1, period, rate):
            return Repetition(dim, period)
        if dim is not None and repeats(kept, known, dim + 1, period, rate):
            return Repetition(dim, period)
    return None


def _periods(length: int) -> Iterator[int]:
    """Tiles are powers of two."""
    return (2**power for power in range(1, (length - 1).bit_length()))
