"""Runs one check in this process. Whatever the subject does, short of ending the process, this returns a result."""

import importlib
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager

from .. import resolve
from ..backends import devices
from ..plan import Check
from ..results import Environment, Result
from ..spec import grid
from ..spec.case import folder
from .op import OpCheck
from .optimizer import OptimizerCheck
from .stages import Progress, StageError, Stages
from .tally import Tally


def execute(
    check: Check, *, threads: int | None = None, progress: Progress | None = None, control: bool = True
) -> tuple[Result, Environment]:
    def body(tally: Tally, stages: Stages) -> None:
        (OptimizerCheck if check.kind == "optimizer" else OpCheck)(check, tally, stages, control=control).run()

    with resolve.importing_from(folder(check.case)), _settings(check, threads):
        return _guarded(check, body, progress), devices.environment(check.device)


def execute_with(check: Check, body: Callable[[Tally, Stages], None]) -> Result:
    """Like `execute`, for a caller that brings its own samples."""
    with _settings(check, None):
        return _guarded(check, body, None)


def _settings(check: Check, threads: int | None) -> AbstractContextManager[None]:
    return devices.settings(check.device, threads=threads, tf32=check.tf32, low=check.intermediates.forward == "low")


def _guarded(check: Check, body: Callable[[Tally, Stages], None], progress: Progress | None) -> Result:
    start = time.perf_counter()
    tally, stages = Tally(check, progress), Stages(progress)
    try:
        # A caller's filter must not turn torch's warnings about odd sizes into errors of the subject.
        with stages.running("harness"), warnings.catch_warnings(action="ignore"):
            if (result := _skipped(check, stages)) is None:
                for name in grid.unused_names(check.case, next(grid.rows(check.case))):
                    tally.note(f"nothing uses the sweep's {name}; to pass it, write args: {{{name}: ${name}}}")
                body(tally, stages)
                result = tally.result()
    except StageError as error:
        result = tally.result(error)
    return result.model_copy(update={"seconds": round(time.perf_counter() - start, 3)})


def _skipped(check: Check, stages: Stages) -> Result | None:
    for module in check.case.requires:
        with stages.running(f"import of {module}"):
            try:
                importlib.import_module(module)
            except ImportError as error:
                return Result(**check.labels, status="skipped", kind="module", reason=f"requires {module}: {error}")
    if devices.describe(check.device) is None:
        return Result(**check.labels, status="skipped", kind="device", reason=f"device {check.device} is not available")
    return None
