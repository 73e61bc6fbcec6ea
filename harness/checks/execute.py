"""Runs one check in this process. Whatever the subject does, short of ending the process, this returns a result."""

import importlib
import time
import warnings
from collections.abc import Callable

from .. import resolve
from ..backends import devices, flags, settings
from ..backends.tape import Player, Recorder, StaleRecording, Tape, Unrecorded
from ..backends.ways import load_backend
from ..backends.ways.eager import Eager
from ..oracle.formats import torch_dtype
from ..plan import Check
from ..results import Environment, Result
from ..spec import grid
from ..spec.case import folder
from .context import Context
from .mutants import run_mutant
from .op import OpCheck
from .optimizer import OptimizerCheck
from .replay.rerun import rerun
from .shelf import Shelf
from .stages import Progress, StageError, Stages
from .tally import Tally

# Unless it has a result of its own, that is the tally's.
Body = Callable[[Context], Result | None]


class _Skip(Exception):
    def __init__(self, kind: str, reason: str) -> None:
        self.kind, self.reason = kind, reason


def execute(
    check: Check,
    *,
    threads: int | None = None,
    worker: int | None = None,
    progress: Progress | None = None,
    control: bool = True,
    shelf: Shelf | None = None,
) -> tuple[Result, Environment]:
    with resolve.importing_from(folder(check.case)), settings.settings(check.runs_on, threads=threads, worker=worker):
        result = _guarded(check, lambda context: _body(context, shelf), progress, control and check.mutant is None)
        if progress is not None and result.status != "skipped" and devices.problem(check.runs_on) is not None:
            progress("spent", "subject")
        return result, settings.environment(check.runs_on)


def _body(context: Context, shelf: Shelf | None) -> Result | None:
    check = context.check
    if check.probes:
        return None
    if check.hunts is not None:
        # Hypothesis takes a while to import.
        from .hunt import hunt

        result, find = hunt(context, check.hunts)
        return result.model_copy(update={"find": find})
    if check.mutant is not None:
        has_changed = run_mutant(context, check.mutant, shelf)
        return None if has_changed else context.tally.result().model_copy(update={"kind": "unchanged"})
    if check.replays is not None:
        rerun(context, check.replays)
    elif check.kind == "optimizer":
        OptimizerCheck(context).run()
    else:
        OpCheck(context).run(shelf)
    return None


def execute_with(check: Check, body: Body) -> Result:
    """Like `execute`, for a caller that brings its own samples."""
    with settings.settings(check.device):
        return _guarded(check, body, None, True)


def _guarded(check: Check, body: Body, progress: Progress | None, control: bool) -> Result:
    start = time.perf_counter()
    tally, stages = Tally(check, progress), Stages(check, progress)
    try:
        # A caller's filter must not turn torch's warnings about odd sizes into errors of the subject.
        with stages.running("harness"), warnings.catch_warnings(action="ignore"):
            result = _run(check, body, tally, stages, control)
    except StageError as error:
        if isinstance(skip := error.cause, _Skip):
            result = Result(**check.labels, status="skipped", kind=skip.kind, reason=skip.reason)
        else:
            result = tally.result(error)
    except StaleRecording as error:
        # The precision check may have cut a sample short, where this comparison would go on. That one is judged whole.
        is_gap = isinstance(error, Unrecorded) and check.comparison == "device"
        reason = f"the recording {'cannot be compared' if is_gap else 'is stale'}: {error}"
        result = Result(**check.labels, status="skipped" if is_gap else "error", kind="recording", reason=reason)
    return result.model_copy(update={"seconds": round(time.perf_counter() - start, 3)})


def _run(check: Check, body: Body, tally: Tally, stages: Stages, control: bool) -> Result:
    _require_device(check, stages)
    # A recording is judged without its subject, and so without what that needs.
    needs_subject = check.recorded is None or check.comparison == "device" or check.case.reference is None
    if needs_subject:
        _require_modules(check, stages)
    backend = _backend(check, stages) if needs_subject else Eager("eager", check.dtype, "cpu")
    for name in grid.unused_names(check.case, next(grid.rows(check.case))):
        tally.note(f"nothing uses the sweep's {name}; to pass it, write args: {{{name}: ${name}}}")
    tape = _tape(check, stages)
    has_control = check.recorded is None and check.comparison == "precision" and torch_dtype(check.dtype).itemsize == 2
    try:
        with flags.shortcuts(**check.shortcuts()), backend.session():
            own = body(Context(check, tally, stages, backend, tape, control and has_control))
    except StageError as error:
        if isinstance(error.cause, ImportError) and not needs_subject:
            _require_modules(check, stages)
        raise
    tape.finish()
    turned_on = {} if check.device == "cpu" else flags.allowed(**check.shortcuts(backward=check.case.backward))
    return (own or tally.result()).model_copy(update={"flags": turned_on})


def _require_device(check: Check, stages: Stages) -> None:
    with stages.running(f"start of {check.runs_on}"):
        if (problem := devices.problem(check.runs_on)) is not None:
            # A GPU that is there and does not work must not look like a machine without one.
            raise RuntimeError(problem) if devices.is_present(check.runs_on) else _Skip("device", problem)


def _require_modules(check: Check, stages: Stages) -> None:
    for module in check.case.requires:
        with stages.running(f"import of {module}"):
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise _Skip("module", f"requires {module}: {error}") from None


def _backend(check: Check, stages: Stages) -> Eager:
    with stages.running(f"start of the backend {check.backend}"):
        if check.kind == "optimizer" and not check.traits.optimizers:
            raise _Skip("backend", f"the backend {check.backend} does not run optimizers")
        if check.traits.cpu_only and check.device != "cpu":
            raise _Skip("backend", f"the backend {check.backend} runs only on the CPU")
        try:
            backend = load_backend(check.runs_with, check.dtype, check.runs_on)
        except ImportError as error:
            raise _Skip("module", f"requires the backend {check.backend}: {error}") from None
        if (obstacle := backend.obstacle()) is not None:
            raise _Skip("backend", obstacle)
        backend.warm_up()
        return backend


def _tape(check: Check, stages: Stages) -> Tape:
    if check.recorded is not None:
        return Player(check.recorded.tape, lambda: stages.sample, whole=check.comparison == "precision")
    return Tape() if check.record_to is None else Recorder(check.record_to, lambda: stages.sample)
