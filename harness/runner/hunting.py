"""A hunt as the parent sees it, which has to start a new child each time that a candidate crashes."""

import tempfile
from pathlib import Path
from typing import Any

from ..plan.check import CaseCheck
from ..results.result import Result
from ..tools.records import Find
from .driver import Driver
from .runner import Answer
from .tasks import HuntTask, RepeatCrashTask, ShrinkCrashTask

# Each costs a start of torch.
_MOST_CRASHES = 12
_SECONDS_TO_SHRINK = 10.0


def hunt_check(driver: Driver, check: CaseCheck, seconds: float) -> tuple[Result, Find | None]:
    with tempfile.TemporaryDirectory() as folder:
        trail = Path(folder, "trail")
        (first,) = driver.run([HuntTask(check, seconds, trail)])
        if not (_subject_crashed(first) and trail.exists()):
            return first.result, first.extra
        for crashes in range(_MOST_CRASHES + 1):
            allowed = _SECONDS_TO_SHRINK if crashes < _MOST_CRASHES else 0.0
            (shrunk,) = driver.run([ShrinkCrashTask(check, allowed, trail)])
            if not _subject_crashed(shrunk):
                break
        if shrunk.extra is None:
            return first.result, None
        (again,) = driver.run([RepeatCrashTask(check, trail)])
    if _subject_crashed(again):
        return again.result, shrunk.extra
    note = "the crash did not repeat on that input alone, so an earlier call may have damaged memory"
    return first.result.model_copy(update={"notes": [*first.result.notes, note]}), None


def _subject_crashed(answer: Answer[Any]) -> bool:
    return answer.result.kind == "crash" and answer.culprit is not None and answer.culprit.is_subject
