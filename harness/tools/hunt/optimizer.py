"""An optimizer's hunt: the shape, values and layout of one parameter, through each of the scenarios."""

import math
from dataclasses import dataclass, replace
from typing import Any

from hypothesis import strategies as st

from ...checks.optimizer.check import OptimizerCheck
from ...inputs import search
from ...inputs.scenarios import Scenarios
from ...plan.check import CaseCheck
from ...results.result import Result
from ...spec import grid
from ...spec.layouts import LAYOUTS, layout_of
from ...spec.parts import Group
from .candidate import Hunt

_SHORT_PARAMETER, _LONG_PARAMETER = 2**10, 70001
_SUITES = ("normal", "wide", "positive", "tiny", "zeros", "constant")
_MOST_STEPS = 8


@dataclass(frozen=True)
class Run:
    names: dict[str, Any]
    shape: tuple[int, ...]
    suite: str
    layout: str
    steps: int
    scenario: int  # counted round those that there are

    @property
    def elements(self) -> int:
        return math.prod(self.shape) * self.steps

    def keys(self, check: CaseCheck) -> dict[str, Any]:
        """Of a case that has this run among its scenarios. It keeps the first group's hyper-parameters."""
        hyper = check.case.params[0].args if check.case.params else {}
        params = [{"params": [list(self.shape)], **hyper}] if hyper else [list(self.shape)]
        sweep = [self.names] if self.names else None
        return {"params": params, "sweep": sweep, "values": self.suite, "layouts": self.layout, "steps": self.steps}


@st.composite
def runs(pick: st.DrawFn, check: CaseCheck, is_long: bool) -> Run:
    case = check.case
    names = dict(pick(st.sampled_from(list(grid.points(case, ())))).names)
    # An optimizer may be meant only for the ranks that its case has.
    ranks = sorted({len(grid.shape_of(shape, names)) for group in case.params for shape in group.params}) or [1, 2, 4]
    shape, room = [], _LONG_PARAMETER if is_long else _SHORT_PARAMETER
    for _ in range(pick(st.sampled_from(ranks))):
        shape.append(pick(search.sizes(1, max(room, 1))))
        room //= shape[-1]
    offered = [name for name in case.layouts or LAYOUTS if name != "expanded" and layout_of(name, shape)]
    layout = pick(st.sampled_from(["contiguous", *offered]))
    suite, steps = pick(st.sampled_from(case.values or _SUITES)), pick(st.integers(1, _MOST_STEPS))
    return Run(names, tuple(shape), suite, layout, steps, pick(st.integers(0, 15)))


class OptimizerHunt(Hunt):
    def run(self, run: Run) -> Result | None:
        case, protocol = self.check.case, self._context.protocol
        group = Group.model_construct(params=(run.shape,), args=case.params[0].args if case.params else {})
        pinned = {"params": (group,), "values": (run.suite,), "layouts": (run.layout,), "steps": run.steps}
        check = replace(self.check, settings=case.model_copy(update=pinned))
        scenarios = Scenarios(check, grid.Point(run.names), protocol.layouts)
        every = [*scenarios.main(), *scenarios.special(protocol.scenarios)]
        scenario = every[run.scenario % len(every)]
        self.mark(run)
        return self._judged(check, lambda context: OptimizerCheck(context, check).run_scenario(scenario), lambda: True)
