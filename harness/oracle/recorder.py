"""Makes the tape of a reference while it is first followed."""

import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from . import cancelling, private
from .call import map_tensors, tensors_in
from .findings import Observer
from .idle_decisions import IdleDecisions
from .private import Op
from .roundoff import Roundoff
from .shadow import place
from .steering import Steering
from .tape import Operand, Place, Read, Slots, Step, Tape, touched, view_at, written
from .tracker import Args, Kwargs, Tracker, copies_to_itself, expansion_of

# These give a tensor other memory, or another meaning to its bits. The last one's shape depends on values.
_UNRECORDABLE = frozenset(
    {"resize_", "resize_as_", "set_", "_neg_view", "_efficientzerotensor", "_pack_padded_sequence"}
)
# Of the tensors that a reference brings along, which a tape must copy.
_MOST_CONSTANT_ELEMENTS = 2**22
_ADD_IN_PLACE = private.describe(torch.ops.aten.add_.Tensor)


class Recorder(Tracker):
    """Follows a reference as any tracker does, and records it. It adds what the forward saves to `saved`."""

    def __init__(
        self, roundoff: Roundoff, observer: Observer, scalar_slack: float, device: torch.device, saved: Slots | None
    ) -> None:
        super().__init__(roundoff, observer, scalar_slack, device)
        self._saved = saved
        self._by_forward: set[int] = set()
        self._is_spoilt, self._is_inside = bool(scalar_slack), False
        self._has_overridden_errors = False  # which no tape holds, though all steps are still seen
        self._slots: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._fillers: list[tuple[Place, torch.dtype]] = []  # of each slot
        self._steps: list[Step] = []
        self._inputs: dict[int, str] = {}
        self._upstream_keys: dict[int, Hashable] = {}
        self._upstream: dict[Hashable, Tensor] = {}
        self._constants: dict[int, Tensor] = {}
        self._constant_elements = 0
        self._backward_start: int | None = None
        self._steering, self._decisions = Steering(), IdleDecisions()

    def saw_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        self._inputs = {self._new_slot(tensor, tensor): name for name, tensor in inputs.items()}

    def saw_upstream(self, key: Hashable, given: Tensor, wide: Tensor) -> None:
        self._upstream_keys[self._new_slot(wide, wide)] = key
        self._upstream[key] = given
        if self._backward_start is None:
            self._backward_start, self._by_forward = len(self._steps), touched(self._steps)

    def saw_values_read(self, tensor: Tensor, *, is_copy: bool) -> None:
        self._is_spoilt |= not (is_copy and self._steering.are_fixed(tensor))

    def override_error(self, tensor: Tensor, error: Tensor, source: Tensor | None = None) -> None:
        self._has_overridden_errors = True
        if source is not None:
            self._decisions.flows(source, tensor)
        super().override_error(tensor, error)

    def add_to_slice(self, target: Tensor, part: Tensor) -> None:
        if self._is_recording and (step := self._step(_ADD_IN_PLACE, (target, part), {})) is not None:
            step.adds_to_slice = True
            self._steps.append(step)
            self._decisions.flows(part, target)
        super().add_to_slice(target, part)

    @property
    def _is_recording(self) -> bool:
        return not (self._is_inside or self._is_spoilt) and self.plays_backward is None

    def handle(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if not self._is_recording or copies_to_itself(op, args):
            return super().handle(op, args, kwargs)
        if op.namespace == "aten" and expansion_of(op) is not None:
            # Its own steps are recorded. In inference mode, even a `reshape` that copies comes here whole.
            return super().handle(op, args, kwargs)
        self._is_spoilt = not self._can_record(op, args, kwargs)
        step = None if op.is_view or self._is_spoilt else self._step(op, args, kwargs)
        self._is_inside, decisions_before = True, self.observer.decisions
        try:
            result = super().handle(op, args, kwargs)
        except Exception:
            # The reference may catch it, and go another way.
            self._is_spoilt = True
            raise
        finally:
            self._is_inside = False
        if step is not None:
            results = tensors_in(result)
            if step.backward and op.name in cancelling.OPS:
                step.cancels = cancelling.cancels(args[0], result, self.shadow)
            self._keep_step(step, results)
            if not self._is_spoilt:
                self._steering.follow(op, args, kwargs, results)
                decides = self.observer.decisions > decisions_before
                self._decisions.follow(op, args, kwargs, results, decides=decides, cancels=step.cancels)
        return result

    def _can_record(self, op: Op, args: Args, kwargs: Kwargs) -> bool:
        """Not if its results could steer the reference's code another way, or if it is itself a user's code."""
        if op.namespace != "aten" or op.is_random or op.name in _UNRECORDABLE:
            return False
        return not self._steering.may_vary(op, args, kwargs)

    def _step(self, op: Op, args: Args, kwargs: Kwargs) -> Step | None:
        tensors = {id(tensor): tensor for tensor in tensors_in([*args, *kwargs.values()])}
        if any(tensor.layout != torch.strided for tensor in tensors.values()):
            self._is_spoilt = True
            return None
        operands = {identity: Operand(position) for position, identity in enumerate(tensors)}

        def blanked(value: Any) -> Any:
            return map_tensors(lambda tensor: operands[id(tensor)], value)

        reads = [self._read(tensor) for tensor in tensors.values()]
        for read, tensor in zip(reads, tensors.values(), strict=True):
            if self._saved is not None and read.slot in self._by_forward and not self._is_spoilt:
                where, dtype = self._fillers[read.slot]
                self._saved[read.slot] = view_at(tensor.detach(), where, is_complex=dtype.is_complex)
        keywords = {name: blanked(value) for name, value in kwargs.items()}
        return Step(op, tuple(map(blanked, args)), keywords, reads, private.in_backward(), self.marker)

    def _keep_step(self, step: Step, results: list[Tensor]) -> None:
        for position, result in enumerate(results):
            if result.layout != torch.strided or result.is_conj():
                self._is_spoilt = True
            elif result.untyped_storage() not in self._slots:
                step.fills.append((position, self._new_slot(result, result), place(result)))
        self._steps.append(step)

    def _new_slot(self, tensor: Tensor, filler: Tensor) -> int:
        slot = self._slots[tensor.untyped_storage()] = len(self._fillers)
        self._fillers.append((place(filler), filler.dtype))
        return slot

    def _read(self, tensor: Tensor) -> Read:
        if (slot := self._slots.get(tensor.untyped_storage())) is None:
            slot = self._constant(tensor)
        (filler_place, dtype), own = self._fillers[slot], place(tensor)
        self._is_spoilt |= dtype.to_real() != tensor.dtype.to_real() or tensor.is_neg()
        is_filler = own == filler_place and dtype == tensor.dtype
        return Read(slot, None if is_filler else own, tensor.requires_grad, tensor.is_complex(), tensor.is_conj())

    def _constant(self, tensor: Tensor) -> int:
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._constant_elements += length
        self._is_spoilt |= self._constant_elements > _MOST_CONSTANT_ELEMENTS or tensor.is_conj()
        whole = tensor if self._is_spoilt else tensor.detach().as_strided((length,), (1,), 0).clone()
        slot = self._new_slot(tensor, whole)
        self._constants[slot] = whole
        return slot

    def decided_keys(self, outputs: Mapping[Any, Tensor]) -> frozenset[Any] | None:
        """The outputs that a decision can change. None unless every step was seen."""
        if self._is_spoilt or self.observer.findings.has_custom_backward:
            return None
        return frozenset(key for key, out in outputs.items() if self._decisions.can_change(out))

    def tape(self, outputs: Mapping[Any, Tensor]) -> Tape | None:
        """None if the run cannot be played again."""
        if self._is_spoilt or self._has_overridden_errors:
            return None
        reads = {key: self._read(out) for key, out in outputs.items()}
        if self._is_spoilt:
            return None
        steps = self._steps
        if any(step.cancels for step in steps):
            cancelling.keep_noise_of_results(steps)
        last_steps = {}
        for step in steps:
            last_steps.update(dict.fromkeys([read.slot for read in step.reads], step))
            last_steps.update(dict.fromkeys([slot for _, slot, _ in step.fills], step))
        kept = {read.slot for read in reads.values()}
        for slot, step in last_steps.items():
            if slot not in kept:
                step.frees.append(slot)
        start = len(steps) if self._backward_start is None else self._backward_start
        by_backward = touched(steps[start:]) | set(self._upstream_keys)
        return Tape(
            steps=steps,
            outputs=reads,
            inputs=self._inputs,
            upstream_keys=self._upstream_keys,
            constants=self._constants,
            written=frozenset(written(steps)),
            upstream=self._upstream,
            backward_start=start,
            gradient_keys=frozenset(key for key, read in reads.items() if read.slot in by_backward),
            saved=frozenset(self._by_forward & {read.slot for step in steps[start:] for read in step.reads}),
        )
