"""Every value of a 16-bit dtype, through an op that works on one input, element by element."""

import math

import torch
from torch import Tensor

from ...inputs import draw
from ...inputs.search import ORDINARY
from ...oracle.formats import torch_dtype
from ...spec import grid
from ...spec.expressions import substitute
from .trial import Trial, Trials, fails

_MOST_CHUNKS = 1024


def try_every_value(trials: Trials) -> tuple[int, Trial | None]:
    """How many values were tried, and a small trial that fails."""
    case, dtype = trials.check.case, torch_dtype(trials.check.dtype)
    ((name, spec), *others) = case.inputs.items()
    if others or dtype.itemsize != 2 or spec.count is not None or spec.dtype or not draw.takes_suite(spec):
        return 0, None
    tried = 0
    for short in filter(None, (grid.short_point(case, row) for row in grid.rows(case))):
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        if spec.range is not None:
            low, high = substitute(spec.range, short.names)
            values = values[(values.double() >= low) & (values.double() <= high)]
        point = _sized(trials, short, len(values))
        size = math.prod(grid.shape_of(spec.shape or (), point.names))
        if not size or len(values) > size * _MOST_CHUNKS or not _is_elementwise(trials, short, name):
            return 0, None
        tried = len(values)
        ordinary = values[(values.abs() >= 2.0 ** ORDINARY[0]) & (values.abs() <= 2.0 ** ORDINARY[1])]
        # Each is judged forward; the gradient only at ordinary sizes.
        for suite, chosen in (("positive", ordinary), ("extreme", values)):
            for chunk in chosen.split(size) if len(chosen) else ():
                trial = _filled(trials, point, name, chunk, suite)
                if fails(result := trials.run(trial)):
                    assert result is not None
                    index = next((failure.index for failure in result.failures if failure.index), None)
                    return tried, _smallest(trials, trial, short, name, index)
    return tried, None


def _sized(trials: Trials, short: grid.Point, length: int) -> grid.Point:
    """The last free size at that length and the others at 1, as far as the case allows."""
    case = trials.check.case
    sizes = {name: grid.limits(case, name).fit(length if name == short.free[-1] else 1) for name in short.free}
    return short if grid.violations(case, short.resized(sizes)) else short.resized(sizes)


def _filled(trials: Trials, point: grid.Point, name: str, values: Tensor, suite: str) -> Trial:
    shape = grid.shape_of(trials.check.case.inputs[name].shape or (), point.names)
    repeated = values.repeat(-(-math.prod(shape) // len(values)))[: math.prod(shape)]
    return Trial(point.names, {name: repeated.view(shape)}, {}, suite)


def _is_elementwise(trials: Trials, short: grid.Point, name: str) -> bool:
    """Whether each result stays as it is when all other elements change."""
    values = torch.linspace(0.25, 0.75, 11).to(torch_dtype(trials.check.dtype))
    try:
        outputs = [trials.outputs_of_reference(_filled(trials, short, name, v, "normal")) for v in (values, values[:1])]
    except Exception:
        return False
    shape = tuple(grid.shape_of(trials.check.case.inputs[name].shape or (), short.names))
    pairs = zip(outputs[0].values(), outputs[1].values(), strict=True)
    return all(
        tuple(mixed.shape) == shape and torch.allclose(mixed.flatten()[0], constant, equal_nan=True)
        for mixed, constant in pairs
    )


def _smallest(trials: Trials, trial: Trial, short: grid.Point, name: str, index: list[int] | None) -> Trial:
    """The failing value alone, or in a tensor that is just long enough for a vector body."""
    tensor = trial.values[name]
    if index is not None and isinstance(tensor, Tensor) and len(index) == tensor.dim():
        for length in (1, 16, 64):
            smaller = _filled(trials, _sized(trials, short, length), name, tensor[tuple(index)].view(1), trial.suite)
            if fails(trials.run(smaller)):
                return smaller
    return trial
