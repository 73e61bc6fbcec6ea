"""Runs one task at a time, and turns whatever happens to its process into a result."""

import contextlib
import itertools
import pickle
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

from ..plan.execution import Actor, Execution, News, Spent, Stage, note_on_fallback, on_this_machine
from ..results import failures
from ..results.records import Failure
from ..results.result import Result
from ..results.run import Environment
from ..spec.case import source_file
from ..spec.fields import leaves
from ..spec.options import Options
from .child import Done, Request
from .process import PACKAGE, Child, Died
from .recordings import unjudgeable
from .tasks import Extra, SaveTask, Task, VerifyTask, command_for

if TYPE_CHECKING:
    from ..checks.op.cache import ReferenceCache

# Starting torch, a device or a backend from a cold disk is slow, and no fault of the subject.
_START_TIMEOUT = 600.0
_TRACE_LINES = 12


@dataclass(frozen=True)
class Answer(Generic[Extra]):
    result: Result
    environment: Environment = field(default_factory=Environment)
    extra: Extra | None = None
    culprit: Actor | None = None  # who was running, if the process crashed or hung
    files: dict[str, bytes] = field(default_factory=dict)  # of its saved failure


class Runner:
    """Owns one long-lived child for each instruction set, and replaces it after a crash, a timeout or a device's fault.

    `worker` is its number among those that share the machine's GPUs. `echo` shows what the subjects print. A runner
    that is given `stop` works beside others in this process, and so runs every task in a child.
    """

    def __init__(
        self, options: Options, worker: int | None = None, *, echo: bool = True, stop: threading.Event | None = None
    ) -> None:
        self._options, self._echo = options, echo
        self._isolates = options.isolate or stop is not None
        self._stop = stop or threading.Event()
        self._how = Execution(
            threads=options.threads,
            worker=worker,
            max_memory=options.max_memory,
            reference_device=options.reference_device,
        )
        self._children: dict[str | None, Child] = {}
        self._cache: ReferenceCache | None = None  # for the tasks that run in this process
        self._environment = Environment()  # the latest that it has heard of

    def close(self) -> None:
        self._cache = None
        while self._children:
            self._children.popitem()[1].close()

    def run(self, task: Task[Extra], out: Path | None = None) -> Answer[Extra]:
        """With `out`, the folder of the reports, a failure comes with the files that save it there."""
        if isinstance(task, VerifyTask) and (result := unjudgeable(task)) is not None:
            return Answer(result)
        answer = self._perform(task, self._echo, explains_later=out is None)
        result = answer.result
        if result.status != "skipped":
            result = result.model_copy(update={"replay": command_for(task, self._options)})
        if self._options.strict and result.status == "inconclusive":
            reason = f"inconclusive: {result.reason}"
            result = result.model_copy(update={"status": "failed", "kind": "inconclusive", "reason": reason})
        # Saving runs the reference, which would crash or hang again.
        if out is not None and _can_be_saved(task, result) and answer.culprit is not Actor.REFERENCE:
            folder = failures.folder_of(result.id)
            if files := self._perform(SaveTask(task.check, result, out / folder, self._options), echo=False).extra:
                return replace(answer, result=result.model_copy(update={"saved": folder}), files=files)
        return replace(answer, result=result)

    def _perform(self, task: Task[Extra], echo: bool, *, explains_later: bool = False) -> Answer[Extra]:
        if (self._isolates or _instruction_set(task)) and _can_be_sent(task):
            return self._in_child(task, self._how, echo)
        from ..checks.op.cache import ReferenceCache

        if self._cache is None:
            self._cache = ReferenceCache()
        how = replace(self._how, listener=self._note_environment, explains_later=explains_later)
        # A debugger's prompt must still be seen.
        with contextlib.nullcontext() if echo else contextlib.redirect_stdout(sys.stderr):
            result, extra = task.perform(how, self._cache)
        return Answer(result, self._environment, extra)

    def _note_environment(self, news: News) -> None:
        if isinstance(news, Environment):
            self._environment = news

    def _again(self, task: Task[Extra], how: Execution, echo: bool, note: str) -> Answer[Extra]:
        """Without what has just ended the child."""
        answer = self._in_child(task, how, echo)
        return replace(answer, result=answer.result.model_copy(update={"notes": [*answer.result.notes, note]}))

    def _in_child(self, task: Task[Extra], how: Execution, echo: bool) -> Answer[Extra]:
        key = _instruction_set(task)
        if key not in self._children:
            self._children[key] = Child(self._options.threads, key)
        child = self._children[key]
        start, timeout = time.perf_counter(), _START_TIMEOUT
        stage, is_spent = Stage(), False
        found: list[Failure] = []
        try:
            child.send(Request(task, how))
            while not isinstance(reply := child.receive(timeout, self._stop), Done):
                match reply:
                    case Stage():
                        stage, timeout = reply, self._options.timeout
                        if stage.actor is Actor.START:
                            timeout = max(timeout, _START_TIMEOUT)
                    case Result():
                        found = reply.failures
                    case Spent(culprit) if culprit.actor is Actor.CONTROL or culprit.is_reference_on_device:
                        stage = culprit
                        raise Died("it left the device unusable")
                    case Spent():
                        is_spent = True
                    case Environment():
                        self._environment = reply
        except (Died, TimeoutError) as error:
            is_crash = isinstance(error, Died)
            event = f"crashed ({error})" if is_crash else f"timed out after {timeout:g} s"
            output = child.take_output()
            self._children.pop(key).close()
            if stage.actor is Actor.CONTROL:
                return self._again(task, replace(how, control=False), echo, f"the {stage} {event}")
            if stage.is_reference_on_device:
                note = note_on_fallback(stage.reference_device, f"it {event}")
                return self._again(task, replace(how, reference_device="cpu"), echo, note)
            result = Result(
                **task.check.labels,
                status="error",
                kind="crash" if is_crash else "timeout",
                reason=stage.describe(event),
                sample=stage.sample,
                failures=found,
                traceback=_last_words(output),
                seconds=round(time.perf_counter() - start, 3),
            )
            return Answer(result, self._environment, culprit=stage.actor)
        except BaseException:
            # Its answer to this task must not be taken for the next one's.
            self.close()
            raise
        output = child.take_output()
        if echo:
            sys.stdout.write(output)
        if is_spent:
            # After a device-side assert, every later call in that process would fail.
            self._children.pop(key).close()
        return Answer(reply.result, self._environment, reply.extra)


def _instruction_set(task: Task[Any]) -> str | None:
    recorded = task.recorded if isinstance(task, VerifyTask) else None
    return on_this_machine(task.check, recorded).traits.instruction_set


def _can_be_sent(task: Task[Any]) -> bool:
    """Python objects in a case, such as a lambda, stay in this process. Only an instruction set needs another."""
    case = task.check.case
    if source_file(case) is not None:
        return True
    values = [value for _, value in leaves(case.model_dump(warnings=False))]
    if all(value is None or type(value) in (bool, int, float, str) for value in values):
        return True
    if not _instruction_set(task) or any(getattr(value, "__module__", None) == "__main__" for value in values):
        return False
    try:
        pickle.dumps(task)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def _can_be_saved(task: Task[Any], result: Result) -> bool:
    if isinstance(task, VerifyTask) or source_file(task.check.case) is None:
        return False
    return result.status in ("failed", "error") and bool(result.failures or result.sample)


def _last_words(output: str) -> str:
    """The end of what the child printed, and the Python frames in the user's code at the time of a fatal signal."""
    printed, _, dump = output.partition("Fatal Python error")
    frames = [line.strip() for line in dump.partition("Extension modules")[0].splitlines() if line.startswith("  File")]
    own = itertools.takewhile(lambda frame: str(PACKAGE) not in frame, frames)
    return "\n".join([*printed.strip().splitlines()[-_TRACE_LINES:], *itertools.islice(own, 3)])
