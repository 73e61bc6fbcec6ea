"""Shrinks a crash, which ends the very process that is searching.

Each candidate is written to a file, the trail, before it runs, so the next process knows which one it was. That
process tries simpler ones, the simplest first, since only a crash costs a new process.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...inputs import draw
from ...spec import grid
from ...spec.fields import listed
from ...spec.layouts import CONTIGUOUS, layout_of
from .candidate import Candidate, OpHunt
from .exhaustive import is_allowed, plain, plainer
from .optimizer import OptimizerHunt, Run

_EVERY_LENGTH_TO = 130


def shrink(hunt: OpHunt | OptimizerHunt, seconds: float) -> Any:
    """Returns the trail's candidate, if the process outlives all the simpler ones that there was time for."""
    deadline, crashed = time.monotonic() + seconds, hunt.resume()
    simpler = _simpler_candidates(hunt, crashed) if isinstance(hunt, OpHunt) else _simpler_runs(hunt, crashed)
    search: Any = hunt
    for candidate in simpler:
        if time.monotonic() >= deadline:
            break
        search.run(candidate)
    hunt.mark(crashed)
    return crashed


def _shorter(length: int) -> list[int]:
    """Every short length, and those around the larger powers of two."""
    around = (2**power + offset for power in range(8, length.bit_length() + 1) for offset in (-1, 0, 1))
    return [size for size in (*range(1, _EVERY_LENGTH_TO + 1), *around) if size < length]


def _simpler_candidates(hunt: OpHunt, crashed: Candidate) -> Iterator[Candidate]:
    case = hunt.check.case
    free = grid.free_names(case, next(row for row in grid.rows(case) if row.items() <= crashed.names.items()))
    point = grid.Point(dict(crashed.names), free)
    for name in free:
        for size in _shorter(point.names[name]):
            if is_allowed(hunt, shorter := point.resized({name: size})):
                yield _cropped(hunt, crashed, shorter, from_end=False)
                yield _cropped(hunt, crashed, shorter, from_end=True)
    for name, spec in case.inputs.items():
        may_be_contiguous = CONTIGUOUS in (spec.layouts or case.layouts or [CONTIGUOUS])
        if may_be_contiguous and crashed.layouts.get(name, CONTIGUOUS) != CONTIGUOUS:
            yield replace(crashed, layouts={**crashed.layouts, name: CONTIGUOUS})
    for name, value in crashed.values.items():
        if isinstance(value, Tensor) and draw.takes_suite(case.inputs[name]) and case.inputs[name].range is None:
            for new in plainer(value):
                if torch.allclose(new.double(), value.double(), rtol=0, atol=0, equal_nan=True):
                    break
                yield replace(crashed, values={**crashed.values, name: new})


def _cropped(hunt: OpHunt, crashed: Candidate, point: grid.Point, *, from_end: bool) -> Candidate:
    """Inputs such as indices are drawn again, since their old values may not fit the new sizes."""
    values, layouts = dict(plain(hunt, point).values), {}
    for name, spec in hunt.check.case.inputs.items():
        old, new = crashed.values[name], values[name]
        if isinstance(old, Tensor) and isinstance(new, Tensor) and draw.takes_suite(spec) and spec.range is None:
            pairs = list(zip(old.shape, new.shape, strict=False))
            if old.dim() == new.dim() and all(has >= needs for has, needs in pairs):
                window = [slice(has - needs, has) if from_end else slice(needs) for has, needs in pairs]
                values[name] = old[tuple(window)].clone(memory_format=torch.contiguous_format)
        layout = crashed.layouts.get(name, CONTIGUOUS)
        layouts[name] = layout if any(layout_of(layout, one.shape) for one in listed(new)) else CONTIGUOUS
    return Candidate(point.names, values, layouts, crashed.suite)


def _simpler_runs(hunt: OptimizerHunt, crashed: Run) -> Iterator[Run]:
    for steps in range(1, crashed.steps):
        yield replace(crashed, steps=steps)
    for dim, length in enumerate(crashed.shape):
        for size in _shorter(length):
            shape = (*crashed.shape[:dim], size, *crashed.shape[dim + 1 :])
            yield replace(
                crashed, shape=shape, layout=crashed.layout if layout_of(crashed.layout, shape) else CONTIGUOUS
            )
    if crashed.layout != CONTIGUOUS:
        yield replace(crashed, layout=CONTIGUOUS)
    if crashed.suite != "normal" and "normal" in (hunt.check.case.values or ["normal"]):
        yield replace(crashed, suite="normal")
