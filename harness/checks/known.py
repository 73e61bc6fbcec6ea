"""Which of a case's `known` entries accept a failure."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..backends.devices import cpu_capability
from ..plan import Check, is_within
from ..results import Environment, Failure, KnownUse
from ..spec import grid
from ..spec.expressions import ExpressionError
from ..spec.parts import Known
from ..spec.vocabulary import device_type


def facts(sample: Mapping[str, Any]) -> dict[str, Any]:
    """A sample's coordinates and sizes, side by side."""
    return {**{key: value for key, value in sample.items() if key != "sizes"}, **sample.get("sizes", {})}


class KnownFailures:
    def __init__(self, check: Check) -> None:
        self.entries = {index: entry for index, entry in enumerate(check.case.known) if _covers_check(entry, check)}
        self._dtype = check.dtype
        self._matched: dict[int, bool] = {}

    def ran(self, sample: Mapping[str, Any], output: str) -> None:
        for index, entry in self.entries.items():
            if entry.intermittent or (entry.kind == ("resume",) and sample.get("scenario") != "resume"):
                continue
            if index not in self._matched and _covers_sample(entry, sample, output, self._dtype):
                self._matched[index] = False

    def accepting(self, failure: Failure) -> int | None:
        """The first entry that accepts the failure. Only an entry that names the kind accepts an exception."""
        in_scope = {
            index: entry
            for index, entry in self.entries.items()
            if _covers_sample(entry, failure.sample, failure.output, self._dtype)
            and (failure.kind in entry.kind if entry.kind else failure.kind != "exception")
        }
        # An entry whose fault has outgrown `max_ratio` is not stale.
        self._matched |= dict.fromkeys(in_scope, True)
        ratio = math.inf if failure.ratio is None else failure.ratio
        return next((index for index, entry in in_scope.items() if ratio <= (entry.max_ratio or math.inf)), None)

    def uses(self) -> list[KnownUse]:
        matches = sorted(self._matched.items())
        return [KnownUse(entry=index, reason=self.entries[index].reason, matched=found) for index, found in matches]


def _covers_check(entry: Known, check: Check) -> bool:
    narrowings = [(entry.variant, check.variant), (entry.comparison, check.comparison)]
    if not all(allowed is None or actual in allowed for allowed, actual in narrowings):
        return False
    here = Environment(torch=str(torch.__version__), cpu_capability=cpu_capability())
    # A fault on either side of a comparison makes the two differ.
    return _covers_side(entry, check.device, check.backend, check.recorded.environment if check.recorded else here) or (
        check.comparison == "device" and _covers_side(entry, "cpu", check.runs_with, here)
    )


def _covers_side(entry: Known, device: str, backend: str, environment: Environment) -> bool:
    narrowings = [
        (entry.backend, backend),
        (entry.device and [device_type(name) for name in entry.device], device_type(device)),
        (entry.cpu_capability, environment.cpu_capability.lower()),
    ]
    in_range = entry.torch is None or Version(environment.torch).base_version in SpecifierSet(entry.torch)
    return in_range and all(allowed is None or actual in allowed for allowed, actual in narrowings)


def _covers_sample(entry: Known, sample: Mapping[str, Any], output: str | None, dtype: str) -> bool:
    # In a mixed group, an entry for a parameter's own dtype covers it too.
    if entry.dtype is not None and dtype not in entry.dtype and sample.get("dtype") not in entry.dtype:
        return False
    if entry.output is not None and not any(is_within(output or "", scope) for scope in entry.output):
        return False
    if entry.values is not None and sample.get("values") not in entry.values:
        return False
    if entry.layout is not None and sample.get("layout", "contiguous") not in entry.layout:
        return False
    try:
        return grid.holds(entry.where, facts(sample))
    except ExpressionError:
        # An example, or another row of the sweep, lacks a name that the condition needs.
        return False
