"""An optimizer that makes only a part of each step."""

from ...checks.common.context import Context
from ...checks.common.repeats import identical
from ...checks.optimizer.expectation import Grads
from ...checks.optimizer.setup import Setup
from ...plan.check import CaseCheck
from ...subjects.optimizer_run import OptimizerRun
from .names import OptimizerMutant

_SHARE_OF_STEP = {OptimizerMutant.NO_STEP: 0.0, OptimizerMutant.HALF_A_STEP: 0.5}


class MutantSetup(Setup):
    def __init__(self, context: Context, check: CaseCheck, mutant: OptimizerMutant) -> None:
        super().__init__(context, check)
        self._share, self.has_changed = _SHARE_OF_STEP[mutant], False

    def step(self, run: OptimizerRun, step: int, grads: Grads) -> None:
        starts = run.snapshots()
        super().step(run, step, grads)
        shortened = []
        for before, after in zip(starts, run.snapshots(), strict=True):
            start, end = before["param"], after["param"]
            param = start.double().lerp(end.double(), self._share).to(end.dtype)
            self.has_changed |= not identical(param, end)
            shortened.append({"param": param})
        run.adopt(shortened)
