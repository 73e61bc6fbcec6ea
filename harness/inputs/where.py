"""Where a sample lies among a check's samples."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..results.records import plain
from ..spec.layouts import CONTIGUOUS

UPSTREAM = "upstream"
GIVEN = "given"
MAIN_SCENARIO = "main"


@dataclass(frozen=True)
class ParameterPlace:
    """One parameter of an optimizer."""

    position: int
    shape: tuple[int, ...]
    other_dtype: str | None = None  # in a mixed group, if it is not the tested one


@dataclass(frozen=True)
class Where:
    """What is None does not apply to the sample."""

    sizes: Mapping[str, Any] | None = None
    values: str | None = None  # a suite, or `GIVEN`
    part: int | None = None  # which of a special suite's samples
    layout: str | None = None
    input: str | None = None  # the one that has that layout
    upstream: str | None = None  # the suite of the upstream gradients, where that is all that varies
    example: int | None = None  # from 1
    scenario: str | None = None
    amplified: bool | None = None
    step: int | None = None
    parameter: ParameterPlace | None = None

    free: tuple[str, ...] = ()  # which of the sizes the harness chose
    focus: str | None = None  # the free size that is being varied, while the others stay short
    typical: bool = False  # values near 1, such as a hand-written test would use
    ordinary: bool = False  # typical, and no free size is very short

    @cached_property
    def coordinates(self) -> dict[str, Any]:
        """As results, recordings and saved failures store it."""
        stored = {name: getattr(self, name) for name in _COORDINATES if getattr(self, name) is not None}
        if (parameter := self.parameter) is not None:
            shape = parameter.shape
            stored |= {"shape": shape, "numel": math.prod(shape), "rank": len(shape), "parameter": parameter.position}
            if parameter.other_dtype is not None:
                stored["dtype"] = parameter.other_dtype
        return dict(plain(stored))

    @classmethod
    def from_coordinates(cls, coordinates: Mapping[str, Any]) -> "Where":
        """Of the whole sample, and not of one of its parameters."""
        return cls(**{name: coordinates[name] for name in _COORDINATES if name in coordinates})

    def size(self, name: str) -> Any:
        """As it is stored. None if this sample has no such name."""
        return self.coordinates.get("sizes", {}).get(name)

    @property
    def is_contiguous(self) -> bool:
        return self.layout in (None, CONTIGUOUS)

    @property
    def other_dtype(self) -> str | None:
        """Such a parameter can fail, and stays out of the figures."""
        return None if self.parameter is None else self.parameter.other_dtype


_COORDINATES = ("example", "sizes", "scenario", "values", "part", "layout", "amplified", "input", "upstream", "step")


def upstream_name(inputs: Collection[str]) -> str:
    """What messages and `known` entries call the gradients that flow into an op's outputs."""
    return f"{UPSTREAM} gradient" if UPSTREAM in inputs else UPSTREAM
