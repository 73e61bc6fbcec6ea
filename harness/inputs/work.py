"""The work that a case's reference does at some sizes, and the nearest sizes that a check can afford."""

import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

from ..spec import grid
from ..spec.case import Case


class Work(NamedTuple):
    """Of the reference's forward at a point."""

    elements: int  # of the largest tensor that it takes or makes
    completed: bool = True  # whether it could be followed to its end without values
    steps: int = 0


WorkAt = Callable[[grid.Point], Work]


def affordable(case: Case, point: grid.Point, short: grid.Point, work: WorkAt, limit: int) -> grid.Point | None:
    """The point with its other sizes dropped to 3 or 2, then its long size halved, until the work is within `limit`.

    None if it cannot stay longer than the short point.
    """
    focus = point.focus
    if focus is None or point.names[focus] <= short.names[focus]:
        return point
    shrinking = Shrinking(case, point, work)
    shrinking.drop_others([focus], limit)
    length = shrinking.point.names[focus]
    while shrinking.elements > limit:
        # An odd length keeps a tail after the vector body.
        length = length // 2 | 1
        if length <= short.names[focus]:
            return None
        shrinking.attempt(grid.with_size(case, shrinking.point, focus, length))
    return shrinking.point


class Shrinking:
    """The smallest point so far, and the size of the reference's largest tensor there."""

    def __init__(self, case: Case, point: grid.Point, work: WorkAt) -> None:
        self._case, self._work, self.point = case, work, point
        self.elements, self._completed, _ = work(point)

    def attempt(self, candidate: grid.Point | None) -> None:
        if candidate is None or candidate == self.point or grid.violations(self._case, candidate):
            return
        elements, ran, _ = self._work(candidate)
        # A reference that stops working, say on an image smaller than its kernel, rules that size out.
        if elements < self.elements and (ran or not self._completed):
            self.point, self.elements = candidate, elements

    def drop_others(self, long: Collection[str], limit: int) -> None:
        """The free sizes that are not `long` go to 3, and then to 2, while the work is over `limit`."""
        for size, name in itertools.product((3, 2), self.point.free):
            if self.elements > limit and name not in long:
                self.attempt(self.point.resized({name: grid.limits(self._case, name).fit(size)}))
