"""A check's faults, with those that are alike made into one failure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...inputs.where import Where
from ...plan.outputs import OutputKey
from ...results.records import Failure
from ...spec.parts import Known
from ...verdict.symptoms import Symptoms
from .faults import Fault
from .patterns import pattern

# The later tensors of a long list share one name.
_NAMED_ITEMS = 16


def folded(key: OutputKey) -> OutputKey:
    start, dot, last = key.path.rpartition(".")
    if last.isdecimal() and int(last) >= _NAMED_ITEMS:
        return replace(key, path=f"{start}{dot}{_NAMED_ITEMS}+")
    return key


@dataclass
class _Group:
    """The faults of one kind in one output that the same `known` entry accepts, or that none does."""

    worst: Fault
    worst_at: Where
    samples: set[int] = field(default_factory=set)
    places: list[Where] = field(default_factory=list)
    symptoms: list[Symptoms] = field(default_factory=list)


class FaultGroups:
    def __init__(self, known: Mapping[int, Known]) -> None:
        self._known = known
        self._groups: dict[tuple[OutputKey | None, str, int | None], _Group] = {}

    def add(self, fault: Fault, where: Where, sample: int, entry: int | None) -> bool:
        """Says whether it is the first of its group. `entry` is the `known` entry that accepts it."""
        output = fault.output and folded(fault.output)
        group = self._groups.setdefault((output, fault.kind, entry), _Group(fault, where))
        if (fault.ratio or 0) > (group.worst.ratio or 0):
            group.worst, group.worst_at = fault, where
        group.samples.add(sample)
        group.places.append(where)
        group.symptoms.append(fault.symptoms)
        return len(group.places) == 1

    def places(self) -> list[Where]:
        return [where for group in self._groups.values() for where in group.places]

    def failures(self, ran: Sequence[Where]) -> list[Failure]:
        """The worst first, and the accepted ones last."""
        failures = []
        for (_, _, entry), group in self._groups.items():
            fault, known = group.worst, None if entry is None else self._known[entry]
            is_mean = fault.kind == "bias" or fault.pooled
            failure = Failure(
                **{name: getattr(fault, name) for name in _SHARED_FIELDS},
                output=None if fault.output is None else str(fault.output),
                sample=group.worst_at.coordinates,
                samples=len(group.samples),
                pattern="" if is_mean else pattern(group.places, ran, group.symptoms),
                known=None if known is None else known.reason,
                link=None if known is None else known.link,
            )
            failures.append(failure)
        return sorted(failures, key=lambda one: (bool(one.known), -(1e308 if one.ratio is None else one.ratio)))


_SHARED_FIELDS = ("kind", "detail", "index", "got", "want", "allowed", "ratio", "control", "pooled")
