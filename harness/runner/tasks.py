"""The things that can be done with a check. Each imports its code where it runs, since that code needs torch."""

import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ..plan.check import CaseCheck
from ..plan.execution import Actor, Execution, Recorded, Stage
from ..results.result import Result
from ..spec.case import OpInfoCase, display_path, source_file
from ..spec.option_text import spelled
from ..spec.options import RUNNING, Options
from ..spec.vocabulary import DEFAULT_DEVICES, DEFAULT_DTYPES
from ..tools.records import Find, Mutant

if TYPE_CHECKING:
    from ..checks.op.cache import ReferenceCache

# What a kind of task brings back beside its result.
Extra = TypeVar("Extra")


@dataclass(frozen=True)
class Task(ABC, Generic[Extra]):
    check: CaseCheck

    @abstractmethod
    def perform(self, how: Execution, cache: "ReferenceCache") -> tuple[Result, Extra | None]:
        """Does it in this process."""


@dataclass(frozen=True)
class RunTask(Task[None]):
    def perform(self, how: Execution, cache: "ReferenceCache") -> tuple[Result, None]:
        from ..checks.cases import run_case

        return run_case(self.check, how, cache), None


@dataclass(frozen=True)
class RecordTask(RunTask):
    log: Path  # where its call log goes

    def perform(self, how: Execution, cache: "ReferenceCache") -> tuple[Result, None]:
        return super().perform(replace(how, record_to=self.log), cache)


@dataclass(frozen=True)
class VerifyTask(RunTask):
    recorded: Recorded

    def perform(self, how: Execution, cache: "ReferenceCache") -> tuple[Result, None]:
        return super().perform(replace(how, recorded=self.recorded), cache)


@dataclass(frozen=True)
class ReadinessTask(Task[None]):
    """Its result is `skipped` if the check lacks a device, a module or a backend."""

    def perform(self, how: Execution, cache: "ReferenceCache") -> tuple[Result, None]:
        from ..checks.cases import readiness

        return readiness(self.check, how), None


@dataclass(frozen=True)
class ReplayTask(Task[None]):
    folder: Path  # of a saved failure, whose inputs take the place of the case's

    def perform(self, how: Execution, cache: "ReferenceCache") -> tuple[Result, None]:
        from ..tools.repro.stored import rerun

        return rerun(self.check, how, self.folder), None


@dataclass(frozen=True)
class HuntTask(Task[Find]):
    seconds: float
    trail: Path | None = None  # where each candidate is written before it runs

    def perform(self, how: Execution, cache: "ReferenceCache") -> tuple[Result, Find | None]:
        from ..tools.hunt import hunt

        return hunt(self.check, how, self.seconds, self.trail)


@dataclass(frozen=True)
class ShrinkCrashTask(Task[Find]):
    """Tries candidates that are simpler than the trail's. After a crash, the trail holds the one that caused it."""

    seconds: float
    trail: Path

    def perform(self, how: Execution, cache: "ReferenceCache") -> tuple[Result, Find | None]:
        from ..tools.hunt import shrink_crash

        return shrink_crash(self.check, how, self.seconds, self.trail)


@dataclass(frozen=True)
class RepeatCrashTask(Task[None]):
    trail: Path

    def perform(self, how: Execution, cache: "ReferenceCache") -> tuple[Result, None]:
        from ..tools.hunt import repeat_crash

        return repeat_crash(self.check, how, self.trail), None


@dataclass(frozen=True)
class MutateTask(Task[bool]):
    """It also tells whether the planted fault changed any value."""

    mutant: Mutant

    def perform(self, how: Execution, cache: "ReferenceCache") -> tuple[Result, bool]:
        from ..tools.mutate import run_mutant

        return run_mutant(self.check, how, self.mutant, cache)


@dataclass(frozen=True)
class SaveTask(Task[dict[str, bytes]]):
    """Makes the files of a saved failure, by name. It writes none, since a worker may have another disk."""

    result: Result
    target: Path  # where they will lie
    options: Options

    def perform(self, how: Execution, cache: "ReferenceCache") -> tuple[Result, dict[str, bytes]]:
        from ..tools.repro.capture import try_capture

        # From here on the timeout applies, since the user's code may hang again.
        how.tell(Stage(Actor.DRAWING))
        return self.result, try_capture(self.check, self.result, self.target, self.options)


def command_for(task: Task[Any], options: Options) -> str:
    """The command line that runs a check again. Empty for a case that has no file."""
    check, file = task.check, source_file(task.check.case)
    if file is None and not isinstance(check.case, OpInfoCase):
        return ""
    source = "--opinfo" if file is None else display_path(file)
    if isinstance(task, VerifyTask):
        words = ["verify", display_path(task.recorded.log.parent), source, "-k", check.id]
    else:
        words = ["run", source, "-k", check.id]
        if check.backend != check.stated_backend:
            words += ["--backend", check.backend]
        if check.dtype not in (check.case.dtypes or DEFAULT_DTYPES):
            words += ["--dtype", check.dtype]
        if check.device not in (check.case.devices or DEFAULT_DEVICES):
            words += ["--device", check.device]
        words += spelled(Options(depth=check.depth, seed=check.seed), ("depth", "seed"))
    return shlex.join(["harness", *words, *spelled(options, RUNNING)])
