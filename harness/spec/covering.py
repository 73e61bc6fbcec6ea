"""Further points at which a case is sampled, for kernels that choose their code by size.

Crossing these with every suite and layout would cost too much. So they cover pairs: each free size with each length,
and each free size with each other one.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from . import grid
from .case import Case

# The point, or one with smaller other sizes that can be afforded. The names keep their lengths.
Afford = Callable[[grid.Point, Sequence[str]], grid.Point | None]
# A pair that is too large is halved, but stays past the smallest usual tile.
_LEAST_PAIRED = 17


def single_points(case: Case, short: grid.Point, sizes: Sequence[int], afford: Afford) -> Iterator[grid.Point]:
    """Each free size at each of the rising `sizes`, as far as it can be afforded."""
    for name in short.free:
        for size in dict.fromkeys(map(grid.limits(case, name).fit, sizes)):
            if (wanted := grid.with_size(case, short, name, size)) is None:
                continue
            if (point := afford(wanted, [name])) is None:
                break
            yield point


def paired_points(case: Case, short: grid.Point, size: int, afford: Afford) -> Iterator[grid.Point]:
    """A few points, among which any two free sizes are both about `size` long. Each has as many long ones as fit."""
    names = [name for name in short.free if grid.limits(case, name).fit(size) > short.names[name]]
    covered: set[tuple[str, str]] = set()
    for pair in itertools.combinations(names, 2):
        if pair in covered:
            continue
        length, long = size, list(pair)
        while (point := _with_long(case, short, long, length, afford)) is None and length > _LEAST_PAIRED:
            length = length // 2 | length % 2
        if point is None:
            continue
        for name in names:
            if name not in long and (wider := _with_long(case, short, [*long, name], length, afford)):
                point, long = wider, [*long, name]
        covered.update(itertools.permutations(long, 2))
        yield point


def _with_long(case: Case, short: grid.Point, names: Sequence[str], length: int, afford: Afford) -> grid.Point | None:
    """Odd lengths differ from each other, so that two sizes which are swapped show."""
    step = 2 if length % 2 else 0
    lengths = {name: grid.limits(case, name).fit(length + step * at) for at, name in enumerate(names)}
    point = _meeting_conditions(case, short, lengths)
    return None if point is None else afford(replace(point, focus=max(names, key=point.names.__getitem__)), names)


def _meeting_conditions(case: Case, short: grid.Point, lengths: Mapping[str, int]) -> grid.Point | None:
    """The short sizes give way to `where` first, then the long ones, upwards."""
    point = short.resized(lengths)
    if repaired := grid.repaired(case, point, [name for name in short.free if name not in lengths]):
        return repaired
    return grid.repaired(case, point, list(lengths), range(min(lengths.values()), 2 * max(lengths.values()) + 1))
