"""Turns whatever happens to a check's process into a result."""

import itertools
import pickle
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from .. import failures
from ..message import describe_sample
from ..options import Options
from ..plan import Check
from ..results import Environment, Failure, Result
from ..spec import vocabulary
from ..spec.case import display_path, source_file
from ..spec.fields import leaves
from .process import PACKAGE, Child, Died

if TYPE_CHECKING:
    from ..checks.shelf import Shelf

# Starting torch, a device or a backend from a cold disk is slow, and no fault of the subject.
_START_TIMEOUT = 600.0
_TRACE_LINES = 12


class Runner:
    """Owns one long-lived child for each instruction set, and replaces it after a crash, a timeout or a device's fault.

    `worker` is this process's number among those that share the machine's GPUs.
    """

    def __init__(self, options: Options, worker: int | None = None) -> None:
        self._options, self._worker = options, worker
        self._children: dict[str | None, Child] = {}
        self._shelf: Shelf | None = None  # for the checks that run in this process
        self.environment = Environment(seed=options.seed, depth=options.depth, threads=options.threads)
        self.latest = self.environment  # that of the last check alone

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._shelf = None
        while self._children:
            self._children.popitem()[1].close()

    def run(self, check: Check) -> Result:
        if check.recorded is not None and check.recorded.result.status in ("error", "skipped"):
            return _as_recorded(check, check.recorded.result)
        if (self._options.isolate or _instruction_set(check)) and _can_be_sent(check):
            result = self._in_child(check, control=True)
        else:
            from ..checks.execute import execute
            from ..checks.shelf import Shelf

            shelf = self._shelf = self._shelf or Shelf()
            result = self._accept(*execute(check, threads=self._options.threads, worker=self._worker, shelf=shelf))
        update: dict[str, Any] = {"replay": "" if result.status == "skipped" else _replay_command(check)}
        if self._options.strict and result.status == "inconclusive":
            update |= {"status": "failed", "kind": "inconclusive", "reason": f"inconclusive: {result.reason}"}
        return result.model_copy(update=update)

    def capture(self, check: Check, result: Result, out: Path) -> tuple[Result, dict[str, bytes]]:
        """The files that save a failure under `out`, and the result that names them. Nothing is written here."""
        is_failure = result.status in ("failed", "error") and (result.failures or result.sample)
        if not is_failure or check.recorded is not None or source_file(check.case) is None:
            return result, {}
        target, files = out / failures.folder_of(check.id), {}
        if not self._options.isolate:
            from ..checks.replay.capture import try_capture

            files = try_capture(check, result, target)
        elif not result.reason.startswith(("the reference crashed", "the reference timed out")):
            child = self._child(check)
            child.send("capture", check, {"result": result, "target": target})
            try:
                timeout = _START_TIMEOUT if child.is_new else self._options.timeout
                while (message := child.receive(timeout))[0] != "done":
                    timeout = self._options.timeout
                files = message[1]
                child.take_output()
            except BaseException as error:
                self._children.pop(_instruction_set(check)).close()
                if not isinstance(error, Died | TimeoutError):
                    raise
        return result.model_copy(update={"saved": failures.folder_of(check.id) if files else ""}), files

    def _child(self, check: Check) -> Child:
        key = _instruction_set(check)
        self._children[key] = self._children.get(key) or Child(self._options.threads, key)
        return self._children[key]

    def _saw(self, environment: Environment) -> None:
        self.environment, self.latest = self.environment.merged(environment), environment

    def _accept(self, result: Result, environment: Environment) -> Result:
        self._saw(environment)
        return result

    def _in_child(self, check: Check, control: bool) -> Result:
        key, child = _instruction_set(check), self._child(check)
        start, timeout = time.perf_counter(), _START_TIMEOUT
        who, sample, is_spent = "harness", dict[str, Any](), False
        found: list[Failure] = []
        child.send("execute", check, {"threads": self._options.threads, "worker": self._worker, "control": control})
        try:
            while (message := child.receive(timeout))[0] != "done":
                match message:
                    case ("ready", environment):
                        self._saw(environment)
                    case ("found", result):
                        found = result.failures
                    case ("spent", "fp32 control"):
                        raise Died("it left the device unusable")
                    case ("spent", _):
                        is_spent = True
                    case ("at", who, sample):
                        timeout = max(self._options.timeout, _START_TIMEOUT * who.startswith("start of"))
        except (Died, TimeoutError) as error:
            is_crash = isinstance(error, Died)
            event = f"crashed ({error})" if is_crash else f"timed out after {timeout:g} s"
            output = child.take_output()
            self._children.pop(key).close()
            if who == "fp32 control":
                result = self._in_child(check, control=False)
                return result.model_copy(update={"notes": [*result.notes, f"the fp32 control {event}"]})
            place = describe_sample(sample)
            return Result(
                **check.labels,
                status="error",
                kind="crash" if is_crash else "timeout",
                reason=f"the {who} {event}" + (f" (on {place})" if place else ""),
                sample=sample,
                failures=found,
                traceback=_last_words(output),
                seconds=round(time.perf_counter() - start, 3),
            )
        except BaseException:
            # Its answer to this check must not be taken for the next one's.
            self.close()
            raise
        sys.stdout.write(child.take_output())
        result = self._accept(*message[1:])
        if is_spent:
            # After a device-side assert, every later call in that process would fail.
            self._children.pop(key).close()
        return result


def _instruction_set(check: Check) -> str | None:
    return vocabulary.traits(check.runs_with).instruction_set


def _can_be_sent(check: Check) -> bool:
    """Python objects in a case, such as a lambda, stay in this process. Only an instruction set needs another."""
    if source_file(check.case) is not None:
        return True
    values = [value for _, value in leaves(check.case.model_dump(warnings=False))]
    if all(value is None or type(value) in (bool, int, float, str) for value in values):
        return True
    if not _instruction_set(check) or any(getattr(value, "__module__", None) == "__main__" for value in values):
        return False
    try:
        pickle.dumps(check)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def _as_recorded(check: Check, result: Result) -> Result:
    """A subject that crashed, or did not run, left no outputs to judge."""
    is_skip = result.status == "skipped"
    if check.comparison == "precision":
        notes = [] if is_skip else ["this happened when it was recorded"]
        return result.model_copy(update={"notes": [*result.notes, *notes]})
    kind, reason = (result.kind, result.reason) if is_skip else ("recording", "the recorded check ended in an error")
    return Result(**check.labels, status="skipped", kind=kind, reason=reason)


def _last_words(output: str) -> str:
    """The end of what the child printed, and the Python frames in the user's code at the time of a fatal signal."""
    printed, _, dump = output.partition("Fatal Python error")
    frames = [line.strip() for line in dump.partition("Extension modules")[0].splitlines() if line.startswith("  File")]
    own = itertools.takewhile(lambda frame: str(PACKAGE) not in frame, frames)
    return "\n".join([*printed.strip().splitlines()[-_TRACE_LINES:], *itertools.islice(own, 3)])


def _replay_command(check: Check) -> str:
    if (file := source_file(check.case)) is None:
        return ""
    if check.recorded is not None:
        return shlex.join(
            ["harness", "verify", display_path(check.recorded.tape.parent), display_path(file), "-k", check.id]
        )
    words = ["harness", "run", display_path(file), "-k", check.id]
    if check.backend != (check.overrides.backend or check.case.backend):
        words += ["--backend", check.backend]
    if check.dtype not in (check.case.dtypes or vocabulary.DEFAULT_DTYPES):
        words += ["--dtype", check.dtype]
    if check.device not in (check.case.devices or vocabulary.DEFAULT_DEVICES):
        words += ["--device", check.device]
    words += ["--depth", check.depth] * (check.depth != Options.depth) + ["--seed", str(check.seed)] * (check.seed != 0)
    return shlex.join(words)
