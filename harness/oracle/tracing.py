"""Runs a reference under a tracker, from its code or from its tape, and turns the errors into bounds."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..numerics.formats import widened
from ..spec.garbage import no_garbage_collection
from . import private
from .casts import Casts, marking
from .exits import ExitWatch
from .findings import Findings, Observer
from .marker import ACTIVE
from .opaque import sampled_bound
from .plain import Unbounded
from .recorder import Recorder
from .roundoff import Roundoff
from .sizes import extremes, range_of
from .stand_ins import StandIns
from .tape import Slots, Tape
from .tracker import Tracker

# What tells one output from another. It means nothing here.
Key = TypeVar("Key", bound=Hashable)
# The whole reference, gradients included: from float64 copies of the inputs, by name, to the outputs.
Program = Callable[[dict[str, Tensor]], dict[Key, Tensor]]
_MOST_KEPT_ELEMENTS = 2**22


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


@contextmanager
def float64_by_default(*, may_fuse: bool = False) -> Iterator[None]:
    """The setting in which references run. Attention takes its plain path, since a fused kernel hides its steps.

    A run that needs only the values `may_fuse` it, and then keeps no scores. NaN may spread differently there.
    """
    attention = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH] if may_fuse else SDPBackend.MATH
    with _default_dtype(torch.float64), sdpa_kernel(attention), private.uncompiled():
        yield


@contextmanager
def plainly(*, may_fuse: bool = False, precision: torch.dtype = torch.float64) -> Iterator[None]:
    """That setting, for a run of an op's reference that derives no bounds."""
    with float64_by_default(may_fuse=may_fuse), _default_dtype(precision), StandIns():
        yield


class Trace(NamedTuple, Generic[Key]):
    outputs: dict[Key, Tensor]
    bounds: dict[Key, Tensor]  # flat
    findings: Findings


class Tracer(Generic[Key]):
    """`prepare` is called before each run of the program, for work that is not to be followed.

    One that `keeps_forward` holds what each trace's forward saves, for the backward of another upstream gradient.
    """

    def __init__(
        self,
        program: Program[Key],
        inputs: Mapping[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
        *,
        hyper: Collection[str] = (),
        scalar_slack: float = 0.0,
        prepare: Callable[[], None] | None = None,
        keeps_forward: bool = False,
    ) -> None:
        self.inputs, self.device, self.scalar_slack = inputs, device, scalar_slack
        self._program, self._dtype, self._hyper, self._prepare = program, dtype, hyper, prepare
        self.range = range_of(inputs.values())
        self.tape: Tape | None = None
        self.decided_keys: frozenset[Key] | None = None  # the outputs that a decision can change, if that is known
        self._keeps_forward = keeps_forward
        self._forwards: dict[Roundoff, tuple[Tracker, Slots]] = {}

    @property
    def input_elements(self) -> int:
        """Of the largest input."""
        return max((tensor.numel() for tensor in self.inputs.values()), default=0)

    def with_program(self, program: Program[Key]) -> Self:
        """For one that takes the same steps, or the first of them."""
        twin = copy.copy(self)
        twin._program = program
        return twin

    def heir(self) -> Self:
        """A twin that takes the kept forwards over."""
        twin = copy.copy(self)
        self._keeps_forward = twin._keeps_forward = False
        self._forwards = {}
        return twin

    def with_upstream(self, program: Program[Key], upstream: Mapping[Key, Tensor]) -> Self:
        """For a `program` that differs only in its upstream gradients."""
        assert self.tape is not None
        twin = self.with_program(program)
        twin.tape = replace(self.tape, upstream={key: upstream[key] for key in self.tape.upstream})
        return twin

    def with_inputs(self, program: Program[Key], inputs: Mapping[str, Tensor], upstream: Mapping[Key, Tensor]) -> Self:
        """For a `program` that takes the same steps on other values. Without `upstream`, only those of the forward."""
        assert self.tape is not None
        tape = self.tape if upstream else self.tape.forward_only()
        twin = self.playing(tape).with_upstream(program, upstream)
        twin.inputs, twin.range = inputs, range_of(inputs.values())
        return twin

    def start_again(self) -> None:
        """Its next run is of the program's code."""
        self.tape = None
        self._forwards.clear()

    def forget_forwards(self) -> None:
        self._keeps_forward = False
        self._forwards.clear()

    def values(self) -> dict[Key, Tensor]:
        """The outputs, with no bounds."""
        outputs = self.run(Unbounded(Roundoff.at("fp32", self._dtype)))
        return {key: out.to(self.device) for key, out in outputs.items()}

    def playing(self, tape: Tape) -> Self:
        twin = copy.copy(self)
        twin.tape, twin._keeps_forward, twin._forwards = tape, False, {}
        return twin

    def with_steps_of(self, tape: Tape) -> Self:
        """For a tape that differs only in which steps round to 16 bits. The twin keeps forwards as this one does."""
        twin = copy.copy(self)
        twin.tape = tape
        twin._forwards = {roundoff: kept for roundoff, kept in self._forwards.items() if not roundoff.us}
        return twin

    def run(
        self, tracker: Tracker, keys: Collection[Key] | None = None, casts: Casts | None = None
    ) -> dict[Key, Tensor]:
        """The outputs, or at least those of `keys`. A kernel may round at the `casts`."""
        tracker.device = self.device
        if self.tape is None or casts:
            return self._run_code(tracker, {name: self._wide_input(name, tracker) for name in self.inputs}, casts)
        return self._play(self.tape, tracker, keys, None)

    def _play(
        self, tape: Tape, tracker: Tracker, keys: Collection[Key] | None, saved: Slots | None
    ) -> dict[Key, Tensor]:
        with _default_dtype(tracker.precision):
            return tape.play(tracker, lambda name: self._wide_input(name, tracker), keys or tape.outputs, saved)

    def _wide_input(self, name: str, tracker: Tracker) -> Tensor:
        wide = widened(self.inputs[name], self.device, tracker.precision)
        if name in self._hyper:
            tracker.shadow.mark_hyper(wide)
        return wide

    def _run_code(self, tracker: Tracker, inputs: dict[str, Tensor], casts: Casts | None = None) -> dict[Key, Tensor]:
        if self._prepare is not None:
            self._prepare()
        tracker.saw_inputs(inputs)
        marks = marking(casts) if casts else nullcontext()
        token = ACTIVE.set((tracker, self._dtype))
        try:
            with float64_by_default(), on(self.device), ExitWatch(tracker), marks, tracker:
                outputs = self._program(inputs)
        finally:
            ACTIVE.reset(token)
        return {key: out.detach() for key, out in outputs.items()}

    def record(self, roundoff: Roundoff, observer: Observer) -> Trace[Key]:
        """A trace that also makes the tape, if there can be one."""
        saved: Slots | None = {} if self._keeps_forward else None
        recorder = Recorder(roundoff, observer, self.scalar_slack, self.device, saved)
        with no_garbage_collection():
            outputs = self.run(recorder)
            self.tape = recorder.tape(outputs)
        self.decided_keys = recorder.decided_keys(outputs)
        return self._bounded(outputs, recorder, saved)

    def trace(
        self, roundoff: Roundoff, observer: Observer, keys: Collection[Key] | None = None, casts: Casts | None = None
    ) -> Trace[Key]:
        tracker = Tracker(roundoff, observer, self.scalar_slack, self.device)
        if self.tape is None or casts:
            return self._bounded(self.run(tracker, keys, casts), tracker, None)
        if roundoff in self._forwards and keys and self.tape.gradient_keys.issuperset(keys):
            tracker, kept = self._forwards.pop(roundoff)
            tracker.observer = observer
            tracker.recurrence.restart_backward()
            return self._bounded(self._play(self.tape, tracker, keys, kept), tracker, None)
        # A large forward in float32 is quick to play again, and would add to the peak of memory.
        is_worth_keeping = roundoff.precision == torch.float64 or self.input_elements <= _MOST_KEPT_ELEMENTS
        saved: Slots | None = {} if self._keeps_forward and is_worth_keeping else None
        return self._bounded(self._play(self.tape, tracker, keys, saved), tracker, saved)

    def _bounded(self, outputs: dict[Key, Tensor], tracker: Tracker, saved: Slots | None) -> Trace[Key]:
        """The tracker is kept with what its forward has `saved`, if that is given."""
        if saved and self.tape is not None and not self.tape.overwrites_saved:
            self._forwards[tracker.roundoff] = tracker, saved
        kept = [tracker.shadow.get(tensor) for tensor in (saved or {}).values()]
        roundoff, observer = tracker.roundoff, tracker.observer
        errors = {key: tracker.shadow.dense(out) for key, out in outputs.items()}
        if observer.findings.left_torch:
            observer.note("the reference computes outside torch, so its bound is sampled and may be too small")
            for key, error in zip(outputs, self._sampled(outputs, tracker), strict=True):
                errors[key] = (errors[key] + error).nan_to_num(nan=math.inf, posinf=math.inf)
        # A kernel may multiply in another order, so that an input magnifies what an intermediate lost to underflow.
        underflow = 2 * roundoff.sub * max(1.0, self.range.largest) if roundoff.sub else 0.0
        bounds, owners = (
            {},
            Counter(error.untyped_storage() for error in (*errors.values(), *kept) if error is not None),
        )
        for key, error in errors.items():
            is_shared = owners[error.untyped_storage()] > 1 or not error.is_contiguous()
            bound = error.to(self.device, memory_format=torch.contiguous_format, copy=is_shared).reshape(-1)
            # Hardware may flush any subnormal result to zero.
            _raise_inexact(bound, underflow, roundoff.tiny / 16)
            bounds[key] = bound.repeat_interleave(2) if outputs[key].is_complex() else bound
        if observer.findings.loops_over_state:
            observer.saw_overlap(tracker.recurrence.overlap.excess())
        observer.finish()
        return Trace({key: out.to(self.device) for key, out in outputs.items()}, bounds, observer.findings)

    def _sampled(self, outputs: dict[Key, Tensor], tracker: Tracker) -> list[Tensor]:
        inputs, roundoff = {name: widened(t, self.device) for name, t in self.inputs.items()}, tracker.roundoff

        def run(shake: Callable[[Tensor], Tensor]) -> list[Tensor]:
            shaken = {name: shake(tensor) for name, tensor in inputs.items()}
            return list(self._run_code(Tracker(roundoff, Observer(), self.scalar_slack, self.device), shaken).values())

        errors, narrow = sampled_bound(run, [*inputs.values()], [*outputs.values()], tracker.shadow.wide, roundoff)
        if narrow:
            tracker.observer.saw_narrow_values("its code outside torch")
        return [error for error in errors if error is not None]


@contextmanager
def on(device: torch.device) -> Iterator[None]:
    """Inside, a new tensor that names no device is made on that one."""
    if device.type == "cpu":
        yield
        return
    # Or a backward would run in the device's own thread, which does not know the active tracker.
    with device, torch.autograd.set_multithreading_enabled(False):
        yield


def _raise_inexact(bound: Tensor, by: float, at_least: float) -> None:
    """Wherever it is not zero."""
    least, most = extremes(bound)
    if not most or (least >= at_least and by <= least * 2.0**-20):
        return
    is_inexact = None if least else bound.sign()
    bound.add_(by).clamp_(min=at_least)
    if is_inexact is not None:
        bound.mul_(is_inexact)
