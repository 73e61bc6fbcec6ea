"""One output's figures, gathered over the samples of a check."""

from dataclasses import dataclass, field

import numpy as np

from ..inputs.sample import Where
from ..oracle import measures
from ..oracle.formats import Mask
from ..oracle.records import Verdict
from ..results import GRADES, Control, OutputSummary, Sides
from .plots import Plots
from .pooled import Pools

CONCLUSIVE_SHARE = 0.05


@dataclass
class Summary:
    name: str
    dtype: str = ""
    grade: str = "exact"
    failed: bool = False
    elements: int = 0
    unverified: int = 0
    ratios: dict[str, float] = field(default_factory=dict)  # the worst ratio against each bound that was used
    worst: dict[str, float] = field(default_factory=dict)
    telling: dict[bool, bool] = field(default_factory=dict)  # by whether the sample is ordinary
    biases: list[measures.Bias] = field(default_factory=list)
    plots: Plots = field(default_factory=Plots)
    pools: Pools = field(default_factory=Pools)

    def add(self, verdict: Verdict, where: Where, telling: Mask | None = None) -> None:
        """`telling` narrows the verified elements to those that would expose a wrong answer."""
        self.dtype = self.dtype or verdict.dtype
        self.grade = max(self.grade, verdict.grade, key=GRADES.index)
        self.failed = self.failed or bool(verdict.misses)
        self.ratios[verdict.level] = max(self.ratios.get(verdict.level, 0.0), verdict.ratio)
        found = verdict.distances
        self.raise_to(max_abs=found.max_abs, max_rel=found.max_rel, max_ulp=found.max_ulp)
        self.plots.add(verdict, where)
        self.pools.add(verdict, where)
        # A sample that is plainly wrong says nothing of how it was rounded.
        if verdict.bias is not None and not verdict.misses:
            self.biases.append(verdict.bias)
        if size := verdict.verified.size:
            self.elements += size
            self.unverified += size - int(np.count_nonzero(verdict.verified))
            share = np.count_nonzero(verdict.verified if telling is None else verdict.verified & telling) / size
            self.telling[where.ordinary] = self.telling.get(where.ordinary, False) or bool(share >= CONCLUSIVE_SHARE)

    def raise_to(self, **figures: float) -> None:
        for name, value in figures.items():
            self.worst[name] = max(self.worst.get(name, 0.0), value)

    @property
    def conclusive(self) -> bool:
        """An output that never had an element has nothing to be wrong but its shape, and that was checked."""
        return self.failed or self.telling.get(True, self.telling.get(False, True))

    def record(self) -> OutputSummary:
        worst = self.worst
        # Against the widest bound that any sample needed; the other samples are well inside that one.
        widest = max(self.ratios, key=(*GRADES, "explicit").index, default=None)
        control = sides = None
        if "control_ratio" in worst:
            control = Control(**{key: worst[f"control_{key}"] for key in Control.model_fields})
        if "device" in worst:
            device, cpu = worst["device"], worst["cpu"]
            sides = Sides(
                device=device, cpu=cpu, nearer="equal" if device == cpu else "cpu" if cpu < device else "device"
            )
        return OutputSummary(
            name=self.name,
            dtype=self.dtype,
            ratio=self.ratios[widest] if widest else 0.0,
            grade=self.grade,
            max_ulp=worst.get("max_ulp", 0.0),
            max_abs=worst.get("max_abs", 0.0),
            max_rel=worst.get("max_rel", 0.0),
            bias_ulp=measures.biases(self.biases)[0].mean if self.biases else None,
            unverified=self.unverified / self.elements if self.elements else 0.0,
            conclusive=self.conclusive,
            **self.plots.fields(),
            control=control,
            sides=sides,
            nondeterminism=worst.get("nondeterminism"),
        )
