"""Errors that stay inside the bound, element by element, and are too large on average for a correct kernel."""

import statistics
from dataclasses import dataclass
from typing import Any

from ..inputs.sample import Where
from ..oracle.measures import MEAN_SHARE_LIMIT, Shares
from ..oracle.records import Verdict

_LEAST_SAMPLES = {"lean": 1, "scatter": 3}
_LEAST_LEANING, _LEAST_POOLED, _LONG = 16, 24, 64
_DETAILS = {
    "lean": "{name} is on average {mean:.2f} of its bound too {way} in magnitude, on {values} values (the limit is "
    "{limit}): a constant, or an approximation, has too few digits for fp32",
    "scatter": "{name} is on average {mean:.2f} of its bound off, at this length (the limit is {limit}): partial sums "
    "are rounded to 16 bits again and again",
}


@dataclass(frozen=True)
class Excess:
    way: str
    mean: float
    sample: dict[str, Any]  # the one that shows it best

    def detail(self, name: str) -> str:
        facts = {"way": "large" if self.mean > 0 else "small", "values": self.sample.get("values", "these")}
        return _DETAILS[self.way].format(name=name, mean=abs(self.mean), limit=MEAN_SHARE_LIMIT, **facts)


class Pools:
    """Of one output."""

    def __init__(self) -> None:
        self._pools: dict[tuple[str, Any], list[tuple[float, Where, Shares]]] = {}

    def add(self, verdict: Verdict, where: Where) -> None:
        shares, suite = verdict.shares, where.coordinates.get("values")
        # Equal values err alike, so their mean is no smaller than their worst. A user's own may be equal.
        if shares is None or suite in ("constant", "given", None) or where.coordinates.get("layout") == "expanded":
            return
        if verdict.level == "fp32" and shares.signed is not None and shares.elements >= _LEAST_LEANING:
            self._pools.setdefault(("lean", suite), []).append((shares.signed, where, shares))
        length = where.coordinates["sizes"][where.focus] if where.focus else 0
        # A long sum has few results, and each may stay inside by luck.
        if verdict.dtype in ("fp16", "bf16") and length >= max(_LONG, verdict.allowed.size + 1):
            mean = shares.unsigned if verdict.level == "low" else 0.0
            self._pools.setdefault(("scatter", (where.focus, length)), []).append((mean, where, shares))

    def excess(self, way: str) -> Excess | None:
        """The pool whose mean is furthest over the limit."""
        found = []
        for (own, _), pool in self._pools.items():
            is_enough = (
                len(pool) >= _LEAST_SAMPLES[way] and sum(shares.elements for *_, shares in pool) >= _LEAST_POOLED
            )
            if own == way and is_enough and abs(mean := statistics.fmean(m for m, *_ in pool)) > MEAN_SHARE_LIMIT:
                found.append(Excess(way, mean, dict(max(pool, key=lambda entry: entry[0] * mean)[1].coordinates)))
        return max(found, key=lambda excess: abs(excess.mean), default=None)
