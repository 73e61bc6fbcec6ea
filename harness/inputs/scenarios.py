"""The short training runs that an optimizer's check consists of."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from ..oracle.formats import Format, rounded_tensor, torch_dtype
from ..plan import Check
from ..spec import grid, vocabulary
from ..spec.parts import Group
from ..spec.validate import example_input
from . import draw
from .sample import Where
from .schedule import TYPICAL_SUITES
from .suites import SUITES, Request

# One shorter than any vector, one with a vector body and a tail, and a matrix.
_DEFAULT_GROUPS = (Group(params=((7,), (130,), (16, 67))),)
_DEFAULT_SUITES = ("normal", "wide")
# The powers of ten that `wide` spans here: those that training meets, and that fp16 cannot hold.
_WIDE = {"param": (-5, 0), "grad": (-9, 2)}


@dataclass(frozen=True)
class Parameter:
    values: Tensor
    group: int = 0
    layout: str = "contiguous"


@dataclass(frozen=True)
class Scenario:
    where: Where
    names: Mapping[str, Any]
    groups: tuple[Mapping[str, Any], ...]  # each group's own hyper-parameters
    parameters: tuple[Parameter, ...]
    gradients: Callable[[int], list[Tensor]]  # of each parameter, at a step counted from 1
    steps: int
    amplified: bool = False
    decays: bool = True  # False sets weight decay to zero
    args: Mapping[str, Any] | None = None  # an example's own hyper-parameters


def scenarios(check: Check) -> Iterator[Scenario]:
    case = check.case
    layouts = [layout for layout in case.layouts or ("contiguous",) if layout != "expanded"] or ["contiguous"]
    suites = case.values or _DEFAULT_SUITES
    for point in grid.points(case, vocabulary.DEPTHS[check.depth].sizes):
        for amplified in (False, True):
            for suite in suites:
                for part in range(SUITES[suite].parts):
                    yield _drawn(check, point, suite, part, amplified, layouts[0])
        plain = _drawn(check, point, suites[0], 0, True, layouts[0])
        where = replace(plain.where, coordinates={**plain.where.coordinates, "scenario": "no weight decay"})
        yield replace(plain, where=where, decays=False, steps=min(plain.steps, 5))
        for layout in layouts[1:]:
            yield _drawn(check, point, suites[0], 0, True, layout)


def _drawn(check: Check, point: grid.Point, suite: str, part: int, amplified: bool, layout: str) -> Scenario:
    dtype, groups = torch_dtype(check.dtype), check.case.params or _DEFAULT_GROUPS
    shapes = [
        (at, tuple(grid.shape_of(shape, point.names))) for at, group in enumerate(groups) for shape in group.params
    ]

    def tensors(role: str, step: int) -> list[Tensor]:
        rng = RandomState(check.sample_seed(dict(point.names), suite, part, role, step))
        requests = [Request(rng, shape, Format.of(dtype), part, role == "param") for _, shape in shapes]
        floats = [r.powers(*_WIDE[role]) if suite == "wide" else SUITES[suite].floats(r) for r in requests]
        return [rounded_tensor(np.asarray(values), dtype) for values in floats]

    coordinates = {"sizes": dict(point.names), "values": suite, "layout": layout, "amplified": amplified}
    typical = suite in TYPICAL_SUITES
    return Scenario(
        Where(coordinates, point.free, typical, typical),
        point.names,
        tuple(group.args for group in groups),
        tuple(Parameter(values, at, layout) for values, (at, _) in zip(tensors("param", 0), shapes, strict=True)),
        lambda step: tensors("grad", step),
        check.case.steps,
        amplified,
    )


def example_scenario(check: Check, index: int, dtype: torch.dtype) -> Scenario:
    """One parameter, and the same gradient at every step."""
    case, example = check.case, check.case.examples[index]
    names = next(grid.points(case, ())).names
    param, grad = (
        draw.literal(example_input(case, key, example.inputs[key]).data, None, dtype) for key in ("param", "grad")
    )
    gradients = [grad.expand(param.shape).contiguous()]
    where = Where({"example": index + 1, "amplified": False})
    return Scenario(where, names, ({},), (Parameter(param),), lambda step: gradients, example.steps, args=example.args)
