"""The summaries from which reports draw one output's plots and tolerances, gathered over a check's samples."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..inputs.sample import Where
from ..oracle.records import Verdict
from ..results import Pair


class _Point(NamedTuple):
    """Of two, the greater is plotted: one that fails, else one of the wider bound, else the one nearer its bound."""

    fails: bool
    is_low: bool
    share: float
    error: float
    allowed: float

    @property
    def figures(self) -> tuple[float, float]:
        return short(self.error), short(self.allowed)


def short(value: float) -> float:
    """To as many digits as a plot can show."""
    return float(f"{value:.3g}")


class Plots:
    def __init__(self) -> None:
        self._ulps: list[int] = []
        self._by_length: dict[str, dict[int, _Point]] = {}
        self._by_values: dict[str, _Point] = {}
        # By whether the samples are ordinary. The others count only where none is, since a length of 1 or 2 makes a
        # norm's gradient cancel, and would set the tolerance for all lengths.
        self._typical: dict[bool, list[float]] = {}

    def add(self, verdict: Verdict, where: Where) -> None:
        if (found := verdict.profile) is None:
            return
        self._ulps = [sum(counts) for counts in zip(found.ulps, self._ulps or [0] * len(found.ulps), strict=True)]
        error, allowed = found.nearest
        point = _Point(error > allowed, verdict.level == "low", error / allowed if allowed else 0.0, error, allowed)
        if (suite := where.coordinates.get("values")) is not None:
            self._by_values[suite] = max(point, self._by_values.get(suite, point))
        if not where.typical:
            return
        for name in where.free:
            points, length = self._by_length.setdefault(name, {}), where.coordinates["sizes"][name]
            if where.focus in (name, None):
                points[length] = max(point, points.get(length, point))
        figures = [verdict.distances.rtol, verdict.distances.atol, found.rtol, found.atol, found.error, verdict.ratio]
        figures.append(-found.peak or -math.inf)
        self._typical[where.ordinary] = list(map(max, figures, self._typical.get(where.ordinary, figures)))

    def fields(self) -> dict[str, Any]:
        """Of an `OutputSummary`. An output that is exact by nature has nothing to plot."""
        found: dict[str, Any] = {"ulps": self._ulps}
        if any(point.allowed for point in self._by_values.values()):
            found["by_values"] = {suite: point.figures for suite, point in self._by_values.items()}
            found["by_length"] = {
                name: [(length, *points[length].figures) for length in sorted(points)]
                for name, points in self._by_length.items()
            }
        if figures := self._typical.get(True) or self._typical.get(False):
            rtol, atol, allowed_rtol, allowed_atol, error, ratio, peak = figures
            found |= {"rtol": rtol, "atol": atol, "allowed": Pair(rtol=allowed_rtol, atol=allowed_atol)}
            found |= {"error": error, "typical_fails": ratio > 1, "least_peak": -peak if peak > -math.inf else None}
        return found


def describe_typical(places: Sequence[Where]) -> str:
    """The samples that the tolerances are from: `normal and positive values; B 7 to 4099, D 7 to 4099`."""
    places = [where for where in places if where.ordinary] or places
    suites = dict.fromkeys(where.coordinates.get("values", "given") for where in places)
    lengths: dict[str, set[int]] = {}
    for where in places:
        for name in where.free:
            lengths.setdefault(name, set()).add(where.coordinates["sizes"][name])
    spans = [f"{name} {min(seen)}" + f" to {max(seen)}" * (len(seen) > 1) for name, seen in lengths.items()]
    return "; ".join(filter(None, [f"{' and '.join(suites)} values", ", ".join(spans)])) if places else ""
