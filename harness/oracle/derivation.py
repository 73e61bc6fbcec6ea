"""The reference's values for one sample, and the bounds that the error rules give them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

import torch
from torch import Tensor

from ..numerics.formats import has_fractions
from ..numerics.pieces import Extent
from ..numerics.spacing import flat
from . import quick_values
from .casts import Casts
from .exponents import with_wide_decays, with_wide_tables, with_wide_tokens
from .findings import Findings, Observer
from .quick_values import QuickValues
from .roundoff import OPERANDS, Roundoff
from .states import steps_with_wide_states
from .tape import Step, Tape
from .tied_order import order_cancels
from .tracing import Key, Program, Trace, Tracer

_LONG_TAPE = 1024


@dataclass(frozen=True)
class Forward(Generic[Key]):
    """What an expectation can hand to one that differs only in its upstream gradients."""

    tracer: Tracer[Key]
    outputs: dict[Key, Tensor]
    bounds: dict[str, dict[Key, Tensor]]  # the derived ones, by level
    findings: Findings
    keeps_steps_wide: bool
    order_cancels: bool
    wide_steps: list[Step] | None
    quick: QuickValues[Key]


class Derivation(Generic[Key]):
    """Runs `program` on exactly the values in `inputs`, which must already be rounded as the subject's are.

    `special` marks the `extreme` and `nonfinite` suites, and `hyper` names the inputs that are hyper-parameters.
    `scalar_slack` is a relative error to allow in the program's Python floats. `typical` values are unlike each other
    enough for their errors to be independent, which a deep graph's sampled bound rests on.

    One that `keeps_forward` can hand its `Forward` on. Given such a `forward`, only the gradients are new: those for
    the `upstream` ones. Given the `steps_of` one that `replays`, it plays those on inputs of the same shapes, and
    derives no bound before it is asked for one.
    """

    # Whether an integer that an output's dtype cannot hold is to wrap around, as it does in torch and in C.
    wraps_integers = False
    # Whether its kernels keep the state of a recurrence, and some exponents, in fp32 even under `low`.
    keeps_steps_wide = False
    _order_cancels = False  # that in which it sorts equal integers
    findings: Findings  # replaced by another record if a bound that is computed later adds a note
    _tracer: Tracer[Key]

    def __init__(
        self,
        program: Program[Key],
        inputs: Mapping[str, Tensor],
        dtype: torch.dtype,
        *,
        special: bool = False,
        tf32: bool = False,
        hyper: Collection[str] = (),
        scalar_slack: float = 0.0,
        typical: bool = False,
        textbook: bool = False,
        device: str = "cpu",
        prepare: Callable[[], None] | None = None,
        keeps_forward: bool = False,
        forward: Forward[Key] | None = None,
        steps_of: "Derivation[Key] | None" = None,
        upstream: Mapping[Key, Tensor] | None = None,
    ) -> None:
        self._typical, self._textbook = typical, textbook
        self.dtype, self.special, self.tf32 = dtype, special, tf32
        if steps_of is not None:
            self._tracer = steps_of._tracer.with_inputs(program, inputs, upstream or {})
            self.keeps_steps_wide, self._order_cancels = steps_of.keeps_steps_wide, steps_of._order_cancels
            first = Trace[Key]({}, {}, steps_of.findings)
        elif forward is not None:
            self._tracer = forward.tracer.with_upstream(program, upstream or {})
            self.keeps_steps_wide, self._order_cancels = forward.keeps_steps_wide, forward.order_cancels
            self._wide_steps = forward.wide_steps
            first = self._trace_after(forward)
        else:
            self._tracer = Tracer(
                program,
                inputs,
                dtype,
                torch.device(device),
                hyper=hyper,
                scalar_slack=scalar_slack,
                prepare=prepare,
                keeps_forward=keeps_forward,
            )
            # A float64 reference seldom needs another run.
            follow = self._tracer.record if dtype.itemsize <= 4 or keeps_forward else self._tracer.trace
            first = follow(self._roundoff("fp32"), self._first_observer())
            if first.findings.sorts_equal_integers:
                self._order_cancels = order_cancels(self._tracer, self._roundoff("fp32"), first.outputs)
            if self._order_cancels:
                del first
                self._tracer.start_again()
                first = follow(self._roundoff("fp32"), self._first_observer())
        self.findings = first.findings
        # Twins share these.
        self._quick = QuickValues[Key](is_usable=self._may_suit_float32())
        if forward is not None:
            self._quick.trust_as_far_as(forward.quick)
        self._outputs, self._values = first.outputs, dict[Key, Tensor]()
        self._extents: dict[Key, Extent] = {}
        self._derived = {**(forward.bounds if forward else {}), "fp32": first.bounds}

    @property
    def outputs(self) -> dict[Key, Tensor]:
        if not self._outputs and self._tracer.tape is not None:
            self._outputs.update(self._tracer.values())
        return self._outputs

    @property
    def values(self) -> dict[Key, Tensor]:
        """The outputs, flat and in float64."""
        if not self._values:
            self._values.update({key: flat(out) for key, out in self.outputs.items()})
        return self._values

    def release(self) -> None:
        """Frees its tensors. It must be one that `replays`, so that it can make them again if they are asked for."""
        for tensors in (self._outputs, self._values, *self._derived.values()):
            tensors.clear()
        self._tracer.forget_forwards()

    def _first_observer(self) -> Observer:
        """Only the findings of the first run are kept, and only typical samples in 16 bits are tested for bias."""
        tested = self._roundoff("fp32").tested
        return Observer(tested if self._typical and tested.bits <= 16 else None)

    def hand_on(self) -> Forward[Key] | None:
        """None if an expectation for other upstream gradients must run the program again."""
        tape = self._tracer.tape
        if tape is None or not tape.gradient_keys or tape.overwrites_saved or self.findings.has_custom_backward:
            return None

        def of_forward(tensors: dict[Key, Tensor]) -> dict[Key, Tensor]:
            return {key: tensor for key, tensor in tensors.items() if key not in tape.gradient_keys}

        bounds = {level: of_forward(derived) for level, derived in self._derived.items()}
        return Forward(
            tracer=self._tracer.heir(),
            outputs=of_forward(self.outputs),
            bounds=bounds,
            findings=self.findings,
            keeps_steps_wide=self.keeps_steps_wide,
            order_cancels=self._order_cancels,
            wide_steps=self._wide_steps,
            quick=self._quick,
        )

    def _trace_after(self, forward: Forward[Key]) -> Trace[Key]:
        assert self._tracer.tape is not None
        keys = self._tracer.tape.outputs
        wanted = [key for key in keys if key not in forward.outputs]
        played = self._tracer.trace(self._roundoff("fp32"), self._first_observer(), wanted)
        outputs, bounds = played.outputs | forward.outputs, played.bounds | forward.bounds["fp32"]
        fewest = min(forward.findings.fewest_with_backward, played.findings.fewest_with_backward)
        findings = replace(forward.findings, fewest_with_backward=fewest)
        return Trace({key: outputs[key] for key in keys}, {key: bounds[key] for key in keys}, findings)

    @cached_property
    def _wide_steps(self) -> list[Step] | None:
        tape = self._tracer.tape
        return None if tape is None or self.findings.has_complex else steps_with_wide_states(tape)

    @cached_property
    def _wide_tape(self) -> Tape | None:
        """With the states of its recurrences and its exponents in fp32. None if it has neither."""
        if (tape := self._tracer.tape) is None:
            return None
        data = [slot for slot, name in tape.inputs.items() if _is_data(self._tracer.inputs[name])]
        steps = with_wide_tables(self._wide_steps or tape.steps, data) or self._wide_steps
        steps = with_wide_decays(steps or tape.steps) or steps
        if self.findings.may_be_fused_loss:
            sizes = [out.numel() for key, out in self.outputs.items() if key not in tape.gradient_keys]
            steps = with_wide_tokens(steps or tape.steps, max(sizes, default=0)) or steps
        return None if steps is None else replace(tape, steps=steps)

    @property
    def has_wide_steps(self) -> bool:
        """Whether it takes some that a good kernel keeps in fp32, though it may round all others to 16 bits."""
        return self.dtype.itemsize == 2 and self._wide_tape is not None

    @property
    def has_recurrence(self) -> bool:
        """One whose state a kernel may round, which it can only in 16 bits."""
        return self.dtype.itemsize == 2 and self.carries_state

    @property
    def carries_state(self) -> bool:
        return self._wide_steps is not None

    @property
    def may_round_terms(self) -> bool:
        """Those of a recurrence, under `operands`. For a subclass that knows whose recurrence it is."""
        return self.keeps_steps_wide

    @cached_property
    def spreads_nan(self) -> bool:
        """Whether a NaN in the reference comes from the inputs, so that the subject must have it too."""
        return any(has_fractions(t) and bool(t.isnan().any()) for t in self._tracer.inputs.values())

    def extent(self, key: Key) -> Extent:
        if key not in self._extents:
            self._extents[key] = Extent.of(self.values[key])
        return self._extents[key]

    @cached_property
    def input_elements(self) -> int:
        """Of the largest input."""
        return self._tracer.input_elements

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tracer.inputs.values())

    @property
    def device(self) -> torch.device:
        """Where the reference runs, and where its values and bounds are."""
        return self._tracer.device

    @property
    def replays(self) -> bool:
        """Whether further bounds and emulated kernels can be had without running the user's code again."""
        return self.replays_at(OPERANDS)

    def replays_at(self, level: str) -> bool:
        """The same for the bound of one level. Only the code knows the casts, which only `operands` allows."""
        return self._tracer.tape is not None and not (level == OPERANDS and self.marked_casts)

    @property
    def has_long_tape(self) -> bool:
        """As a loop over tokens gives. Its time goes to Python and not to arithmetic."""
        return self._tracer.tape is not None and len(self._tracer.tape.steps) >= _LONG_TAPE

    @property
    def is_self_contained(self) -> bool:
        """Whether the reference is known to compute all its tensors from its inputs, in torch's own ops."""
        tape = self._tracer.tape
        if tape is None or self.findings.has_custom_backward:
            return False
        return all(constant.numel() <= 1 for constant in tape.constants.values())

    def derived_in_fp32(self, key: Key) -> Tensor:
        """That output's bound by the error rules alone, which allows for every way to break a tie."""
        return self._derive("fp32", [key])[key]

    def _derive(self, level: str, keys: list[Key]) -> dict[Key, Tensor]:
        derived = self._derived.setdefault(level, {})
        if missing := [key for key in keys if key not in derived]:
            casts = self.marked_casts if level == OPERANDS else None
            bounds = self._traced_bounds(self._roundoff(level), missing, casts)
            if level == OPERANDS and self.may_round_terms and self._wide_tape is not None:
                # Only the tape knows the terms, and only the code knows the casts.
                roundoff = replace(self._roundoff("fp32"), stored_terms=True)
                of_terms = self._tracer.playing(self._wide_tape).trace(roundoff, Observer(), missing).bounds
                bounds = {key: bound + of_terms[key] for key, bound in bounds.items()}
            derived |= bounds
        return {key: derived[key] for key in keys}

    def _traced_bounds(self, roundoff: Roundoff, keys: list[Key], casts: Casts | None) -> dict[Key, Tensor]:
        tracer = self._tracer_of(keys)
        bounds = self._quick.bounds(tracer, roundoff, self._exact(keys)) if roundoff.us else None
        return bounds or tracer.trace(roundoff, Observer(), keys, casts).bounds

    def _exact(self, keys: list[Key]) -> dict[Key, Tensor]:
        return {key: self.outputs[key] for key in keys}

    def _may_suit_float32(self) -> bool:
        """A decision might fall the other way there, and a sampled bound would take its noise for the reference's."""
        tape, findings = self._tracer.tape, self.findings
        if tape is None or tape.work < quick_values.LEAST_WORK:
            return False
        is_plain = not (findings.has_marker or findings.has_opaque or findings.has_complex)
        is_usual = self._typical and self._tracer.range.is_ordinary and self.dtype.itemsize == 2 and not self.tf32
        return is_plain and is_usual and not self.may_jump

    @property
    def suits_float32(self) -> bool:
        """Whether its steps may run in that, as far as is known so far."""
        return self._quick.is_usable

    @property
    def may_jump(self) -> bool:
        """Whether a small error may change an output by much."""
        return self.findings.has_decisions and self._tracer.decided_keys != frozenset()

    @property
    def may_select_others(self) -> bool:
        """Whether a small error may change what it picks, as a router's top-k does."""
        return self.may_jump and self.findings.selected_dim is not None

    def _tracer_of(self, keys: list[Key]) -> Tracer[Key]:
        """For a subclass that has a shorter program for some outputs."""
        return self._tracer

    def _roundoff(self, level: str) -> Roundoff:
        how = {"special": self.special, "tf32": self.tf32, "textbook": self._textbook}
        roundoff = Roundoff.at(level, self.dtype, ordinary=self._tracer.range.is_ordinary, **how)
        if self._order_cancels:
            roundoff = replace(roundoff, order_cancels=True)
        if level != OPERANDS:
            return roundoff
        findings = self.findings
        return replace(roundoff, stored_matmuls=findings.stored_matmuls, stored_joins=findings.computes_with_joined)

    @cached_property
    def casts(self) -> Casts:
        """Where the program casts to 16 bits when it runs in the tested dtype, for a subclass that can tell."""
        return {}

    @property
    def marked_casts(self) -> Casts:
        """Those of them that a run in float64 may reach. If it calls none, that spares the run which finds them."""
        return self.casts if self.findings.calls_casts or self._may_return_a_step else {}

    @property
    def _may_return_a_step(self) -> bool:
        """One from which it computes another result, for a subclass that can tell."""
        return False


def _is_data(tensor: Tensor) -> bool:
    """Positions are not, and neither is a vector of frequencies that is given in fp32."""
    return has_fractions(tensor) and (tensor.element_size() < 4 or tensor.squeeze().dim() > 1)
