"""A sequence of calls around one sample, and the verdict on what differs from its first call."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .....inputs.sample import Sample
from .....inputs.undefined import Undefined
from .....oracle.plain import TooLarge
from .....plan.check import OutputKey, gradient_key, output_key
from .....plan.execution import Actor, Stage
from .....subjects import flags
from .....subjects.call_sequence import OWN, Checkpointing
from .....subjects.devices import is_fatal
from .....verdict.misses import index_of
from ....common.compare import identical
from ....common.execute import Context
from ....result.faults import Fault, StageError
from ...judge import Comparand, OpJudge
from ...reference import OpExpectation
from ...subject import OpSubject, Outputs
from .samples import OTHER

# The slot of the first call.
FIRST = "first"
# Times the bound. A nondeterministic kernel that is near its bound must not fail just because it ran more often.
_CLEAR_MISS = 2.0
# Of an output's largest value: a difference that no order of additions explains.
_GROSS = 0.1


class Trial:
    """Inputs lie in *slots*. A call is compared with the first one, and the oracle is asked only where they differ."""

    def __init__(
        self,
        context: Context,
        subject: OpSubject,
        judge: OpJudge,
        samples: Mapping[str, Sample],
        trusted: Collection[OutputKey],
        expected: OpExpectation | None = None,
    ) -> None:
        """Only the `trusted` outputs can fail. `expected` is of the own sample, if that has been judged."""
        self.context, self.reference, self.samples, self.trusted = context, judge.reference, samples, trusted
        self.own = samples[OWN]
        self.other = OTHER  # the name of the other values that the subject takes
        self.first: Outputs = {}
        self.is_random = False
        self._judge, self._expected = judge, expected
        self._holds: dict[str, str] = {}
        self._undefined: dict[str, Undefined] = {}
        with context.stages.running(Actor.SUBJECT):
            self._calls = subject.sequence(samples)

    @property
    def has_backward(self) -> bool:
        return bool(self.own.upstream.given)

    def begin(self) -> None:
        self.place(FIRST)
        self.first = self.call(FIRST)
        self.is_random |= self.step("is_random")

    def step(self, method: str, *args: Any) -> Any:
        """Calls a method of the `CallSequence`."""
        with self.context.stages.running(Actor.SUBJECT, calls_code=method in ("forward", "backward")):
            return getattr(self._calls, method)(*args)

    def place(self, slot: str, values: str = OWN, needs_gradient: Sequence[str] | None = None) -> None:
        self._holds[slot] = values
        if needs_gradient is None:
            self.step("place", slot, values, self.own.signature.gradients, self.own.signature.unjudged)
        else:
            self.step("place", slot, values, needs_gradient, ())

    def refill(self, slot: str, values: str = OWN, other: Collection[str] = ()) -> None:
        """The inputs in `other` get the other values."""
        self._holds[slot] = values
        self.step("refill", slot, values, dict.fromkeys(other, self.other))

    def forward(self, slot: str, *, checkpointing: Checkpointing = None, withheld: Sequence[str] = ()) -> None:
        self.step("forward", slot, checkpointing, withheld)

    def backward(self, slot: str, *, only: OutputKey | None = None, retain_graph: bool = False) -> None:
        if not self.has_backward:
            return
        check, keys = self.context.check, self.own.upstream.given if only is None else [only]
        shortcuts = check.shortcuts(backward=True)
        with nullcontext() if shortcuts == check.shortcuts() else flags.shortcuts(**shortcuts):
            self.step("backward", slot, [key.path for key in keys], retain_graph)

    def outputs(self, slot: str) -> Outputs:
        return self._taken(slot, {output_key(name): out for name, out in self.step("outputs", slot).items()})

    def gradients(self, slot: str) -> Outputs:
        if not self.has_backward:
            return {}
        outputs = [key for key in self.trusted if not key.is_gradient]
        grads = self.step("gradients", slot)
        return self._taken(slot, {gradient_key(name, outputs): grad for name, grad in grads.items()})

    def _taken(self, slot: str, tensors: Outputs) -> Outputs:
        values, device = self._holds[slot], self.context.reference_device
        if values not in self._undefined:
            self._undefined[values] = Undefined(self.context.check, self.samples[values].on(device))
        clear = self._undefined[values].cleared_where_it_fits
        return {key: clear(key, tensor.to(device)) for key, tensor in tensors.items()}

    def call(self, slot: str, *, checkpointing: Checkpointing = None, retain_graph: bool = False) -> Outputs:
        """A forward and its backward. The outputs are read first, since a backward may reuse their memory."""
        self.forward(slot, checkpointing=checkpointing)
        outputs = self.outputs(slot)
        self.backward(slot, retain_graph=retain_graph)
        return outputs | self.gradients(slot)

    def disturb(self, slot: str) -> bool:
        """A call whose results nobody reads. Says whether the subject took its inputs."""

        def call() -> None:
            self.forward(slot)
            self.backward(slot)

        return raised_by(call) is None

    def fault_in(self, again: Outputs, first: Outputs | None = None, values: str = OWN) -> Fault | None:
        """The first tensor that is wrong in `again` and right in `first`, which is by default the first call."""
        first = self.first if first is None else first
        keys = [key for key in again if key in self.trusted and key in first and not identical(first[key], again[key])]
        if not keys:
            return None
        if self.is_random:
            # The oracle cannot know what it drew, but it drew the same in both calls.
            gross = (key for key in keys if values == OWN and is_gross(first[key], again[key], _GROSS))
            return next((largest_change(key, first[key], again[key]) for key in gross), None)
        faults: list[Fault] = []
        raised_by(lambda: faults.extend(self._misses(self.samples[values], first, again, keys)))
        return next(iter(faults), None)

    def _misses(self, sample: Sample, first: Outputs, again: Outputs, keys: Sequence[OutputKey]) -> list[Fault]:
        is_own = sample is self.own
        expected = self._expected if is_own else None
        if expected is None:
            expected = self.expectation(sample, sample.upstream.given if is_own else {})
        if is_own:
            self._expected = expected
        for key in keys:
            fault = self.clear_miss(sample, expected, first | again, key)
            if fault is not None and self._judge.fault_in(self._comparand(sample, expected, first), key) is None:
                return [fault if fault.index is not None else largest_change(key, first[key], again[key])]
        return []

    def expectation(self, sample: Sample, upstream: Mapping[OutputKey, Tensor]) -> OpExpectation:
        check, device = self.context.check, self.context.reference_device
        returned = [key for key in self.first if not key.is_gradient]
        sample = replace(sample if upstream else sample.forward_only(), shares_forward=False).on(device)
        with self.context.stages.running(Actor.REFERENCE):
            return OpExpectation(check, self.reference, sample, returned, upstream, rough=True, device=device)

    def clear_miss(self, sample: Sample, expected: OpExpectation, outputs: Outputs, key: OutputKey) -> Fault | None:
        fault = self._judge.fault_in(self._comparand(sample, expected, outputs), key)
        return fault if fault is not None and (fault.ratio is None or not fault.ratio <= _CLEAR_MISS) else None

    def _comparand(self, sample: Sample, expected: OpExpectation, outputs: Outputs) -> Comparand:
        return Comparand(sample.on(self.context.reference_device), expected, False, outputs)


def raised_by(action: Callable[[], object]) -> StageError | None:
    """What the subject or the reference raises, unless the device is lost with it."""
    try:
        action()
    except StageError as error:
        if is_fatal(error.cause):
            raise
        return error
    except TooLarge as error:
        return StageError(Stage(Actor.REFERENCE), error)
    return None


def real(tensor: Tensor) -> Tensor:
    dense = tensor.to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).double()


def _changes(before: Tensor, after: Tensor) -> Tensor:
    before, after = real(before), real(after)
    is_same = (before == after) | (before.isnan() & after.isnan())
    return (after - before).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0.0)


def peak(tensor: Tensor) -> float:
    """The largest finite size."""
    return float(real(tensor).abs().nan_to_num(0.0, 0.0).max()) if tensor.numel() else 0.0


def is_gross(before: Tensor, after: Tensor, share: float) -> bool:
    return before.shape != after.shape or bool((_changes(before, after) > share * peak(before)).any())


def largest_change(key: OutputKey, before: Tensor, after: Tensor) -> Fault:
    """For a fault that no bound measures. What the tensor was before stands for the right value."""
    if before.shape != after.shape or before.is_complex() or not before.numel():
        return Fault("state", key)
    at = int(_changes(before, after).reshape(-1).argmax())
    want, got = (float(real(tensor).reshape(-1)[at]) for tensor in (before, after))
    return Fault("state", key, index=index_of(at, before.shape), got=got, want=want)
