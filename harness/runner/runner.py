"""Turns whatever happens to a check's process into a result."""

import itertools
import shlex
import sys
import time
from typing import Any, Self

from ..message import describe_sample
from ..options import Options
from ..plan import Check
from ..results import Environment, Failure, Result
from ..spec import vocabulary
from ..spec.case import Case, display_path, source_file
from ..spec.fields import leaves
from .process import PACKAGE, Child, Died

# Importing torch from a cold disk is slow, and no fault of the subject.
_START_TIMEOUT = 600.0
_TRACE_LINES = 12


class Runner:
    """Owns one long-lived child, and replaces it after a crash or a timeout."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._child: Child | None = None
        self.environment = Environment(seed=options.seed, depth=options.depth, threads=options.threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None

    def run(self, check: Check) -> Result:
        if self._options.isolate and _is_plain_data(check.case):
            result = self._in_child(check, control=True)
        else:
            from ..checks.execute import execute

            result = self._accept(*execute(check, threads=self._options.threads))
        update: dict[str, Any] = {"replay": "" if result.status == "skipped" else _replay_command(check)}
        if self._options.strict and result.status == "inconclusive":
            update |= {"status": "failed", "kind": "inconclusive", "reason": f"inconclusive: {result.reason}"}
        return result.model_copy(update=update)

    def _accept(self, result: Result, environment: Environment) -> Result:
        self.environment = self.environment.merged(environment)
        return result

    def _in_child(self, check: Check, control: bool) -> Result:
        child = self._child = self._child or Child(self._options.threads)
        start, timeout = time.perf_counter(), _START_TIMEOUT
        who, sample = "harness", dict[str, Any]()
        failures: list[Failure] = []
        child.send(check, self._options.threads, control)
        try:
            while (message := child.receive(timeout))[0] != "done":
                if message[0] == "ready":
                    self.environment = self.environment.merged(message[1])
                elif message[0] == "found":
                    failures = message[1].failures
                else:
                    _, who, sample = message
                    timeout = self._options.timeout
        except (Died, TimeoutError) as error:
            is_crash = isinstance(error, Died)
            event = f"crashed ({error})" if is_crash else f"timed out after {timeout:g} s"
            output = child.take_output()
            self.close()
            if who == "fp32 control":
                result = self._in_child(check, control=False)
                return result.model_copy(update={"notes": [*result.notes, f"the fp32 control {event}"]})
            place = describe_sample(sample)
            return Result(
                **check.labels,
                status="error",
                kind="crash" if is_crash else "timeout",
                reason=f"the {who} {event}" + (f" (on {place})" if place else ""),
                failures=failures,
                traceback=_last_words(output),
                seconds=round(time.perf_counter() - start, 3),
            )
        except BaseException:
            # Its answer to this check must not be taken for the next one's.
            self.close()
            raise
        sys.stdout.write(child.take_output())
        result = self._accept(*message[1:])
        if result.status == "error" and check.device not in ("cpu", "lazy"):
            # After a device-side assert, every later call in that process would fail.
            self.close()
        return result


def _is_plain_data(case: Case) -> bool:
    """Python objects in a case, such as a lambda, cannot be sent to another process."""
    if source_file(case) is not None:
        return True
    values = leaves(case.model_dump(warnings=False))
    return all(value is None or type(value) in (bool, int, float, str) for _, value in values)


def _last_words(output: str) -> str:
    """The end of what the child printed, and the Python frames in the user's code at the time of a fatal signal."""
    printed, _, dump = output.partition("Fatal Python error")
    frames = [line.strip() for line in dump.partition("Extension modules")[0].splitlines() if line.startswith("  File")]
    own = itertools.takewhile(lambda frame: str(PACKAGE) not in frame, frames)
    return "\n".join([*printed.strip().splitlines()[-_TRACE_LINES:], *itertools.islice(own, 3)])


def _replay_command(check: Check) -> str:
    if (file := source_file(check.case)) is None:
        return ""
    words = ["harness", "run", display_path(file), "-k", check.id]
    if check.dtype not in (check.case.dtypes or vocabulary.DEFAULT_DTYPES):
        words += ["--dtype", check.dtype]
    if check.device not in (check.case.devices or vocabulary.DEFAULT_DEVICES):
        words += ["--device", check.device]
    words += ["--depth", check.depth] * (check.depth != Options.depth) + ["--seed", str(check.seed)] * (check.seed != 0)
    return shlex.join(words)
