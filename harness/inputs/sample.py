"""One set of inputs for an op."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from .layouts import Layout

UPSTREAM = "upstream"


@dataclass(frozen=True)
class Where:
    """Where a sample lies among a check's samples."""

    coordinates: Mapping[str, Any]  # as a failure records them
    free: tuple[str, ...] = ()  # which of the coordinates' sizes the harness chose
    typical: bool = False  # values near 1, such as a hand-written test would use
    ordinary: bool = False  # typical, and no free size is very short
    focus: str | None = None  # the free size that is being varied, while the others stay short

    def with_coordinates(self, **more: object) -> "Where":
        return replace(self, coordinates={**self.coordinates, **more})


@dataclass(frozen=True)
class Sample:
    """CPU tensors, already rounded. Each tensor of a list input has its own entry, named `x.0`, `x.1` and so on."""

    where: Where
    names: Mapping[str, Any]  # what `$name` stands for
    tensors: Mapping[str, Tensor]
    slots: Mapping[str, str | list[str]]  # each input's tensors
    state: tuple[str, ...] = ()  # a module's parameters and buffers
    keywords: frozenset[str] = frozenset()
    gradients: tuple[str, ...] = ()
    mutable: tuple[str, ...] = ()  # may be overwritten, and are then checked as outputs
    scratch: tuple[str, ...] = ()  # a module's buffers: may be overwritten, and are not checked
    layouts: Mapping[str, Layout | None] = field(default_factory=dict)
    args: Mapping[str, Any] = field(default_factory=dict)  # an example's own arguments
    upstream: Any = "normal"  # a suite's name, or an example's literal values
    given_upstream: Mapping[str, Tensor] = field(default_factory=dict)  # by output, in place of drawn ones
    upstream_layout: str = "contiguous"
    special: bool = False
    repeats_forward: bool = False  # it differs from the sample before it only in its upstream gradients
    identity: tuple[Any, ...] = ()  # equal for samples that differ only in how their values lie in memory
