"""Errors that stay inside the bound, element by element, and are too large on average for a correct kernel."""

import statistics
from typing import NamedTuple

from ...inputs.where import GIVEN, Where
from ...plan.outputs import OutputKey
from ...verdict.means import MEAN_SHARE_LIMIT
from ...verdict.records import Verdict
from .faults import Fault

# The two means: with the sign of the error in fp32, and without it in 16 bits.
LEAN, SCATTER = "lean", "scatter"
_LEAST_SAMPLES = {LEAN: 1, SCATTER: 3}
_LEAST_LEANING, _LEAST_POOLED, _LONG = 16, 24, 64
_DETAILS = {
    LEAN: "{name} is on average {mean:.2f} of its bound too {size} in magnitude, on {values} values (the limit is "
    "{limit}): a constant, or an approximation, has too few digits for fp32",
    SCATTER: "{name} is on average {mean:.2f} of its bound off, at this length (the limit is {limit}): partial sums "
    "are rounded to 16 bits again and again",
}


class SampleMean(NamedTuple):
    mean: float  # as a share of the bound
    where: Where
    elements: int


class Pools:
    """Of one output."""

    def __init__(self) -> None:
        self._pools: dict[str, dict[object, list[SampleMean]]] = {LEAN: {}, SCATTER: {}}

    def add(self, verdict: Verdict, where: Where) -> None:
        shares = verdict.shares
        # Equal values err alike, so their mean is no smaller than their worst. A user's own may be equal.
        if shares is None or where.values in ("constant", GIVEN, None) or where.layout == "expanded":
            return
        if verdict.level == "fp32" and shares.signed is not None and shares.elements >= _LEAST_LEANING:
            self._pools[LEAN].setdefault(where.values, []).append(SampleMean(shares.signed, where, shares.elements))
        length = where.size(where.focus) if where.focus else 0
        # A long sum has few results, and each may stay inside by luck.
        if verdict.dtype in ("fp16", "bf16") and length >= max(_LONG, verdict.allowed.size + 1):
            mean = shares.unsigned if verdict.level == "low" else 0.0
            self._pools[SCATTER].setdefault((where.focus, length), []).append(SampleMean(mean, where, shares.elements))

    def excess(self, kind: str, output: OutputKey) -> tuple[Fault, Where] | None:
        """Of the pool whose mean is furthest over the limit, with the sample that shows it best."""
        found = []
        for pool in self._pools[kind].values():
            is_enough = len(pool) >= _LEAST_SAMPLES[kind] and sum(one.elements for one in pool) >= _LEAST_POOLED
            if is_enough and abs(mean := statistics.fmean(one.mean for one in pool)) > MEAN_SHARE_LIMIT:
                found.append((mean, pool))
        if not found:
            return None
        mean, pool = max(found, key=lambda pair: abs(pair[0]))
        where = max(pool, key=lambda one: one.mean * mean).where
        facts = {"size": "large" if mean > 0 else "small", "values": where.values, "limit": MEAN_SHARE_LIMIT}
        detail = _DETAILS[kind].format(name=output, mean=abs(mean), **facts)
        return Fault("accuracy", output, detail, ratio=abs(mean) / MEAN_SHARE_LIMIT, pooled=kind), where
