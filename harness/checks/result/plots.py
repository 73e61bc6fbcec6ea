"""The summaries from which reports draw one output's plots and tolerances, gathered over a check's samples."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ...inputs.sample import GIVEN, Where
from ...results.figures import multiple
from ...results.records import Pair
from ...verdict.records import Verdict


class _Point(NamedTuple):
    """Of two, the greater is plotted: one that fails, else one of the wider bound, else the one nearer its bound."""

    fails: bool
    is_low: bool
    share: float
    error: float
    allowed: float

    @property
    def figures(self) -> tuple[float, float]:
        """The first is the greater if, and only if, it fails."""
        error, allowed = short(self.error), short(self.allowed)
        # `allowed` takes the last rounding for half an ulp of the reference. At a power of two it is more, or less.
        return error, min(allowed, short(0.99 * error)) if self.fails else max(allowed, error)


def short(value: float) -> float:
    """To as many digits as a plot can show."""
    return float(f"{value:.3g}")


def _point(verdict: Verdict, error: float, allowed: float) -> _Point:
    """Of the worst element that fails. If none does, `error` and `allowed` are those of the nearest."""
    assert verdict.details is not None
    failing = []
    for miss in verdict.misses:
        if miss.got is not None and miss.want is not None:
            size = abs(miss.want) if math.isfinite(miss.want) else 0.0
            scale = max(size, verdict.details.limit.output.extent.rms) or 1.0
            apart = abs(miss.got - miss.want) if miss.kind == "accuracy" else math.inf
            # Two zeros of unlike sign are wrong, and no distance apart.
            figures = apart / scale or math.inf, allowed if miss.allowed is None else miss.allowed / scale
            failing.append(_Point(True, False, multiple(miss.got, miss.want, miss.allowed) or 0.0, *figures))
    passing = _Point(False, verdict.level == "low", error / allowed if allowed else 0.0, error, allowed)
    return max(failing, default=passing)


class _Typical(NamedTuple):
    """The figures from which tolerances are made. Each is the worst of its samples."""

    rtol: float
    atol: float
    allowed_rtol: float
    allowed_atol: float
    error: float
    ratio: float
    minus_peak: float


class Plots:
    def __init__(self) -> None:
        self._ulps: list[int] = []
        self._by_length: dict[str, dict[int, _Point]] = {}
        self._by_values: dict[str, _Point] = {}
        # By whether the samples are ordinary. The others count only where none is, since a length of 1 or 2 makes a
        # norm's gradient cancel, and would set the tolerance for all lengths.
        self._typical: dict[bool, _Typical] = {}

    def add(self, verdict: Verdict, where: Where) -> None:
        if (found := verdict.profile) is None:
            return
        self._ulps = [sum(counts) for counts in itertools.zip_longest(found.ulps, self._ulps, fillvalue=0)]
        point = _point(verdict, *found.nearest)
        # No error is relative to a reference that is zero throughout.
        is_drawn = point.fails or found.peak > 0
        if where.values is not None and is_drawn:
            self._by_values[where.values] = max(point, self._by_values.get(where.values, point))
        if not where.typical:
            return
        for name in where.free:
            points, length = self._by_length.setdefault(name, {}), where.size(name)
            if where.focus in (name, None) and is_drawn:
                points[length] = max(point, points.get(length, point))
        needed, minus_peak = verdict.distances, -found.peak or -math.inf
        figures = _Typical(needed.rtol, needed.atol, found.rtol, found.atol, found.error, verdict.ratio, minus_peak)
        self._typical[where.ordinary] = _Typical(*map(max, figures, self._typical.get(where.ordinary, figures)))

    def fields(self) -> dict[str, Any]:
        """Of an `OutputSummary`. An output that is exact by nature has nothing to plot."""
        found: dict[str, Any] = {"ulps": self._ulps}
        if any(point.allowed or point.fails for point in self._by_values.values()):
            found["by_values"] = {suite: point.figures for suite, point in self._by_values.items()}
            found["by_length"] = {
                name: [(length, *points[length].figures) for length in sorted(points)]
                for name, points in self._by_length.items()
                if points
            }
        if worst := self._typical.get(True) or self._typical.get(False):
            found |= {"rtol": worst.rtol, "atol": worst.atol, "error": worst.error, "typical_fails": worst.ratio > 1}
            found["allowed"] = Pair(rtol=worst.allowed_rtol, atol=worst.allowed_atol)
            found["least_peak"] = -worst.minus_peak if worst.minus_peak > -math.inf else None
        return found


def free_sizes(places: Iterable[Where]) -> dict[str, list[int]]:
    """The lengths that each free size had."""
    lengths: dict[str, set[int]] = {}
    for where in places:
        for name in where.free:
            lengths.setdefault(name, set()).add(where.size(name))
    return {name: sorted(seen) for name, seen in lengths.items()}


def describe_typical(places: Sequence[Where]) -> str:
    """The samples that the tolerances are from: `normal and positive values; B 7 to 4099, D 7 to 4099`."""
    places = [where for where in places if where.ordinary] or [where for where in places if where.typical]
    if not places:
        return ""
    suites = " and ".join(dict.fromkeys(where.values or GIVEN for where in places))
    spans = []
    for name, seen in free_sizes(places).items():
        spans.append(f"{name} {seen[0]} to {seen[-1]}" if len(seen) > 1 else f"{name} {seen[0]}")
    return "; ".join(filter(None, [f"{suites} values", ", ".join(spans)]))
