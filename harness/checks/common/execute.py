"""Runs one check in this process. Whatever the subject does, short of ending the process, this returns a result."""

import importlib
import time
import warnings
from collections.abc import Callable

from ...inputs.protocol import CheckProtocol
from ...plan.check import Check
from ...plan.recorded import on_this_machine
from ...plan.stage import Actor, Stage
from ...results.result import Result
from ...subjects import devices, flags, settings
from ...subjects.backends import load_backend
from ...subjects.backends.base import Backend, Eager
from ...subjects.call_log import CallLog, Player, Recorder, StaleRecording, Unrecorded
from ..result.builder import ResultBuilder
from ..result.faults import StageError
from .context import Context
from .execution import Execution, Spent
from .stages import Stages

# It hands what it finds to the context's builder, unless it has a result of its own.
Body = Callable[[Context], Result | None]


class _Skip(Exception):
    def __init__(self, kind: str, reason: str) -> None:
        self.kind, self.reason = kind, reason


def execute(check: Check, body: Body, how: Execution, protocol: CheckProtocol, *, needs_subject: bool = True) -> Result:
    """A recording may be judged without its subject, and so without the modules and the backend that it needs."""
    device = on_this_machine(check, how.recorded).device
    builder, stages = ResultBuilder(check, how), Stages(check.id, device, how)
    with settings.settings(device, threads=how.threads, worker=how.worker):
        start = time.perf_counter()
        try:
            # A caller's filter must not turn torch's warnings about odd sizes into errors of the subject.
            with stages.running(Actor.HARNESS), warnings.catch_warnings(action="ignore"):
                _require_device(device, stages)
                backend = _backend(check, how, stages) if needs_subject else Eager("eager", check.dtype, "cpu")
                log = _call_log(check, how, protocol, stages)
                result = _run(body, Context(check, how, protocol, builder, stages, backend, log))
        except StageError as error:
            result = _after_error(check, builder, error, needs_subject)
        except StaleRecording as error:
            result = _stale(check, error)
        result = result.model_copy(update={"seconds": round(time.perf_counter() - start, 3)})
        if how.listener is not None:
            if result.status != "skipped" and devices.problem(device) is not None:
                how.tell(Spent(Stage(Actor.SUBJECT)))
            how.tell(settings.environment(device))
    return result


def _run(body: Body, context: Context) -> Result:
    check = context.check
    with flags.shortcuts(**check.shortcuts()), context.backend.session():
        own = body(context)
    context.log.finish()
    turned_on = {} if check.device == "cpu" else flags.allowed(**check.shortcuts(backward=check.settings.backward))
    return (own or context.builder.result()).model_copy(update={"flags": turned_on})


def _after_error(check: Check, builder: ResultBuilder, error: StageError, needs_subject: bool) -> Result:
    cause = error.cause
    if isinstance(cause, ImportError) and not needs_subject:
        # A module's parameters come from its code, so that was needed after all.
        try:
            _require_modules(check, Stages(check.id, "cpu", Execution()))
        except StageError as missing:
            cause = missing.cause
    if isinstance(cause, _Skip):
        return Result(**check.labels, status="skipped", kind=cause.kind, reason=cause.reason)
    return builder.result(error)


def _stale(check: Check, error: StaleRecording) -> Result:
    # The precision check may have cut a sample short, where this comparison would go on. That one is judged whole.
    is_gap = isinstance(error, Unrecorded) and check.compares_devices
    reason = f"the recording {'cannot be compared' if is_gap else 'is stale'}: {error}"
    return Result(**check.labels, status="skipped" if is_gap else "error", kind="recording", reason=reason)


def _require_device(device: str, stages: Stages) -> None:
    with stages.running(Actor.START, device):
        if (problem := devices.problem(device)) is not None:
            # A GPU that is there and does not work must not look like a machine without one.
            raise RuntimeError(problem) if devices.is_present(device) else _Skip("device", problem)


def _require_modules(check: Check, stages: Stages) -> None:
    for module in check.settings.requires:
        with stages.running(Actor.IMPORT, module):
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise _Skip("module", f"requires {module}: {error}") from None


def _backend(check: Check, how: Execution, stages: Stages) -> Backend:
    _require_modules(check, stages)
    local = on_this_machine(check, how.recorded)
    with stages.running(Actor.START, f"the backend {check.backend}"):
        if check.is_optimizer and not check.traits.optimizers:
            raise _Skip("backend", f"the backend {check.backend} does not run optimizers")
        if check.traits.cpu_only and check.device != "cpu":
            raise _Skip("backend", f"the backend {check.backend} runs only on the CPU")
        try:
            backend = load_backend(local.backend, check.dtype, local.device)
        except ImportError as error:
            raise _Skip("module", f"requires the backend {check.backend}: {error}") from None
        if (obstacle := backend.obstacle()) is not None:
            raise _Skip("backend", obstacle)
        backend.warm_up()
        return backend


def _call_log(check: Check, how: Execution, protocol: CheckProtocol, stages: Stages) -> CallLog:
    if how.recorded is not None:
        return Player(how.recorded.log, lambda: stages.where.coordinates, whole=not check.compares_devices)
    if how.record_to is not None:
        return Recorder(how.record_to, lambda: stages.where.coordinates, protocol)
    return CallLog()
