"""One attempt of a hunt. It is judged exactly as the case that pins it will be."""

import contextlib
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ...checks.common.execute import Context
from ...checks.op.case import OpCaseCheck, work_at
from ...checks.result.builder import ResultBuilder
from ...checks.result.faults import StageError
from ...inputs.schedule import Schedule
from ...inputs.work import Work
from ...numerics.formats import widened
from ...plan.check import CaseCheck
from ...plan.execution import Actor, Execution
from ...results.result import Result
from ...spec import grid
from ...spec.fields import listed


@dataclass(frozen=True)
class Candidate:
    names: Mapping[str, Any]
    values: Mapping[str, Tensor | list[Tensor]]
    layouts: Mapping[str, str]
    suite: str = "normal"  # it decides the upstream gradients, and whether there are any

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for value in self.values.values() for tensor in listed(value))


class Hunt:
    """Judges one candidate after another, each with a result of its own. The file `trail` outlives a crash."""

    def __init__(self, context: Context, check: CaseCheck, trail: Path | None = None) -> None:
        self.check, self._trail = check, trail
        self._context = replace(context, how=Execution(control=False))
        self.count, self.worst = 0, 0.0

    def mark(self, candidate: object) -> None:
        if self._trail is None:
            return
        try:
            self._trail.write_bytes(pickle.dumps((self.count + 1, candidate)))
        except OSError:
            # A crash is then reported as it is.
            with contextlib.suppress(OSError):
                self._trail.unlink()

    def resume(self) -> Any:
        """The candidate that was marked last, in this process or in one that crashed."""
        assert self._trail is not None
        self.count, candidate = pickle.loads(self._trail.read_bytes())
        return candidate

    def _judged(
        self, check: CaseCheck, run: Callable[[Context], object], is_valid: Callable[[], bool]
    ) -> Result | None:
        """None for a candidate that only the reference refuses, or that is not valid."""
        builder = ResultBuilder(check, self._context.how)
        try:
            run(replace(self._context, check=check, builder=builder))
            result = builder.result()
        except StageError as error:
            if not error.actor.is_subject or not is_valid():
                return None
            result = builder.result(error)
        if result.status != "skipped":
            self.count += 1
        if result.status == "passed":
            self.worst = max([self.worst, *(output.ratio for output in result.outputs)])
        return result


class OpHunt(Hunt):
    def __init__(self, context: Context, check: CaseCheck, trail: Path | None = None) -> None:
        super().__init__(context, check, trail)
        first = OpCaseCheck(self._context, check)
        self._subject, self._reference = first.loop.subject, first.loop.reference
        self._schedule = Schedule(check, context.protocol, self._subject.module, self.work)

    def work(self, point: grid.Point) -> Work:
        return work_at(self.check.case, self._reference, self._subject.module, point)

    def run(self, candidate: Candidate) -> Result | None:
        def check_it(context: Context) -> None:
            with context.stages.running(Actor.REFERENCE):
                sample = self._schedule.pinned(candidate.names, candidate.values, candidate.layouts, candidate.suite)
            OpCaseCheck(context, self.check, self._subject).loop.run([sample])

        self.mark(candidate)
        return self._judged(self.check, check_it, lambda: self._is_valid(candidate))

    def _is_valid(self, candidate: Candidate) -> bool:
        """Inputs that the reference refuses too are outside the op's domain."""
        try:
            with self._context.stages.running(Actor.REFERENCE):
                self.outputs_of_reference(candidate)
        except StageError:
            return False
        return True

    def outputs_of_reference(self, candidate: Candidate) -> dict[str, Tensor]:
        sample = self._schedule.pinned(candidate.names, candidate.values, {}, candidate.suite)
        return self._reference(sample, {name: widened(tensor) for name, tensor in sample.tensors.items()})


def fails(result: Result | None) -> bool:
    return result is not None and result.status in ("failed", "error")
