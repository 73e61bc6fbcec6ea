"""One attempt of a hunt. It is judged exactly as the case that pins it will be."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...inputs.schedule import Schedule
from ...results import Result
from ...spec import grid
from ...spec.fields import listed
from ..context import Context
from ..op import OpCheck
from ..op_reference import OpReference, work_at
from ..op_subject import OpSubject
from ..stages import StageError
from ..tally import Tally


@dataclass(frozen=True)
class Trial:
    names: Mapping[str, Any]
    values: Mapping[str, Tensor | list[Tensor]]
    layouts: Mapping[str, str]
    suite: str = "normal"  # it decides the upstream gradients, and whether there are any

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for value in self.values.values() for tensor in listed(value))


class Trials:
    def __init__(self, context: Context) -> None:
        self._context, self.check = replace(context, control=False), context.check
        self.count, self.worst = 0, 0.0
        with context.stages.running("subject"):
            self._subject = OpSubject(context)
            self._subject.load()
        with context.stages.running("reference"):
            self.reference = OpReference(context.check)
        self.schedule = Schedule(context.check, self._subject.module, self.work)

    def work(self, point: grid.Point) -> tuple[int, bool]:
        return work_at(self.check, self.reference, self._subject.module, point)

    def run(self, trial: Trial) -> Result | None:
        """None if these inputs are outside the op's domain, since the reference refuses them too."""
        tally = Tally(self.check)
        try:
            with self._context.stages.running("reference"):
                sample = self.schedule.pinned(trial.names, trial.values, trial.layouts, trial.suite)
            OpCheck(replace(self._context, tally=tally), self._subject).run_samples([sample])
            result = tally.result()
        except StageError as error:
            if not error.who.startswith("subject") or not self._is_valid(trial):
                return None
            result = tally.result(error)
        self.count += result.status != "skipped"
        if result.status == "passed":
            self.worst = max([self.worst, *(output.ratio for output in result.outputs)])
        return result

    def _is_valid(self, trial: Trial) -> bool:
        try:
            with self._context.stages.running("reference"):
                self.outputs_of_reference(trial)
        except StageError:
            return False
        return True

    def outputs_of_reference(self, trial: Trial) -> dict[str, Tensor]:
        sample = self.schedule.pinned(trial.names, trial.values, {}, trial.suite)
        return self.reference(
            sample, {n: t.double() if t.is_floating_point() else t for n, t in sample.tensors.items()}
        )


def fails(result: Result | None) -> bool:
    return result is not None and result.status in ("failed", "error")
