"""What only explains an output's verdicts, gathered over the samples of a check. No status depends on it."""

from typing import Any

from ...inputs.sample import Where
from ...results.records import Control, Sides
from ...verdict.sqnr import Powers
from .faults import Judgement
from .maps import Maps
from .plots import Plots


class Explanation:
    def __init__(self) -> None:
        self._waiting: list[tuple[Judgement, Where]] = []
        self._max_abs = self._max_rel = self._max_ulp = 0.0
        self._control: Control | None = None
        self._fails_in_fp32 = False
        self._sides: Sides | None = None
        self._plots, self._powers = Plots(), Powers()
        self._maps = Maps()

    def add(self, judgement: Judgement, where: Where) -> None:
        """Its tensors are kept until `catch_up`."""
        self._waiting.append((judgement, where))

    def catch_up(self) -> None:
        while self._waiting:
            self._work_out(*self._waiting[0])
            del self._waiting[0]

    def fails_in_fp32(self) -> bool:
        self.catch_up()
        return self._fails_in_fp32

    def _work_out(self, judgement: Judgement, where: Where) -> None:
        distances = judgement.verdict.distances
        self._max_abs = max(self._max_abs, distances.max_abs)
        self._max_rel = max(self._max_rel, distances.max_rel)
        self._max_ulp = max(self._max_ulp, distances.max_ulp)
        if judgement.control is not None:
            own, worst = judgement.control(), self._control
            self._fails_in_fp32 |= own.ratio > 1 and judgement.control_tells
            if worst is not None:
                own = Control(**{name: max(value, getattr(own, name)) for name, value in vars(worst).items()})
            self._control = own
        if judgement.sides is not None:
            self._add_sides(judgement.sides)
        if judgement.powers is not None:
            self._powers = self._powers.plus(judgement.powers())
        self._plots.add(judgement.verdict, where)
        self._maps.add(judgement, where)

    def _add_sides(self, sides: Sides) -> None:
        worst = self._sides or Sides()
        device, cpu = max(worst.device, sides.device), max(worst.cpu, sides.cpu)
        nearer = "cpu" if cpu < device else "device"
        self._sides = Sides(device=device, cpu=cpu, nearer="equal" if device == cpu else nearer)

    def fields(self) -> dict[str, Any]:
        """Of an `OutputSummary`."""
        self.catch_up()
        distances = {"max_abs": self._max_abs, "max_rel": self._max_rel, "max_ulp": self._max_ulp}
        if (decibels := self._powers.decibels()) is not None:
            distances["sqnr"], distances["best_sqnr"] = decibels
        others = {"control": self._control, "sides": self._sides, "error_map": self._maps.chosen}
        return distances | self._plots.fields() | others
