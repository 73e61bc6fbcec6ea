"""A recording of the ops that a reference ran, so that further runs need neither its code nor autograd.

That is quicker, and it stays right after the variables that the code reads have changed. Only a reference that takes
the same steps whatever its values are can be recorded.
"""

import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..numerics.formats import Format, widened
from . import private
from .call import map_tensors, tensors_in
from .findings import Observer
from .private import Op
from .roundoff import Roundoff
from .shadow import place
from .tracker import Args, Kwargs, Tracker

Place = tuple[int, torch.Size, tuple[int, ...]]
# These give a tensor other memory, or another meaning to its bits.
_UNRECORDABLE = frozenset({"resize_", "resize_as_", "set_", "_neg_view", "_conj", "_efficientzerotensor"})
# Of the tensors that a reference brings along, which a tape must copy.
_MOST_CONSTANT_ELEMENTS = 2**22


class _Read(NamedTuple):
    """One of a step's tensors. A slot stands for a storage, so views need no steps."""

    slot: int
    place: Place | None  # None if it is that of the tensor which filled the slot
    requires_grad: bool


@dataclass(frozen=True, slots=True)
class _Operand:
    """Stands for a tensor among a step's arguments."""

    position: int  # among the step's reads


@dataclass(slots=True)
class Step:
    op: Op
    args: Args
    kwargs: Kwargs
    reads: list[_Read]
    backward: bool
    marker: Format | None
    fills: list[tuple[int, int, Place]] = field(default_factory=list)  # a result's position, its slot and its place
    frees: list[int] = field(default_factory=list)  # the slots that nothing reads after it

    @property
    def may_write(self) -> bool:
        return bool(self.op.written) or "batch_norm" in self.op.name


@dataclass(frozen=True)
class Tape:
    steps: list[Step]
    outputs: dict[Any, _Read]
    inputs: dict[int, str]  # by slot, as the next two are
    upstream_keys: dict[int, Hashable]
    constants: dict[int, Tensor]
    written: frozenset[int]
    upstream: Mapping[Any, Tensor]  # as the subject gets them
    backward_start: int  # the first step after the upstream gradients were given
    # If the backward reads nothing that the forward made, the outputs of the forward. Each part then plays alone.
    forward_keys: frozenset[Any] | None

    def keys_played_with(self, key: Any) -> list[Any]:
        forward = self.forward_keys
        return [other for other in self.outputs if forward is None or (other in forward) == (key in forward)]

    def play(self, tracker: Tracker, wide_input: Callable[[str], Tensor], keys: Collection[Any]) -> dict[Any, Tensor]:
        """The outputs of these `keys`."""
        slots: dict[int, Tensor] = {}

        def fetch(read: _Read) -> Tensor:
            if (tensor := slots.get(read.slot)) is None:
                tensor = slots[read.slot] = self._source(read.slot, wide_input, tracker.device)
            if read.place is not None:
                offset, shape, strides = read.place
                tensor = tensor.as_strided(shape, strides, offset)
            return tensor.detach().requires_grad_() if read.requires_grad else tensor

        with private.below_autograd():
            for step in self._steps_for(keys):
                _play_step(step, tracker, [fetch(read) for read in step.reads], slots)
            return {key: fetch(self.outputs[key]) for key in keys}

    def _source(self, slot: int, wide_input: Callable[[str], Tensor], device: torch.device) -> Tensor:
        if slot in self.inputs:
            return wide_input(self.inputs[slot])
        if slot in self.upstream_keys:
            return widened(self.upstream[self.upstream_keys[slot]], device)
        return self.constants[slot].clone() if slot in self.written else self.constants[slot]

    def _steps_for(self, keys: Collection[Any]) -> list[Step]:
        forward, backward = self.steps[: self.backward_start], self.steps[self.backward_start :]
        if self.forward_keys is not None and self.forward_keys.isdisjoint(keys):
            return backward
        touched = _touched(backward) | set(self.upstream_keys)
        return forward if all(self.outputs[key].slot not in touched for key in keys) else self.steps


def _filled(value: Any, operands: list[Tensor]) -> Any:
    """Not a closure: one that calls itself is a cycle, and would keep the operands until the next collection."""
    if type(value) is _Operand:
        return operands[value.position]
    return [_filled(item, operands) for item in value] if type(value) is list else value


def _play_step(step: Step, tracker: Tracker, operands: list[Tensor], slots: dict[int, Tensor]) -> None:
    tracker.plays_backward, tracker.marker = step.backward, step.marker
    args = tuple(_filled(arg, operands) for arg in step.args)
    kwargs = {name: _filled(value, operands) for name, value in step.kwargs.items()}
    results = tensors_in(tracker.handle(step.op, args, kwargs))
    tracker.marker = None
    for position, slot, recorded in step.fills:
        result = results[position]
        slots[slot] = result if place(result) == recorded else _laid_out(result, recorded, tracker)
    for slot in step.frees:
        del slots[slot]


def _laid_out(result: Tensor, recorded: Place, tracker: Tracker) -> Tensor:
    """An emulated kernel may give its result other strides than the op did, and later reads assume the op's."""
    offset, shape, strides = recorded
    length = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    copy = result.new_empty(length).as_strided(shape, strides, offset).copy_(result)
    error = tracker.shadow.get(result)
    tracker.shadow.put(copy, None if error is None else error.clone())
    return copy


def _touched(steps: list[Step]) -> set[int]:
    """The slots that these steps fill, or may write to."""
    slots = {slot for step in steps for _, slot, _ in step.fills}
    return slots | _written(steps)


def _written(steps: list[Step]) -> set[int]:
    return {read.slot for step in steps if step.may_write for read in step.reads}


class Recorder(Tracker):
    """Follows a reference as any tracker does, and records it."""

    def __init__(self, roundoff: Roundoff, observer: Observer, scalar_slack: float, device: torch.device) -> None:
        super().__init__(roundoff, observer, scalar_slack, device)
        self._is_spoilt, self._is_inside = bool(scalar_slack), False
        self._slots: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._fillers: list[tuple[Place, torch.dtype]] = []  # of each slot
        self._steps: list[Step] = []
        self._inputs: dict[int, str] = {}
        self._upstream_keys: dict[int, Hashable] = {}
        self._upstream: dict[Hashable, Tensor] = {}
        self._constants: dict[int, Tensor] = {}
        self._constant_elements = 0
        self._backward_start: int | None = None

    def saw_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        self._inputs = {self._new_slot(tensor, tensor): name for name, tensor in inputs.items()}

    def saw_upstream(self, key: Hashable, given: Tensor, wide: Tensor) -> None:
        self._upstream_keys[self._new_slot(wide, wide)] = key
        self._upstream[key] = given
        if self._backward_start is None:
            self._backward_start = len(self._steps)

    def override_error(self, tensor: Tensor, error: Tensor) -> None:
        self._is_spoilt = True
        super().override_error(tensor, error)

    def handle(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if self._is_inside or self._is_spoilt:
            return super().handle(op, args, kwargs)
        self._is_spoilt = not _can_record(op, args)
        step = None if op.is_view or self._is_spoilt else self._step(op, args, kwargs)
        self._is_inside = True
        try:
            result = super().handle(op, args, kwargs)
        except Exception:
            # The reference may catch it, and go another way.
            self._is_spoilt = True
            raise
        finally:
            self._is_inside = False
        if step is not None:
            self._keep_step(step, tensors_in(result))
        return result

    def _step(self, op: Op, args: Args, kwargs: Kwargs) -> Step | None:
        tensors = {id(tensor): tensor for tensor in tensors_in([*args, *kwargs.values()])}
        if any(tensor.layout != torch.strided for tensor in tensors.values()):
            self._is_spoilt = True
            return None
        operands = {identity: _Operand(position) for position, identity in enumerate(tensors)}

        def blanked(value: Any) -> Any:
            return map_tensors(lambda tensor: operands[id(tensor)], value)

        reads = [self._read(tensor) for tensor in tensors.values()]
        keywords = {name: blanked(value) for name, value in kwargs.items()}
        return Step(op, tuple(map(blanked, args)), keywords, reads, private.in_backward(), self.marker)

    def _keep_step(self, step: Step, results: list[Tensor]) -> None:
        for position, result in enumerate(results):
            if result.layout != torch.strided:
                self._is_spoilt = True
            elif result.untyped_storage() not in self._slots:
                step.fills.append((position, self._new_slot(result, result), place(result)))
        self._steps.append(step)

    def _new_slot(self, tensor: Tensor, filler: Tensor) -> int:
        slot = self._slots[tensor.untyped_storage()] = len(self._fillers)
        self._fillers.append((place(filler), filler.dtype))
        return slot

    def _read(self, tensor: Tensor) -> _Read:
        if (slot := self._slots.get(tensor.untyped_storage())) is None:
            slot = self._constant(tensor)
        (filler_place, dtype), own = self._fillers[slot], place(tensor)
        self._is_spoilt |= dtype != tensor.dtype
        return _Read(slot, None if own == filler_place else own, tensor.requires_grad)

    def _constant(self, tensor: Tensor) -> int:
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._constant_elements += length
        self._is_spoilt |= self._constant_elements > _MOST_CONSTANT_ELEMENTS
        whole = tensor if self._is_spoilt else tensor.detach().as_strided((length,), (1,), 0).clone()
        slot = self._new_slot(tensor, whole)
        self._constants[slot] = whole
        return slot

    def tape(self, outputs: Mapping[Any, Tensor]) -> Tape | None:
        """None if the run cannot be played again."""
        findings = self.observer.findings
        if self._is_spoilt or findings.has_complex or findings.reads_values:
            return None
        reads = {key: self._read(out) for key, out in outputs.items()}
        if self._is_spoilt:
            return None
        steps = self._steps
        last_steps = {}
        for step in steps:
            last_steps.update(dict.fromkeys([read.slot for read in step.reads], step))
            last_steps.update(dict.fromkeys([slot for _, slot, _ in step.fills], step))
        kept = {read.slot for read in reads.values()}
        for slot, step in last_steps.items():
            if slot not in kept:
                step.frees.append(slot)
        start = len(steps) if self._backward_start is None else self._backward_start
        return Tape(
            steps=steps,
            outputs=reads,
            inputs=self._inputs,
            upstream_keys=self._upstream_keys,
            constants=self._constants,
            written=frozenset(_written(steps)),
            upstream=self._upstream,
            backward_start=start,
            forward_keys=self._forward_keys(reads, start),
        )

    def _forward_keys(self, outputs: Mapping[Any, _Read], start: int) -> frozenset[Any] | None:
        by_forward, backward = _touched(self._steps[:start]), self._steps[start:]
        if any(read.slot in by_forward for step in backward for read in step.reads):
            return None
        by_backward = _touched(backward) | set(self._upstream_keys)
        return frozenset(key for key, read in outputs.items() if read.slot not in by_backward)


def _can_record(op: Op, args: Args) -> bool:
    """Not if its results could steer the reference's code, or if it is itself a user's code."""
    if op.name == "index":
        return all(index.dtype in (torch.int32, torch.int64) for index in tensors_in(args[1]))
    return op.namespace == "aten" and not (op.is_random or op.shows_values or op.name in _UNRECORDABLE)
