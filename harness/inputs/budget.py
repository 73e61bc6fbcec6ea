"""Keeps a long size from making a sample too large, as it would in convolution and attention."""

from collections.abc import Callable

from ..errors import CaseError
from ..spec import grid
from ..spec.case import Case
from ..spec.sizes import BYTES_PER_ELEMENT, too_large

# The largest tensor that the reference makes at a point, and whether it ran to its end there.
Work = Callable[[grid.Point], tuple[int, bool]]


def require_memory(case: Case, point: grid.Point, work: Work, max_memory: int) -> None:
    """Small inputs can make a huge result, as in an outer product, which reading the case alone cannot tell."""
    if sum(grid.input_elements(case, point.names)) ** 2 * BYTES_PER_ELEMENT > max_memory:
        problem = too_large(work(point)[0], point, max_memory)
        if problem is not None:
            raise CaseError([problem.under("inputs")])


def affordable(case: Case, point: grid.Point, short: grid.Point, work: Work, limit: int) -> grid.Point | None:
    """The point with its other sizes dropped to 3 or 2, then its long size halved, until the work is within `limit`.

    None if it cannot stay longer than the short point.
    """
    focus = point.focus
    if focus is None or point.names[focus] <= short.names[focus]:
        return point
    elements, completed = work(point)

    def attempt(candidate: grid.Point | None) -> None:
        nonlocal point, elements
        if candidate is not None and candidate != point and not grid.violations(case, candidate):
            size, ran = work(candidate)
            # A reference that stops working, say on an image smaller than its kernel, rules that size out.
            if size < elements and (ran or not completed):
                point, elements = candidate, size

    for size in (3, 2):
        for name in point.free:
            if elements > limit and name != focus:
                attempt(point.resized({name: grid.limits(case, name).fit(size)}))
    length = point.names[focus]
    while elements > limit:
        # An odd length keeps a tail after the vector body.
        length = length // 2 | 1
        if length <= short.names[focus]:
            return None
        attempt(grid.with_size(case, point, focus, length))
    return point
