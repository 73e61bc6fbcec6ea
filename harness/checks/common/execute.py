"""Runs one check in this process. Whatever the subject does, short of ending the process, this returns a result."""

import importlib
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

from ...inputs.protocol import CheckProtocol
from ...inputs.sample import Where
from ...numerics.formats import torch_dtype
from ...plan.check import Check, output_key
from ...plan.execution import Actor, Execution, Spent, Stage, on_this_machine
from ...results.result import Result
from ...subjects import devices, flags, settings
from ...subjects.backends import load_backend
from ...subjects.backends.base import Backend, Eager
from ...subjects.call_log import CallLog, Player, Recorder, StaleRecording, Unrecorded
from ...subjects.settings import default_device
from ..result.builder import ResultBuilder
from ..result.faults import StageError, Stop


class Stages:
    def __init__(self, check: Check, device: str, how: Execution) -> None:
        self._check, self._device, self._how = check, device, how
        self.where = Where()

    @contextmanager
    def running(self, actor: Actor, what: str = "") -> Iterator[None]:
        """Whatever is raised inside comes out as a `StageError`."""
        stage = Stage(actor, what, self.where.coordinates)
        self._how.tell(stage)
        device = self._device if actor in (Actor.SUBJECT, Actor.CONTROL) else "cpu"
        try:
            with self._annotated(stage), default_device(device):
                yield
        except (KeyboardInterrupt, StageError, StaleRecording, Stop):
            raise
        except BaseException as error:
            if devices.is_fatal(error):
                self._how.tell(Spent(stage))
            devices.forget_error(self._device)
            raise StageError(replace(stage, sample=self.where.coordinates), error) from error

    def _annotated(self, stage: Stage) -> AbstractContextManager[None]:
        return nullcontext() if self._device == "cpu" else devices.annotated(f"{self._check.id} {stage}", self._device)


@dataclass(frozen=True)
class Context:
    """What the parts of a running check share."""

    check: Check
    how: Execution
    protocol: CheckProtocol
    builder: ResultBuilder
    stages: Stages
    backend: Backend
    log: CallLog

    @property
    def has_control(self) -> bool:
        """Whether the subject also runs in fp32."""
        is_alone = self.how.recorded is None and not self.check.compares_devices
        return self.how.control and is_alone and torch_dtype(self.check.dtype).itemsize == 2

    def begin(self, where: Where, *, new_sample: bool = True) -> None:
        self.stages.where = where
        self.builder.begin(where, new_sample=new_sample)

    def note_own_reference(self, *, has_examples: bool) -> None:
        check = self.check
        blind_to = "formula" if check.is_optimizer else "formula or backward"
        self.builder.note(f"the reference is the subject itself in float64, which cannot see a wrong {blind_to}")
        self.builder.hint(
            "if one of its defaults depends on the dtype, as the eps of rms_norm and Adafactor do, give it in args"
        )
        is_plain = check.device == "cpu" and not has_examples and not check.tolerance(output_key("out")).exact
        if check.dtype == "fp64" and is_plain:
            self.builder.cannot_pass(
                "in fp64 on the CPU the subject is its own reference; give a reference or examples"
            )


# It hands what it finds to the context's builder, unless it has a result of its own.
Body = Callable[[Context], Result | None]


class _Skip(Exception):
    def __init__(self, kind: str, reason: str) -> None:
        self.kind, self.reason = kind, reason


def execute(check: Check, body: Body, how: Execution, protocol: CheckProtocol, *, needs_subject: bool = True) -> Result:
    """A recording may be judged without its subject, and so without the modules and the backend that it needs."""
    device = on_this_machine(check, how.recorded).device
    builder, stages = ResultBuilder(check, how), Stages(check, device, how)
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
            _require_modules(check, Stages(check, "cpu", Execution()))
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
