"""Where in an output its errors lie: the worst of each block of elements, as a share of the tolerance."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.pieces import cut, fetch
from ..numerics.spacing import elements
from ..results.records import HEAT_LEVELS, ErrorMap
from .limits import Derived, Limit
from .misses import index_of
from .output import Block

# A little over powers of two, so that a tail can have a cell of its own.
_MOST_CELLS, _MOST_CELLS_IF_FINE, _MOST_ALONG = 520, 2**11 + 2**7, 65
_UNJUDGED = -1.0
_SMALLEST, _AT_THE_LIMIT, _LARGEST = map(HEAT_LEVELS.index, "azZ")


class SomeRows(NamedTuple):
    """The output that was judged is these rows of a larger one."""

    dim: int
    length: int  # of the larger one
    indices: Tensor  # in rising order


def error_map(limit: Limit, beside: Tensor | None, rows: SomeRows | None, *, fine: bool) -> ErrorMap:
    """Of an output that is not empty. `beside` is the same output of a run in fp32, or on the CPU."""
    output = limit.output
    heats = torch.empty(output.reference.numel(), dtype=torch.bfloat16, device=output.reference.device)
    worst, position = _UNJUDGED, 0
    for block in output.blocks():
        heat = _heat(limit, block)
        if (most := heat.max().item()) > worst:
            worst, position = most, (block.span.start or 0) + int(heat.argmax())
        cut(heats, block.span).copy_(heat)

    shape, index = list(output.shape), index_of(position, output.shape)
    places = [torch.arange(length, device="cpu") for length in shape]
    if rows is not None:
        shape[rows.dim], places[rows.dim] = rows.length, rows.indices.cpu()
        index[rows.dim] = int(rows.indices[index[rows.dim]])
    steps = _steps(shape, _MOST_CELLS_IF_FINE if fine else _MOST_CELLS)
    cells = heats.view(output.shape)
    for dim, step in enumerate(steps):
        counts = torch.bincount(places[dim] // step, minlength=math.ceil(shape[dim] / step))
        cells = _pooled(cells, dim, counts.tolist())

    got, reference = fetch(output.got[position].double(), output.reference[position])
    return ErrorMap(
        shape=shape,
        steps=steps,
        cells="".join(map(_letter, cells.flatten().tolist())),
        index=index,
        got=got,
        reference=reference,
        beside=None if beside is None else elements(beside)[position].item(),
    )


def joined(worse: ErrorMap, other: ErrorMap) -> ErrorMap:
    """Of two sets of rows of one output."""
    pairs = zip(worse.cells, other.cells, strict=True)
    return worse.model_copy(update={"cells": "".join(max(pair, key=HEAT_LEVELS.index) for pair in pairs)})


def _heat(limit: Limit, block: Block) -> Tensor:
    """Above 1 exactly where an element fails, and there it is the multiple that a message gives."""
    is_plain = block.fmt is not None and block.other is None and not limit.is_missed and not limit.output.has_nan
    if is_plain and isinstance(limit, Derived) and limit.is_finite and block.errors.is_finite:
        return limit.finite_ratios(block).relu_()
    ratios = limit.ratios(block)
    passing = ratios.masked_fill(~limit.judged(block), _UNJUDGED)
    # So far above 1 that it stays there in bfloat16.
    return torch.where(ratios > 1, limit.multiples(block).clamp_min_(1.01), passing) if limit.is_missed else passing


def _letter(heat: float) -> str:
    if special := {_UNJUDGED: "-", 0.0: ".", math.inf: "!"}.get(heat):
        return special
    return HEAT_LEVELS[min(max(_AT_THE_LIMIT + math.ceil(math.log2(heat)), _SMALLEST), _LARGEST)]


def _steps(shape: Sequence[int], most_cells: int) -> list[int]:
    """Powers of two, so that a kernel's tiles fill whole cells. Short dimensions, such as heads, are merged last."""
    steps, counts = [1] * len(shape), list(shape)
    while math.prod(counts) > most_cells or max(counts, default=0) > _MOST_ALONG:
        dim = counts.index(max(counts))
        steps[dim] *= 2
        counts[dim] = math.ceil(shape[dim] / steps[dim])
    return steps


def _pooled(heats: Tensor, dim: int, counts: list[int]) -> Tensor:
    """The greatest in each run of so many positions. A run of none was not judged."""
    if set(counts) == {1}:
        return heats
    unjudged = torch.full_like(heats.select(dim, 0), _UNJUDGED)
    runs = heats.split(counts, dim)
    return torch.stack([run.amax(dim) if run.numel() else unjudged for run in runs], dim)
