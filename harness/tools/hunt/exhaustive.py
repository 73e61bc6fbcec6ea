"""What a hunt tries one by one, before it searches: every value of a 16-bit dtype, and every short length."""

import itertools
import math
import time
from dataclasses import replace

import torch
from numpy.random import RandomState
from torch import Tensor

from ...inputs import draw
from ...inputs.search import ORDINARY
from ...numerics.formats import torch_dtype
from ...spec import grid
from ...spec.case import folder
from ...spec.expressions import substitute
from ...spec.suites import SUITES
from .candidate import Candidate, OpHunt, fails

_MOST_CHUNKS = 1024
# Every remainder of the widest vectors, after one whole vector.
_LENGTHS = range(1, 131)


def try_every_length(hunt: OpHunt, deadline: float) -> Candidate | None:
    """Each free size in turn, from 1 up. A fault in one remainder gives a search nothing to steer by."""
    case = hunt.check.case
    shorts = [short for row in grid.rows(case) if (short := grid.short_point(case, row))]
    for length, short in itertools.product(_LENGTHS, shorts):
        for name in short.free:
            if time.monotonic() > deadline:
                return None
            if _fails_at(hunt, point := short.resized({name: length})):
                return _simplest(hunt, point)
    return None


def plain(hunt: OpHunt, point: grid.Point) -> Candidate:
    """With each input's usual values and layout."""
    case, dtype = hunt.check.case, torch_dtype(hunt.check.dtype)
    is_special = all(SUITES[suite].special for suite in case.values or ["normal"])
    values, layouts = {}, {}
    for position, (name, spec) in enumerate(case.inputs.items()):
        suite, allowed = (spec.values or case.values or ["normal"])[0], spec.layouts or case.layouts or ["contiguous"]
        values[name] = draw.drawn(spec, point.names, folder(case), dtype, RandomState(position), suite)
        layouts[name] = "contiguous" if "contiguous" in allowed or allowed[0] == "expanded" else allowed[0]
    return Candidate(point.names, values, layouts, "extreme" if is_special else "normal")


def is_allowed(hunt: OpHunt, point: grid.Point) -> bool:
    case = hunt.check.case
    fits = all(grid.limits(case, name).fit(point.names[name]) == point.names[name] for name in point.free)
    return fits and not grid.violations(case, point)


def _fails_at(hunt: OpHunt, point: grid.Point) -> bool:
    return is_allowed(hunt, point) and fails(hunt.run(plain(hunt, point)))


def _simplest(hunt: OpHunt, point: grid.Point) -> Candidate:
    """With each size as short, and each input as plain, as still fails."""
    for name in point.free:
        shorter = (point.resized({name: size}) for size in range(1, min(point.names[name], grid.SHORT)))
        point = next((candidate for candidate in shorter if _fails_at(hunt, candidate)), point)
    candidate = plain(hunt, point)
    for name, value in candidate.values.items():
        spec = hunt.check.case.inputs[name]
        if isinstance(value, Tensor) and draw.takes_suite(spec) and spec.range is None:
            others = (replace(candidate, values={**candidate.values, name: new}) for new in plainer(value))
            candidate = next((one for one in others if fails(hunt.run(one))), candidate)
    return candidate


def plainer(values: Tensor) -> list[Tensor]:
    return [
        torch.ones_like(values),
        *((values.double() * steps).round().div(steps).to(values.dtype) for steps in (1, 8)),
    ]


def try_every_value(hunt: OpHunt) -> tuple[int, Candidate | None]:
    """For an op that works on one input, element by element: how many values were tried, and a candidate that fails."""
    case, dtype = hunt.check.case, torch_dtype(hunt.check.dtype)
    ((name, spec), *others) = case.inputs.items()
    if others or dtype.itemsize != 2 or spec.count is not None or spec.dtype or not draw.takes_suite(spec):
        return 0, None
    tried = 0
    for short in filter(None, (grid.short_point(case, row) for row in grid.rows(case))):
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        if spec.range is not None:
            low, high = substitute(spec.range, short.names)
            values = values[(values.double() >= low) & (values.double() <= high)]
        point = _sized(hunt, short, len(values))
        size = math.prod(grid.shape_of(spec.shape or (), point.names))
        if not size or len(values) > size * _MOST_CHUNKS or not _is_elementwise(hunt, short, name):
            return 0, None
        tried = len(values)
        ordinary = values[(values.abs() >= 2.0 ** ORDINARY[0]) & (values.abs() <= 2.0 ** ORDINARY[1])]
        # Each is judged forward; the gradient only at ordinary sizes.
        for suite, chosen in (("positive", ordinary), ("extreme", values)):
            for start in range(0, len(chosen), size):
                candidate = _filled(hunt, point, name, chosen[start : start + size], suite)
                if fails(result := hunt.run(candidate)):
                    assert result is not None
                    index = next((failure.index for failure in result.failures if failure.index), None)
                    return tried, _smallest(hunt, candidate, short, name, index)
    return tried, None


def _sized(hunt: OpHunt, short: grid.Point, length: int) -> grid.Point:
    """The last free size at that length and the others at 1, as far as the case allows."""
    case = hunt.check.case
    sizes = {name: grid.limits(case, name).fit(length if name == short.free[-1] else 1) for name in short.free}
    return short if grid.violations(case, short.resized(sizes)) else short.resized(sizes)


def _filled(hunt: OpHunt, point: grid.Point, name: str, values: Tensor, suite: str) -> Candidate:
    shape = grid.shape_of(hunt.check.case.inputs[name].shape or (), point.names)
    repeated = values.repeat(-(-math.prod(shape) // len(values)))[: math.prod(shape)]
    return Candidate(point.names, {name: repeated.view(shape)}, {}, suite)


def _is_elementwise(hunt: OpHunt, short: grid.Point, name: str) -> bool:
    """Whether each result stays as it is when all other elements change."""
    values = torch.linspace(0.25, 0.75, 11).to(torch_dtype(hunt.check.dtype))
    try:
        outputs = [hunt.outputs_of_reference(_filled(hunt, short, name, v, "normal")) for v in (values, values[:1])]
    except Exception:
        return False
    shape = tuple(grid.shape_of(hunt.check.case.inputs[name].shape or (), short.names))
    for mixed, constant in zip(outputs[0].values(), outputs[1].values(), strict=True):
        if tuple(mixed.shape) != shape:
            return False
        # With `equal_nan`, torch 2.11 does not broadcast the first tensor.
        first = mixed.flatten()[0].expand_as(constant)
        if not torch.allclose(first, constant, equal_nan=True):
            return False
    return True


def _smallest(hunt: OpHunt, candidate: Candidate, short: grid.Point, name: str, index: list[int] | None) -> Candidate:
    """The failing value alone, or in a tensor that is just long enough for a vector body."""
    tensor = candidate.values[name]
    if index is not None and isinstance(tensor, Tensor) and len(index) == tensor.dim():
        for length in (1, 16, 64):
            smaller = _filled(hunt, _sized(hunt, short, length), name, tensor[tuple(index)].view(1), candidate.suite)
            if fails(hunt.run(smaller)):
                return smaller
    return candidate
