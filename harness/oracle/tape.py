"""A recording of the ops that a reference ran, so that further runs need neither its code nor autograd.

That is quicker, and it stays right after the variables that the code reads have changed. Only a reference that takes
the same steps whatever its floats are can be recorded.
"""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..numerics.formats import Format, widened
from ..spec.quantisation import Quantisation
from . import private
from .call import tensors_in
from .private import Op
from .shadow import place
from .tracker import Args, Kwargs, Tracker

Place = tuple[int, torch.Size, tuple[int, ...]]
Slots = dict[int, Tensor]


class Read(NamedTuple):
    """One of a step's tensors. A slot stands for a storage, so views need no steps."""

    slot: int
    place: Place | None  # None if it is that of the tensor which filled the slot
    requires_grad: bool
    is_complex: bool = False  # its slot may hold pairs of real numbers, or the other way round
    is_conj: bool = False


@dataclass(frozen=True, slots=True)
class Operand:
    """Stands for a tensor among a step's arguments."""

    position: int  # among the step's reads


@dataclass(slots=True)
class Step:
    op: Op
    args: Args
    kwargs: Kwargs
    reads: list[Read]
    backward: bool
    marker: Format | Quantisation | None
    fills: list[tuple[int, int, Place]] = field(default_factory=list)  # a result's position, its slot and its place
    frees: list[int] = field(default_factory=list)  # the slots that nothing reads after it
    is_wide: bool = False  # no good kernel stores its result in 16 bits
    terms: tuple[int, ...] = ()  # the positions of the reads that a kernel may round first
    cancels: bool = False  # it gives a gradient that is zero by mathematics
    adds_to_slice: bool = False  # its first read is a slice of a gradient, to which it adds its second

    @property
    def may_write(self) -> bool:
        return bool(self.op.written) or "batch_norm" in self.op.name


@dataclass(frozen=True)
class Tape:
    steps: list[Step]
    outputs: dict[Any, Read]
    inputs: dict[int, str]  # by slot, as the next two are
    upstream_keys: dict[int, Hashable]
    constants: dict[int, Tensor]
    written: frozenset[int]
    upstream: Mapping[Any, Tensor]  # as the subject gets them
    backward_start: int  # the first step after the upstream gradients were given
    gradient_keys: frozenset[Any]  # the outputs that come from the backward
    saved: frozenset[int]  # the slots that the forward fills or writes to, and the backward reads

    @cached_property
    def work(self) -> int:
        """The elements that its steps make."""
        return sum(math.prod(shape) for step in self.steps for _, _, (_, shape, _) in step.fills)

    @cached_property
    def overwrites_saved(self) -> bool:
        return not self.saved.isdisjoint(written(self.steps[self.backward_start :]))

    def keys_played_with(self, key: Any) -> list[Any]:
        """Where the forward saves nothing, it and the backward each play alone."""
        is_gradient = key in self.gradient_keys
        return [other for other in self.outputs if self.saved or (other in self.gradient_keys) == is_gradient]

    def forward_only(self) -> "Tape":
        outputs = {key: read for key, read in self.outputs.items() if key not in self.gradient_keys}
        shorter = replace(self, steps=self.steps[: self.backward_start], outputs=outputs, upstream={})
        return replace(shorter, gradient_keys=frozenset(), saved=frozenset())

    def play(
        self, tracker: Tracker, wide_input: Callable[[str], Tensor], keys: Collection[Any], saved: Slots | None
    ) -> dict[Any, Tensor]:
        """The outputs of these `keys`.

        The forward adds what it saves to `saved`. If that is there already, gradients need no forward.
        """
        slots = dict(saved or {})

        def fetch(read: Read) -> Tensor:
            if (tensor := slots.get(read.slot)) is None:
                tensor = slots[read.slot] = self._source(read.slot, wide_input, tracker)
            if read.place is not None:
                tensor = view_at(tensor, read.place, is_complex=read.is_complex)
            tensor = tensor.conj() if read.is_conj else tensor
            return tensor.detach().requires_grad_() if read.requires_grad else tensor

        def play_steps(steps: list[Step]) -> None:
            for step in steps:
                _play_step(step, tracker, [fetch(read) for read in step.reads], slots)

        with private.below_autograd():
            if not (self.gradient_keys.issuperset(keys) and self.saved.issubset(slots)):
                play_steps(self.steps[: self.backward_start])
                if saved is not None:
                    saved.update({slot: slots[slot] for slot in self.saved})
            if not self.gradient_keys.isdisjoint(keys):
                play_steps(self.steps[self.backward_start :])
            return {key: fetch(self.outputs[key]) for key in keys}

    def _source(self, slot: int, wide_input: Callable[[str], Tensor], tracker: Tracker) -> Tensor:
        if slot in self.inputs:
            return wide_input(self.inputs[slot])
        if slot in self.upstream_keys:
            return widened(self.upstream[self.upstream_keys[slot]], tracker.device, tracker.precision)
        constant = self.constants[slot]
        if slot not in self.written:
            return constant
        return constant.to(tracker.precision if constant.dtype == torch.float64 else constant.dtype, copy=True)


def view_at(tensor: Tensor, where: Place, *, is_complex: bool) -> Tensor:
    """Of the same memory. The place counts complex numbers if the view `is_complex`."""
    offset, shape, strides = where
    tensor = tensor.conj() if tensor.is_conj() else tensor
    if is_complex and not tensor.is_complex():
        pairs = tensor.as_strided((*shape, 2), (*(2 * stride for stride in strides), 1), 2 * offset)
        return torch.view_as_complex(pairs)
    tensor = torch.view_as_real(tensor) if tensor.is_complex() and not is_complex else tensor
    return tensor.as_strided(shape, strides, offset)


def _filled(value: Any, operands: list[Tensor]) -> Any:
    """Not a closure: one that calls itself is a cycle, and would keep the operands until the next collection."""
    if type(value) is Operand:
        return operands[value.position]
    return [_filled(item, operands) for item in value] if type(value) in (list, tuple) else value


def _play_step(step: Step, tracker: Tracker, operands: list[Tensor], slots: Slots) -> None:
    tracker.plays_backward = step.backward
    for position in step.terms:
        operands[position] = tracker.stored(operands[position])
    tracker.marker, tracker.is_wide = step.marker, step.is_wide
    if step.adds_to_slice:
        tracker.add_to_slice(*operands)
        results = []
    else:
        kwargs = {name: _filled(value, operands) for name, value in step.kwargs.items()}
        results = tensors_in(tracker.handle(step.op, tuple(_filled(step.args, operands)), kwargs))
    if step.cancels:
        tracker.saw_cancelling(results[0])
    tracker.marker, tracker.is_wide = None, False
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


def touched(steps: list[Step]) -> set[int]:
    """The slots that these steps fill, or may write to."""
    slots = {slot for step in steps for _, slot, _ in step.fills}
    return slots | written(steps)


def written(steps: list[Step]) -> set[int]:
    return {read.slot for step in steps if step.may_write for read in step.reads}
