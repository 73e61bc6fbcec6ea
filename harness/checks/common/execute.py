"""Runs one check in this process. Whatever the subject does, short of ending the process, this returns a result."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ...errors import CaseError
from ...inputs.protocol import CheckProtocol
from ...inputs.sample import Where
from ...numerics.formats import torch_dtype
from ...plan.check import CaseCheck, Check, is_within, output_key
from ...plan.execution import Actor, Execution, Spent, Stage, note_on_fallback, on_this_machine
from ...results.opening import OWN_REFERENCE
from ...results.result import Result
from ...spec import resolve
from ...spec.case import folder
from ...spec.folders import CodeFolders
from ...spec.options import AUTOMATIC
from ...spec.vocabulary import BACKENDS
from ...subjects import devices, flags, settings
from ...subjects.autotuning import without_tuning
from ...subjects.backends import load_backend
from ...subjects.backends.base import Backend, Eager
from ...subjects.call_log import CallLog, Player, Recorder, StaleRecording, Unrecorded
from ...subjects.interpreter.cuda import may_want_cuda, pretended_cuda
from ...subjects.interpreter.record import Interpretation
from ...subjects.interpreter.session import interpreting
from ...subjects.own_settings import OwnSettings
from ...subjects.settings import default_device
from ..result.builder import ResultBuilder
from ..result.faults import StageError, Stop
from .reference_device import NeedsRoom, OffDevice, choose_reference_device, may_run_beside_subject


class Stages:
    def __init__(self, check: Check, device: str, how: Execution, *, pretends_cuda: bool = False) -> None:
        self._check, self._device, self._how = check, device, how
        self.where = Where()
        self.reference_device = "cpu"
        self.culprit: Actor | None = None  # of the exception that ended the check
        self.own_settings = OwnSettings()
        self.interpretation = Interpretation(zero_lanes=check.settings.padding == "zero")
        self._pretends_cuda = pretends_cuda
        named = (check.subject, check.reference) if isinstance(check, CaseCheck) else (None, None)
        self.folders = CodeFolders(folder(check.case) if isinstance(check, CaseCheck) else Path(), *named)

    @contextmanager
    def running(self, actor: Actor, what: str = "", *, calls_code: bool = True) -> Iterator[None]:
        """Whatever is raised inside comes out as a `StageError`, or as `OffDevice` if the CPU may do better.

        Unless it `calls_code` of the user's, no global setting can change in it. Watching those takes most of its time.
        """
        stage = Stage(actor, what, self.where.coordinates, self.reference_device)
        self._how.tell(stage)
        device = self._device if actor in (Actor.SUBJECT, Actor.CONTROL) else "cpu"
        surroundings = self._surroundings(actor) if calls_code and actor is not Actor.HARNESS else nullcontext()
        try:
            with self._annotated(stage), surroundings, default_device(device):
                yield
        except (KeyboardInterrupt, StageError, StaleRecording, Stop, OffDevice, NeedsRoom):
            raise
        except BaseException as error:
            if devices.is_fatal(error):
                self._how.tell(Spent(stage))
            devices.forget_error(self._device)
            self.interpretation.may_want_cuda |= may_want_cuda(error)
            failure = StageError(replace(stage, sample=self.where.coordinates), error)
            if self._may_be_due_to_reference_device(actor, error):
                raise OffDevice(f"the {stage} raised {failure.summary}") from None
            raise failure from error

    @contextmanager
    def _surroundings(self, actor: Actor) -> Iterator[None]:
        is_subject = actor.is_subject or actor is Actor.CONTROL
        own = self.own_settings.as_subject() if is_subject else self.own_settings.as_other()
        self.interpretation.is_subject = actor not in (Actor.CONTROL, Actor.REFERENCE)
        pretends = self._pretends_cuda and (is_subject or actor is Actor.IMPORT)
        cuda = pretended_cuda(self.interpretation) if pretends else nullcontext()
        tuning = without_tuning() if actor is Actor.CONTROL else nullcontext()
        with self.folders.for_stage(is_subject=is_subject), own, cuda, tuning:
            yield

    def _may_be_due_to_reference_device(self, actor: Actor, error: BaseException) -> bool:
        if self.reference_device == "cpu" or devices.is_fatal(error):
            return False
        if not isinstance(error, Exception) or isinstance(error, CaseError | Skip):
            return False
        # The reference may hold the very memory that the subject lacks.
        return actor in (Actor.REFERENCE, Actor.HARNESS) or devices.is_out_of_memory(error)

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
        return self.how.control and is_alone and torch_dtype(self.check.float_dtype).itemsize == 2

    @property
    def reference_device(self) -> str:
        """Where the reference runs, and where all tensors lie that are judged."""
        return self.stages.reference_device

    def begin(self, where: Where, *, new_sample: bool = True) -> None:
        self.stages.where = where
        self.builder.begin(where, new_sample=new_sample)

    def note_own_reference(self, *, has_examples: bool) -> None:
        check = self.check
        blind_to = "formula" if check.is_optimizer else "formula or backward"
        self.builder.note(f"{OWN_REFERENCE}, which cannot see a wrong {blind_to}")
        example = "as Adafactor's eps does" if check.is_optimizer else "as an eps may"
        self.builder.hint(f"if one of its defaults depends on the dtype, {example}, give it in args")
        has_other_evidence = has_examples or check.tolerance(output_key("out")).exact
        is_beside = devices.device_type(check.device) == devices.device_type(self.reference_device)
        if check.dtype == "fp64" and is_beside and not has_other_evidence:
            place = "the CPU" if check.device == "cpu" else check.device
            self.builder.cannot_pass(
                f"in fp64 on {place} the subject is its own reference; give a reference or examples"
            )


# It hands what it finds to the context's builder, unless it has a result of its own.
Body = Callable[[Context], Result | None]


class Skip(Exception):
    def __init__(self, kind: str, reason: str) -> None:
        self.kind, self.reason = kind, reason


def execute(check: Check, body: Body, how: Execution, protocol: CheckProtocol, *, needs_subject: bool = True) -> Result:
    """A recording may be judged without its subject, and so without the modules and the backend that it needs."""
    start, device = time.perf_counter(), on_this_machine(check, how.recorded).device
    stages = Stages(check, device, how)
    try:
        result = _attempt(check, body, how, protocol, stages, needs_subject)
    except OffDevice as why:
        if not how.may_fall_back:
            raise
        result, note = None, note_on_fallback(stages.reference_device, str(why))
    if stages.culprit is Actor.REFERENCE and stages.reference_device == "cpu" and may_run_beside_subject(check, how):
        # It was on the CPU only because its samples are small, and it may have no kernel there.
        return execute(check, body, replace(how, reference_device=device), protocol, needs_subject=needs_subject)
    if stages.reference_device != "cpu" and (result is None or how.worker is not None):
        devices.release_memory(stages.reference_device)
    if result is None:
        # From the start, so that no verdict remains that rests on the device.
        how = replace(how, reference_device="cpu")
        result = _attempt(check, body, how, protocol, Stages(check, device, how), needs_subject, note)
    if device == "cpu" and _is_worth_pretending(stages.interpretation, result):
        stages = Stages(check, device, how, pretends_cuda=True)
        second = _attempt(check, body, how, protocol, stages, needs_subject)
        # Of two errors, the second has got past the demand for a GPU.
        is_further = stages.interpretation.has_launched or result.status == second.status == "error"
        if is_further and stages.interpretation.cuda_questions:
            result = second
        elif how.record_to is not None:
            # The recording must be of the attempt that counts.
            result = _attempt(check, body, how, protocol, Stages(check, device, how), needs_subject)
    return result.model_copy(update={"seconds": round(time.perf_counter() - start, 3)})


def _is_worth_pretending(interpretation: Interpretation, result: Result) -> bool:
    """Whether a subject that is told of a GPU may launch a Triton kernel that it has not launched so far."""
    if result.status in ("error", "skipped"):
        return interpretation.may_want_cuda
    return result.status == "passed" and interpretation.has_idle_kernel and not torch.cuda.is_available()


def _attempt(
    check: Check, body: Body, how: Execution, protocol: CheckProtocol, stages: Stages, needs_subject: bool, *notes: str
) -> Result:
    device, builder = on_this_machine(check, how.recorded).device, ResultBuilder(check, how)
    builder.note(*notes)
    with (
        settings.settings(device, threads=how.threads, worker=how.worker),
        _selected_for_reference(device, how),
        interpreting(stages.interpretation),
    ):
        try:
            # A caller's filter must not turn torch's warnings about odd sizes into errors of the subject.
            with stages.running(Actor.HARNESS), stages.folders.for_check(), warnings.catch_warnings(action="ignore"):
                _require_device(device, stages)
                backend = _backend(check, how, stages) if needs_subject else Eager("eager", check.dtype, "cpu")
                log = _call_log(check, how, protocol, stages)
                stages.reference_device = choose_reference_device(check, how)
                result = _run(body, Context(check, how, protocol, builder, stages, backend, log))
        except StageError as error:
            stages.culprit = error.actor
            result = _after_error(check, builder, error, needs_subject)
            result = result.model_copy(update={"flags": stages.own_settings.changed})
        except StaleRecording as error:
            result = _stale(check, error)
        if how.listener is not None:
            if result.status != "skipped" and devices.problem(device) is not None:
                how.tell(Spent(Stage(Actor.SUBJECT)))
            how.tell(settings.environment(device))
    version = stages.interpretation.version
    return result.model_copy(update={"interpreted": version}) if version else result


def _selected_for_reference(device: str, how: Execution) -> AbstractContextManager[None]:
    """Workers take their turns at a kind of device that only the reference uses, too."""
    kind = devices.device_type(how.reference_device)
    is_other = kind not in (AUTOMATIC, "cpu", devices.device_type(device))
    return devices.selected(how.reference_device, how.worker) if is_other else nullcontext()


def _run(body: Body, context: Context) -> Result:
    check, recorded = context.check, context.how.recorded
    turned_on = {} if check.device == "cpu" else flags.allowed(**check.shortcuts(backward=check.settings.backward))
    changed, interpretation = context.stages.own_settings.changed, context.stages.interpretation
    if recorded is not None:
        changed |= {name: value for name, value in recorded.result.flags.items() if name not in turned_on}
        interpretation.version = recorded.result.interpreted
    try:
        with flags.shortcuts(**check.shortcuts()), context.backend.session():
            own = body(context)
    finally:
        context.builder.note(*interpretation.notes())
        context.builder.hint(*interpretation.hints(allows_tf32=check.tf32))
        if changed:
            listed = ", ".join(f"{name} = {value}" for name, value in sorted(changed.items()))
            context.builder.note(f"the subject changes global settings, which held for it alone: {listed}")
    if interpretation.reference_bits <= min(32, torch_dtype(check.float_dtype).itemsize * 8):
        context.builder.cannot_pass(
            f"the reference is a Triton kernel that rounds float64 to {interpretation.reference_bits} bits, "
            "so it is no more exact than the subject; give a reference in plain torch"
        )
    try:
        context.log.finish()
    except OSError as error:
        context.builder.note(f"its outputs could not be recorded: {error}")
    return (context.builder.result() if own is None else own).model_copy(update={"flags": turned_on | changed})


def _after_error(check: Check, builder: ResultBuilder, error: StageError, needs_subject: bool) -> Result:
    cause = error.cause
    if isinstance(cause, ImportError) and not needs_subject:
        # A module's parameters come from its code, so that was needed after all.
        try:
            _require_modules(check, Stages(check, "cpu", Execution()))
        except StageError as missing:
            cause = missing.cause
    if isinstance(cause, Skip):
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
            raise RuntimeError(problem) if devices.is_present(device) else Skip("device", problem)


def _require_modules(check: Check, stages: Stages) -> None:
    """One that is there and fails to load is an error, unless another that it may need is missing."""
    broken = []
    for module in check.requires:
        try:
            with stages.running(Actor.IMPORT, module):
                resolve.module(module)
        except StageError as error:
            cause = error.cause
            if isinstance(cause, ModuleNotFoundError) and is_within(module, cause.name or module):
                raise StageError(error.stage, Skip("module", f"requires {module}: {cause}")) from None
            broken.append(error)
    if broken:
        raise broken[0]


def _backend(check: Check, how: Execution, stages: Stages) -> Backend:
    _require_modules(check, stages)
    local = on_this_machine(check, how.recorded)
    with stages.running(Actor.START, f"the backend {check.backend}"):
        if check.is_optimizer and not check.traits.optimizers:
            raise Skip("backend", f"the backend {check.backend} does not run optimizers")
        if check.traits.cpu_only and check.device != "cpu":
            raise Skip("backend", f"the backend {check.backend} runs only on the CPU")
        try:
            backend = load_backend(local.backend, check.dtype, local.device)
        except ImportError as error:
            if not _is_absent(check.backend, error):
                raise
            raise Skip("module", f"requires the backend {check.backend}: {error}") from None
        if (obstacle := backend.obstacle()) is not None:
            raise Skip("backend", obstacle)
        backend.warm_up()
        return backend


def _is_absent(backend: str, error: ImportError) -> bool:
    """A plug-in may say so with any `ImportError`. One that has a path is about a file that was found."""
    if backend not in BACKENDS:
        return error.path is None
    return isinstance(error, ModuleNotFoundError) and "." not in (error.name or "")


def _call_log(check: Check, how: Execution, protocol: CheckProtocol, stages: Stages) -> CallLog:
    if how.recorded is not None:
        return Player(how.recorded.log, lambda: stages.where.coordinates, whole=not check.compares_devices)
    if how.record_to is not None:
        return Recorder(how.record_to, lambda: stages.where.coordinates, protocol)
    return CallLog()
