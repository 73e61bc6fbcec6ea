"""Keeps a long size from making a sample too large, as it would in convolution and attention."""

from collections.abc import Callable
from typing import Any

import torch

from ..oracle import private
from ..oracle.call import map_tensors, tensors_in
from ..oracle.expectation import float64_by_default
from ..spec import grid
from ..spec.case import Case
from ..spec.errors import CaseError
from ..spec.sizes import BYTES_PER_ELEMENT, too_large

# The largest tensor that the reference makes at a point, and whether it ran to its end there.
Work = Callable[[grid.Point], tuple[int, bool]]


class _Largest(private.OpMode):
    """Runs every op on the meta device, which has shapes and no values."""

    elements = 0

    def handle(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name == "_local_scalar_dense" and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 1
        if any(tensor.is_meta for tensor in tensors_in([*args, *kwargs.values()])):
            args = tuple(map_tensors(lambda tensor: tensor.to("meta"), args))
            kwargs = {name: map_tensors(lambda tensor: tensor.to("meta"), value) for name, value in kwargs.items()}
        result = op.run(*args, **kwargs)
        if not op.is_view:
            self.elements = max([self.elements, *(tensor.numel() for tensor in tensors_in(result))])
        return result


def largest_tensor(run: Callable[[], object]) -> tuple[int, bool]:
    """How large the tensors in `run` get, as far as it can be followed without values."""
    mode = _Largest()
    try:
        with float64_by_default(), torch.no_grad(), mode:
            run()
    except Exception:
        return mode.elements, False
    return mode.elements, True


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
