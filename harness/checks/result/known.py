"""Which of a case's `known` entries accept a failure."""

import math

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ...inputs.sample import Where
from ...inputs.scenarios import RESUME
from ...plan.check import Check, OutputKey
from ...plan.execution import Recorded, on_this_machine
from ...results.records import KnownUse
from ...results.run import Environment
from ...spec import grid
from ...spec.expressions import ExpressionError
from ...spec.layouts import CONTIGUOUS
from ...spec.parts import Known
from ...spec.vocabulary import device_type
from ...subjects.devices import cpu_capability
from .faults import Fault


class KnownFailures:
    def __init__(self, check: Check, recorded: Recorded | None) -> None:
        self.entries: dict[int, Known] = {}
        for index, entry in enumerate(check.settings.known):
            if _covers_check(entry, check, recorded):
                self.entries[index] = entry
        self._dtype = check.dtype
        self._matched: dict[int, bool] = {}

    def ran(self, where: Where, output: OutputKey) -> None:
        for index, entry in self.entries.items():
            if entry.intermittent or (entry.kind == ("resume",) and where.scenario != RESUME):
                continue
            if index not in self._matched and _covers_sample(entry, where, output, self._dtype):
                self._matched[index] = False

    def accepting(self, fault: Fault, where: Where) -> int | None:
        """The first entry that accepts the fault. Only an entry that names the kind accepts an exception."""
        ratio = math.inf if fault.ratio is None else fault.ratio
        accepting = []
        for index, entry in self.entries.items():
            covers_kind = fault.kind in entry.kind if entry.kind else fault.kind != "exception"
            if covers_kind and _covers_sample(entry, where, fault.output, self._dtype):
                # An entry whose fault has outgrown `max_ratio` is not stale.
                self._matched[index] = True
                if ratio <= (entry.max_ratio or math.inf):
                    accepting.append(index)
        return min(accepting, default=None)

    def uses(self) -> list[KnownUse]:
        matches = sorted(self._matched.items())
        return [KnownUse(entry=index, reason=self.entries[index].reason, matched=found) for index, found in matches]


def _covers_check(entry: Known, check: Check, recorded: Recorded | None) -> bool:
    narrowings = [(entry.variant, check.variant), (entry.comparison, check.comparison)]
    if not all(allowed is None or actual in allowed for allowed, actual in narrowings):
        return False
    here = Environment(torch=str(torch.__version__), cpu_capability=cpu_capability())
    if _covers_side(entry, check.device, check.backend, recorded.environment if recorded else here):
        return True
    # A fault on either side of a comparison makes the two differ.
    return check.compares_devices and _covers_side(entry, "cpu", on_this_machine(check, recorded).backend, here)


def _covers_side(entry: Known, device: str, backend: str, environment: Environment) -> bool:
    narrowings = [
        (entry.backend, backend),
        (entry.device and [device_type(name) for name in entry.device], device_type(device)),
        (entry.cpu_capability, environment.cpu_capability.lower()),
    ]
    in_range = entry.torch is None or Version(environment.torch).base_version in SpecifierSet(entry.torch)
    return in_range and all(allowed is None or actual in allowed for allowed, actual in narrowings)


def _covers_sample(entry: Known, where: Where, output: OutputKey | None, dtype: str) -> bool:
    # In a mixed group, an entry for a parameter's own dtype covers it too.
    if entry.dtype is not None and dtype not in entry.dtype and where.other_dtype not in entry.dtype:
        return False
    if entry.output is not None and (output is None or not any(map(output.is_named_by, entry.output))):
        return False
    if entry.values is not None and where.values not in entry.values:
        return False
    if entry.layout is not None and (where.layout or CONTIGUOUS) not in entry.layout:
        return False
    try:
        return grid.holds(entry.where, where.coordinates | where.coordinates.get("sizes", {}))
    except ExpressionError:
        # An example, or another row of the sweep, lacks a name that the condition needs.
        return False
