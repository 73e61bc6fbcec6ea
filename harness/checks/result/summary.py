"""One output's figures and mean errors, gathered over the samples of a check."""

import math
import statistics
from dataclasses import replace
from typing import NamedTuple

from ...inputs.sample import GIVEN, Where
from ...oracle.roundoff import UNVERIFIED_ABOVE
from ...plan.check import OutputKey
from ...results.records import GRADES, OutputSummary
from ...verdict import means
from ...verdict.means import MEAN_SHARE_LIMIT
from ...verdict.records import Verdict
from .explanation import Explanation
from .faults import Fault, Judgement
from .resolutions import Resolutions

# The two means: with the sign of the error in fp32, and without it in 16 bits.
LEAN, SCATTER = "lean", "scatter"
_LEAST_SAMPLES = {LEAN: 1, SCATTER: 3}
_LEAST_LEANING, _LEAST_POOLED, _LONG = 16, 24, 64
_DETAILS = {
    LEAN: "{name} is on average {mean:.2f} of its tolerance too {size} in magnitude, on {values} values (the limit "
    "is {limit}): a constant, or an approximation, has too few digits for fp32",
    SCATTER: "{name} is on average {mean:.2f} of its tolerance off, at this length (the limit is {limit}): partial "
    "sums are rounded to 16 bits again and again",
}

CONCLUSIVE_SHARE = 0.05


class SampleMean(NamedTuple):
    mean: float  # as a share of the bound
    where: Where
    elements: int


class Pools:
    """Finds errors that stay inside the bound, element by element, and are too large on average."""

    def __init__(self, kind: str | None) -> None:
        self._kind = kind
        self._pools: dict[object, list[SampleMean]] = {}

    def add(self, verdict: Verdict, where: Where) -> None:
        # Equal values err alike, so their mean is no smaller than their worst. A user's own may be equal.
        if where.values in ("constant", GIVEN, None) or where.layout == "expanded" or where.edge:
            return
        if self._kind == LEAN:
            shares = verdict.shares if verdict.level == "fp32" else None
            if shares is not None and shares.signed is not None and shares.elements >= _LEAST_LEANING:
                self._pools.setdefault(where.values, []).append(SampleMean(shares.signed, where, shares.elements))
        elif self._kind == SCATTER:
            length = where.size(where.focus) if where.focus else 0
            # A long sum has few results, and each may stay inside by luck.
            is_long = verdict.dtype in ("fp16", "bf16") and length >= max(_LONG, verdict.elements + 1)
            if is_long and (shares := verdict.shares) is not None:
                mean = shares.unsigned if verdict.level == "low" else 0.0
                self._pools.setdefault((where.focus, length), []).append(SampleMean(mean, where, shares.elements))

    def excess(self, output: OutputKey) -> tuple[Fault, Where] | None:
        """Of the pool whose mean is furthest over the limit, with the sample that shows it best."""
        if (kind := self._kind) is None:
            return None
        found = []
        for pool in self._pools.values():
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


class Summary:
    def __init__(self, key: OutputKey, pooled: str | None = None) -> None:
        """`pooled` is the mean that it is judged by, if any."""
        self.key = key
        self.grade = "exact"
        self.failed = False
        self.underflows = False  # on some sample
        self.elements = 0
        self.ratios: dict[str, float] = {}  # the worst ratio against each bound that was used
        self._dtype = ""
        self._unverified = 0
        self._nondeterminism: float | None = None
        self._telling: dict[bool, bool] = {}  # by whether the sample is ordinary
        self._biases: list[means.Bias] = []
        self._unmeasured: list[Verdict] = []  # for their bias
        self._pools, self._explanation = Pools(pooled), Explanation()
        self.resolutions = Resolutions()

    def add(self, judgement: Judgement, where: Where) -> None:
        """What does not decide the status waits for `explain`."""
        verdict = judgement.verdict
        self._dtype = self._dtype or verdict.dtype
        self.grade = max(self.grade, verdict.grade, key=GRADES.index)
        self.failed = self.failed or bool(verdict.misses)
        self.underflows = self.underflows or judgement.underflows
        self.ratios[verdict.level] = max(self.ratios.get(verdict.level, 0.0), verdict.ratio)
        self._pools.add(verdict, where)
        self._explanation.add(judgement, where)
        # A sample that is plainly wrong says nothing of how it was rounded.
        if not verdict.misses:
            self._unmeasured.append(verdict)
        self.resolutions.add(where, verdict, judgement.resolution)
        if verdict.elements:
            self.elements += verdict.elements
            self._unverified += verdict.elements - verdict.verified
            self._telling[where.ordinary] = self._telling.get(where.ordinary) or self._is_telling(judgement)
        if judgement.resolution is not None and not judgement.replays:
            self.resolutions.catch_up()

    def _is_telling(self, judgement: Judgement) -> bool:
        """Whether a wrong output would have failed on the sample that was just added."""
        if judgement.underflows:
            return False
        verdict = judgement.verdict
        telling = verdict.verified if judgement.telling is None else judgement.telling
        if telling / verdict.elements >= CONCLUSIVE_SHARE or judgement.is_surely_zero:
            return True
        if verdict.evidence is None or judgement.resolution is None:
            return False
        if verdict.evidence.is_shaky and verdict.evidence.coarsest_resolution <= UNVERIFIED_ABOVE:
            # The figure itself takes the whole ensemble, and can wait until it is read.
            return True
        return (self.resolutions.catch_up() or math.inf) <= UNVERIFIED_ABOVE

    def explain(self) -> None:
        """Afterwards it keeps no tensors."""
        self._explanation.catch_up()
        self.resolutions.catch_up()
        self._measured_biases()

    def _measured_biases(self) -> list[means.Bias]:
        self._biases += [verdict.bias for verdict in self._unmeasured if verdict.bias is not None]
        self._unmeasured = []
        return self._biases

    def mark_outside(self) -> None:
        self.failed, self.grade = True, "outside"

    def varies(self, difference: float) -> None:
        self._nondeterminism = max(self._nondeterminism or 0.0, difference)

    def judge_bias(self, *, stochastic: bool) -> list[Fault]:
        # What is correctly rounded leans only as its reference does, and the limit allows for that.
        if self.grade == "exact" and not stochastic:
            return []
        # An output that misses every bound leans too, and not by its rounding.
        faults, is_wrong_anyway = [], self.grade == "outside"
        for bias in means.biases(self._measured_biases(), stochastic=stochastic, gradient=self.key.is_gradient):
            if abs(bias.mean) > bias.limit:
                self.failed = True
                detail = f"{self.key} is biased by {bias.mean:+.2f} ulp on average (the limit is {bias.limit:.2f})"
                # A cast that is written with bit masks truncates in fp32 too.
                blames_formula = not stochastic and bias.cause != means.TRUNCATES and self._explanation.fails_in_fp32()
                detail = detail if is_wrong_anyway or blames_formula else f"{detail}: {bias.cause}"
                fault = Fault("bias", self.key, detail, ratio=abs(bias.mean) / bias.limit)
                faults.append(replace(fault, control="fails") if blames_formula else fault)
        return faults

    def judge_pools(self) -> tuple[Fault, Where] | None:
        excess = None if self.failed else self._pools.excess(self.key)
        if excess is not None:
            self.mark_outside()
        return excess

    @property
    def misses_a_bound(self) -> bool:
        return any(ratio > 1 for level, ratio in self.ratios.items() if level != "explicit")

    @property
    def conclusive(self) -> bool:
        """An output that never had an element has nothing to be wrong but its shape, and that was checked."""
        return self.failed or self._telling.get(True, self._telling.get(False, True))

    def record(self) -> OutputSummary:
        # Against the widest bound that any sample needed; the other samples are well inside that one.
        widest = max(self.ratios, key=(*GRADES, "explicit").index, default=None)
        biases = self._measured_biases()
        return OutputSummary(
            name=str(self.key),
            dtype=self._dtype,
            ratio=self.ratios[widest] if widest else 0.0,
            held_to=widest,
            grade=self.grade,
            bias_ulp=means.biases(biases)[0].mean if biases else None,
            unverified=self._unverified / self.elements if self.elements else 0.0,
            conclusive=self.conclusive,
            resolution=self.resolutions.finest(),
            nondeterminism=self._nondeterminism,
            **self._explanation.fields(),
        )
