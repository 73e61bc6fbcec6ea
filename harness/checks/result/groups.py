"""A check's faults, with those that are alike made into one failure that says what they have in common."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from ...inputs.sample import MAIN_SCENARIO, Where
from ...plan.check import OutputKey
from ...results.records import Failure
from ...spec.layouts import CONTIGUOUS
from ...spec.parts import Known
from ...verdict.misses import Symptoms
from .faults import Fault

# The later tensors of a long list share one name.
_NAMED_ITEMS = 16

_SIGNS = {1: "always too large in magnitude", -1: "always too small in magnitude"}
# A loop's remainder is shorter than its widest vector.
_LONGEST_TAIL = 64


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
    ratio: float | None = None  # the largest
    samples: set[int] = field(default_factory=set)
    places: list[Where] = field(default_factory=list)
    symptoms: list[Symptoms] = field(default_factory=list)


class FaultGroups:
    def __init__(self, known: Mapping[int, Known]) -> None:
        self._known = known
        self._groups: dict[tuple[OutputKey | None, str, str | None, int | None], _Group] = {}

    def add(self, fault: Fault, where: Where, sample: int, entry: int | None) -> bool:
        """Says whether it is the first of its group. `entry` is the `known` entry that accepts it."""
        output = fault.output and folded(fault.output)
        group = self._groups.setdefault((output, fault.kind, fault.probe, entry), _Group(fault, where))
        group.ratio = max(filter(None, (fault.ratio, group.ratio)), default=fault.ratio)
        if fault.size > group.worst.size:
            group.worst, group.worst_at = fault, where
        group.samples.add(sample)
        group.places.append(where)
        group.symptoms.append(fault.symptoms)
        return len(group.places) == 1

    def kinds(self) -> set[str]:
        return {group.worst.kind for group in self._groups.values()}

    @property
    def has_unaccepted(self) -> bool:
        return any(entry is None for *_, entry in self._groups)

    def places(self) -> list[Where]:
        return [where for group in self._groups.values() for where in group.places]

    def failures(self, ran: Sequence[Where]) -> list[Failure]:
        """The worst first, and the accepted ones last."""
        failures = []
        for (*_, entry), group in self._groups.items():
            fault, known = group.worst, None if entry is None else self._known[entry]
            # A probe runs on so few samples that what they have in common says nothing.
            has_no_pattern = fault.kind == "bias" or fault.pooled or fault.probe
            failure = Failure(
                **{name: getattr(fault, name) for name in _SHARED_FIELDS},
                output=None if fault.output is None else str(fault.output),
                sample=group.worst_at.coordinates,
                ratio=group.ratio,
                samples=len(group.samples),
                pattern=_slice(fault.symptoms) if has_no_pattern else pattern(group.places, ran, group.symptoms),
                known=None if known is None else known.reason,
                link=None if known is None else known.link,
            )
            failures.append(failure)
        return sorted(failures, key=_rank)


def _rank(failure: Failure) -> tuple[bool, bool, bool, float]:
    """A fault of a dropout's mask is the cause of those in its values. To read padding may be no fault at all."""
    size = 1e308 if failure.ratio is None else failure.ratio
    return bool(failure.known), failure.probe == "unused_elements", failure.kind != "mask", -size


_SHARED_FIELDS = ("kind", "detail", "index", "got", "want", "allowed", "control", "pooled", "probe", "setup")


def pattern(failing: Sequence[Where], ran: Sequence[Where], symptoms: Sequence[Symptoms]) -> str:
    """A statement that holds for every failing sample, and not for every sample that ran."""
    failing = [where for where in failing if where.example is None]
    ran = [where for where in ran if where.example is None]
    if not failing:
        return ""
    conditions = [*_by_size(failing, ran), *_by_kind(failing, ran)]
    scope = " and ".join(filter(None, conditions)).replace("and where ", "and ").replace("and with ", "and ")
    return "; ".join(filter(None, (scope and f"fails only {scope}", _tail(symptoms), _manner(symptoms))))


def _by_size(failing: Sequence[Where], ran: Sequence[Where]) -> list[str]:
    # A size that never ran in a failing layout, or with failing values, has not been cleared.
    layouts, suites = {where.layout for where in failing}, {(where.values, where.edge) for where in failing}
    alike = [where for where in ran if where.layout in layouts and (where.values, where.edge) in suites]
    free = {name for where in ran for name in where.free}
    found, pinned = [], []
    for name in dict.fromkeys(name for where in ran for name in where.sizes or ()):
        bad, every = [where.size(name) for where in failing], [where.size(name) for where in alike]
        if name in free:
            found.append(_threshold(name, bad, every))
        else:
            pinned.append(_subset(f"where {name} is", bad, every))
    # The names in a row of the sweep go together, so one of them says it all.
    return [*found, min(filter(None, pinned), key=len, default="")]


def _by_kind(failing: Sequence[Where], ran: Sequence[Where]) -> list[str]:
    found = []
    is_special = all(where.scenario not in (None, MAIN_SCENARIO) for where in failing)
    # Nor have values that never ran at a failing size.
    sizes_that_fail = {repr(where.sizes) for where in failing}
    alike = [where for where in ran if repr(where.sizes) in sizes_that_fail]
    if all(where.edge for where in failing):
        edges = _subset("for", [where.edge for where in failing], [where.edge for where in alike])
        return [edges or "in edge cases"]
    for name in ("scenario" if is_special else "values", "layout"):
        bad, every = [getattr(where, name) for where in failing], [getattr(where, name) for where in alike]
        if CONTIGUOUS not in bad:
            found.append(_subset(f"with {name}", bad, every))
    if all(where.other_dtype for where in failing):
        found.append(f"in the group's {failing[0].other_dtype} parameter")
    if all(where.parameter for where in failing) and not is_special:
        bad_sizes, sizes = _parameter_sizes(failing), _parameter_sizes(ran)
        if min(sizes) < min(bad_sizes) and bad_sizes == {size for size in sizes if size >= min(bad_sizes)}:
            found.append(f"where numel >= {min(bad_sizes)}")
        if all(where.amplified for where in failing):
            found.append("with amplified hyper-parameters")
    return found


def _parameter_sizes(places: Sequence[Where]) -> set[int]:
    return {math.prod(where.parameter.shape) for where in places if where.parameter}


def _slice(symptoms: Symptoms) -> str:
    worst = symptoms.worst_slice
    return "" if worst is None else f"that slice is at index {worst.position} of dimension {worst.dim}"


def _tail(symptoms: Sequence[Symptoms]) -> str:
    if not all(one.tails for one in symptoms):
        return ""
    for position, phrase in enumerate(("of each row", "in all")):
        tails = [one.tails[position] for one in symptoms]
        longest = max(tail for tail, _ in tails)
        # In a short tensor, or in a single sample, an element may lie at the end by chance.
        evidence = math.prod(length / tail for tail, length in tails if length >= 2 * longest)
        if longest < _LONGEST_TAIL and evidence >= 30:
            return f"only in the tail: the last {f'{longest} elements' if longest > 1 else 'element'} {phrase}"
    return ""


def _manner(symptoms: Sequence[Symptoms]) -> str:
    if all(one.overflow for one in symptoms):
        return "overflow: it is infinite where the reference is finite"
    factors = [one.factor for one in symptoms if one.factor is not None]
    if len(factors) == len(symptoms) and sum(one.elements for one in symptoms) >= 4:
        factor = median(factors)
        if max(factors) - min(factors) <= 0.5 * min(abs(factor - 1), 0.1 * abs(factor)) or not any(factors):
            digits = max(3, 2 - math.floor(math.log10(abs(factor - 1)))) if factor != 1 else 3
            return f"a constant factor: {factor:.{digits}g} times the reference" if factor else "always zero"
    signs = {one.sign for one in symptoms} if sum(one.elements for one in symptoms) >= 4 else set()
    return _SIGNS.get(signs.pop(), "") if len(signs) == 1 else ""


def _threshold(name: str, bad: list[Any], every: list[Any]) -> str:
    if None in bad:
        return ""
    # Most samples hold a size at its short value, and a threshold there would say nothing.
    usual = Counter(size for size in every if size is not None).most_common(1)[0][0]
    if min(bad) > usual:
        # Two longer sizes that pass point to the kernel for one band of sizes.
        if len({size for size in every if size is not None and size > max(bad)}) >= 2:
            is_one = min(bad) == max(bad)
            return f"where {name} is {min(bad)}" if is_one else f"where {min(bad)} <= {name} <= {max(bad)}"
        return f"where {name} >= {min(bad)}"
    if max(bad) < usual:
        return f"where {name} <= {max(bad)}"
    # Whole vectors pass, while shorter and longer sizes fail.
    passing = {size for size in every if size is not None and usual < size < max(bad)} - set(bad)
    is_remainder = passing and not any(size % 8 for size in passing) and all(size % 8 for size in bad)
    # An error that grows with the length may touch the usual size now and then. A wrong remainder fails there as often.
    shares = [bad.count(size) / every.count(size) for size in (usual, max(bad))]
    is_remainder = is_remainder and shares[0] >= shares[1] / 4
    return f"where {name} is not a multiple of {math.gcd(*passing)}" if is_remainder else ""


def _subset(phrase: str, bad: list[Any], every: list[Any]) -> str:
    failing = list(dict.fromkeys(map(str, bad)))
    is_telling = None not in bad and len(failing) <= min(3, len({str(v) for v in every if v is not None}) / 2)
    return f"{phrase} {' or '.join(failing)}" if is_telling else ""
