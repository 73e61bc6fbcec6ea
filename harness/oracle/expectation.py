"""The reference's values for one sample, and their bounds, each computed when it is first needed."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Generic, Self

import torch
from torch import Tensor

from ..numerics.formats import has_fractions
from ..numerics.pieces import Extent
from ..numerics.spacing import flat
from .branches import slopes_of
from .casts import Casts
from .emulators import Emulator, Rounder, Shaker
from .ensemble import CLOSER_PAIRS, PAIRS, ROUGH_PAIRS, Spread, Spreads, emulate
from .findings import MOST_BRANCHES, Findings, Observer
from .plain import TooLarge
from .pruning import tapes_by_output
from .roundoff import OPERANDS, UNVERIFIED_ABOVE, Roundoff
from .sizes import LARGEST
from .states import with_wide_states
from .tape import Tape
from .tracing import Key, Program, Trace, Tracer, float64_by_default

__all__ = ["Expectation", "Forward", "Key", "Program", "float64_by_default"]

# Two matmuls, or six sums.
_DEEP = 6
# A matmul and a sum. The statistics miss a few wrong elements, so those need a bound that says something.
_DEEP_IN_16_BITS = 4
# A bound of this share of the values would hide a fault of a few times that.
_LOOSE_IN_FP32 = 2e-3

# How many of the ensemble's standard deviations one element may be off. Six kernels only estimate those, so a correct
# element's error has the long tails of Student's t.
_SIGMAS = {Rounder: 20.0, Shaker: 4.0}


@dataclass(frozen=True)
class Forward(Generic[Key]):
    """What an expectation can hand to one that differs only in its upstream gradients."""

    tracer: Tracer[Key]
    outputs: dict[Key, Tensor]
    bounds: dict[str, dict[Key, Tensor]]  # the derived ones, by level
    findings: Findings
    has_wide_states: bool


class Expectation(Generic[Key]):
    """Runs `program` on exactly the values in `inputs`, which must already be rounded as the subject's are.

    `special` marks the `extreme` and `nonfinite` suites, and `hyper` names the inputs that are hyper-parameters.
    `scalar_slack` is a relative error to allow in the program's Python floats. `typical` values are unlike each other
    enough for their errors to be independent, which a deep graph's sampled bound rests on. A `rough` expectation
    emulates only one kernel, so whatever does not clearly pass must be judged again by its `thorough` twin. Unless it
    `affords_ensemble`, whatever needs the whole one raises `TooLarge`. With `repeats`, an input's rows are all equal.

    One that `keeps_forward` can hand its `Forward` on. Given such a `forward`, only the gradients are new: those for
    the `upstream` ones.
    """

    # Whether an integer that an output's dtype cannot hold is to wrap around, as it does in torch and in C.
    wraps_integers = False
    # Whether its kernels carry the state of a recurrence in fp32, even under `low`.
    has_wide_states = False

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
        rough: bool = False,
        repeats: bool = False,
        affords_ensemble: bool = True,
        device: str = "cpu",
        prepare: Callable[[], None] | None = None,
        keeps_forward: bool = False,
        forward: Forward[Key] | None = None,
        upstream: Mapping[Key, Tensor] | None = None,
    ) -> None:
        self.affords_ensemble = affords_ensemble
        self._typical, self._textbook, self._repeats = typical, textbook, repeats
        self._pairs, self._has_emulated = ROUGH_PAIRS if rough else PAIRS, False
        self.dtype, self.special, self.tf32 = dtype, special, tf32
        if forward is None:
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
            # Wider dtypes seldom need another run.
            follow = self._tracer.record if dtype.itemsize <= 2 or keeps_forward else self._tracer.trace
            first = follow(self._roundoff("fp32"), self._first_observer())
        else:
            self._tracer = forward.tracer.with_upstream(program, upstream or {})
            self.has_wide_states = forward.has_wide_states
            first = self._trace_after(forward)
        self.outputs = first.outputs
        # Replaced by another record if a bound that is computed later adds a note.
        self.findings = first.findings
        self.values = {key: flat(out) for key, out in self.outputs.items()}
        self._extents: dict[Key, Extent] = {}
        self._spreads: dict[int, dict[Key, Spread | None]] = {}  # by the number of pairs. The twins share this
        self._derived = {**(forward.bounds if forward else {}), "fp32": first.bounds}  # and this
        self._slopes: dict[Key, Tensor | None] = {}  # and this
        self._bounds: dict[str, dict[Key, Tensor]] = {}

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
        return Forward(self._tracer, of_forward(self.outputs), bounds, self.findings, self.has_wide_states)

    def _trace_after(self, forward: Forward[Key]) -> Trace[Key]:
        assert self._tracer.tape is not None
        keys = self._tracer.tape.outputs
        wanted = [key for key in keys if key not in forward.outputs]
        played = self._tracer.trace(self._roundoff("fp32"), self._first_observer(), wanted)
        outputs, bounds = played.outputs | forward.outputs, played.bounds | forward.bounds["fp32"]
        fewest = min(forward.findings.fewest_with_backward, played.findings.fewest_with_backward)
        findings = replace(forward.findings, fewest_with_backward=fewest)
        return Trace({key: outputs[key] for key in keys}, {key: bounds[key] for key in keys}, findings)

    @property
    def is_rough(self) -> bool:
        """Whether anything that it has said rests on less than the whole ensemble."""
        return self._has_emulated and self._pairs < PAIRS

    @property
    def thorough(self) -> Self:
        """With the whole ensemble."""
        return self if self._pairs == PAIRS else self._thorough_twin

    def thorough_for(self, level: str) -> Self:
        """For an output that is held to `level`. If that allows 16 bits, the sampled `fp32` bound may stay rough."""
        return self._twin_in_16_bits if self._pairs < PAIRS and level in ("low", OPERANDS) else self.thorough

    @cached_property
    def closer(self) -> Self:
        """Of a rough one. It is rough too, and has the same bounds, but its statistics rest on a few kernels."""
        return self._twin(CLOSER_PAIRS, self._bounds)

    @cached_property
    def _thorough_twin(self) -> Self:
        return self._twin(PAIRS, {})

    @cached_property
    def _twin_in_16_bits(self) -> Self:
        return self._twin(PAIRS, {"fp32": {key: self.bound(key, "fp32") for key in self.outputs}})

    def _twin(self, pairs: int, bounds: dict[str, dict[Key, Tensor]]) -> Self:
        """It shares this one's values, derived bounds and emulated kernels."""
        twin = copy.copy(self)
        twin._pairs, twin._bounds = pairs, bounds
        return twin

    @cached_property
    def _wide_tape(self) -> Tape | None:
        tape = self._tracer.tape
        return with_wide_states(tape) if tape is not None and self.dtype.itemsize == 2 else None

    @property
    def has_recurrence(self) -> bool:
        """It is looked for only in 16 bits."""
        return self._wide_tape is not None

    @cached_property
    def with_wide_states(self) -> Self:
        """For a reference that has a recurrence."""
        assert self._wide_tape is not None
        twin = copy.copy(self)
        for name in ("closer", "_thorough_twin", "_twin_in_16_bits", "_own_tapes"):
            vars(twin).pop(name, None)
        twin.has_wide_states, twin._bounds, twin._derived = True, {}, {"fp32": self._derived["fp32"]}
        # On unusual values, a chunked kernel's matmuls may lose more than such a reference's steps.
        if self._typical:
            twin._tracer, twin._spreads = self._tracer.with_steps_of(self._wide_tape), {}
        return twin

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
        return max((tensor.numel() for tensor in self._tracer.inputs.values()), default=0)

    @property
    def device(self) -> torch.device:
        """Where the reference runs, and where its values and bounds are."""
        return self._tracer.device

    @property
    def replays(self) -> bool:
        """Whether further bounds and emulated kernels can be had without running the user's code again."""
        return self._tracer.tape is not None and not self.marked_casts

    @property
    def is_self_contained(self) -> bool:
        """Whether the reference is known to compute all its tensors from its inputs, in torch's own ops."""
        tape = self._tracer.tape
        if tape is None or self.findings.has_custom_backward:
            return False
        return all(constant.numel() <= 1 for constant in tape.constants.values())

    def bound(self, key: Key, level: str) -> Tensor:
        """How far from its reference each element of an output may be, before it is rounded to its dtype."""
        bounds = self._bounds.setdefault(level, {})
        if key not in bounds:
            keys = self._bounded_with(key, level)
            bounds |= self._adjusted(level, self._tightened(level, self._derive(level, keys)))
        return bounds[key]

    def _bounded_with(self, key: Key, level: str) -> list[Key]:
        """The outputs whose bounds come from the same run."""
        tape = self._tracer.tape
        return list(self.outputs) if tape is None or self.is_deep else tape.keys_played_with(key)

    def _derive(self, level: str, keys: list[Key]) -> dict[Key, Tensor]:
        derived = self._derived.setdefault(level, {})
        if missing := [key for key in keys if key not in derived]:
            casts = self.marked_casts if level == OPERANDS else None
            bounds = self._tracer_of(missing).trace(self._roundoff(level), Observer(), missing, casts).bounds
            if level == OPERANDS and self.has_wide_states and self._wide_tape is not None:
                # Only the tape knows the terms, and only the code knows the casts.
                roundoff = replace(self._roundoff("fp32"), stored_terms=True)
                of_terms = self._tracer.playing(self._wide_tape).trace(roundoff, Observer(), missing).bounds
                bounds = {key: bound + of_terms[key] for key, bound in bounds.items()}
            derived |= bounds
        return {key: derived[key] for key in keys}

    def _tracer_of(self, keys: list[Key]) -> Tracer[Key]:
        """For a subclass that has a shorter program for some outputs."""
        return self._tracer

    @property
    def rounds_coarsely(self) -> bool:
        """Whether a kernel rounds to 16 bits, or to a smaller format that the reference marks."""
        return self.dtype.itemsize == 2 or (self.dtype.itemsize == 4 and self.findings.marked_eps > 0)

    @property
    def spreads(self) -> Mapping[Key, Spread]:
        """How kernels that round to 16 bits would err in each float output. Empty if they cannot be emulated."""
        if not (self._typical and self.is_followed and self.rounds_coarsely):
            return {}
        return Spreads(self.outputs, self._spread)

    @property
    def is_followed(self) -> bool:
        """Whether every step of the reference is seen, and has real numbers."""
        findings = self.findings
        return not (findings.has_complex or findings.left_torch or findings.random_note)

    @property
    def needs_ceiling(self) -> bool:
        """Whether its bounds may be wider than its values, and no statistics make up for that."""
        is_deep = self.findings.depth >= _DEEP_IN_16_BITS
        return is_deep and not self._typical and self.dtype.itemsize == 2 and self.affords_ensemble

    def spread_on_any_values(self, key: Key) -> Spread | None:
        """Of the whole ensemble. Unless the values are typical, it shows only how large the worst errors are."""
        return self.thorough._spread(key)

    @cached_property
    def spreads_in_fp32(self) -> dict[Key, Spread]:
        """Of the forward, in a whole ensemble whose steps are all in fp32."""
        keys = list(self.forward)
        return self.thorough._emulate(Rounder, Roundoff.at("low", torch.float32), self._tracer_of(keys), keys, {})

    @property
    def forward(self) -> dict[Key, Tensor]:
        """The outputs that are no gradients, for a subclass that can tell."""
        return {}

    def slopes(self, key: Key) -> Tensor | None:
        """How a block's output changes with the scale of each of its matmuls. None for a gradient, or another op."""
        matmuls, forward = len(self.findings.matmul_places), self.forward
        if key not in forward or not 2 <= matmuls <= MOST_BRANCHES or self.findings.marked_eps:
            return None
        if key not in self._slopes:
            floats = {other: out for other, out in forward.items() if out.is_floating_point()}
            run = partial(self._tracer_of(list(forward)).run, keys=list(forward))
            self._slopes |= dict.fromkeys(forward) | slopes_of(run, floats, matmuls)
        return self._slopes[key]

    def emulated_with(self, key: Key) -> list[Key]:
        """The outputs whose spreads come from the same runs."""
        return [key] if self._own_tapes else list(self.outputs)

    @cached_property
    def _own_tapes(self) -> dict[Key, Tape]:
        """A deep reference's sampled bounds need the spreads of all its outputs."""
        tape = self._tracer.tape
        return {} if tape is None or self.findings.depth >= _DEEP_IN_16_BITS else tapes_by_output(tape)

    def _spread(self, key: Key) -> Spread | None:
        spreads = self._spreads.setdefault(self._pairs, {})
        if key not in spreads:
            keys = self.emulated_with(key)
            earlier = self._earlier_spreads(keys)
            tracer = self._tracer.playing(self._own_tapes[key]) if self._own_tapes else self._tracer
            spreads |= dict.fromkeys(keys) | self._emulate(Rounder, self._roundoff("low"), tracer, keys, earlier)
        return spreads[key]

    def _earlier_spreads(self, keys: list[Key]) -> dict[Key, Spread]:
        """Those of fewer kernels, from which this one's can go on."""
        earlier: dict[Key, Spread] = {}
        for fewer in (ROUGH_PAIRS, CLOSER_PAIRS):
            if fewer < self._pairs and self._is_mirrored(fewer) == self._is_mirrored(self._pairs):
                known = self._spreads.get(fewer, {})
                earlier |= {key: spread for key in keys if (spread := known.get(key)) is not None}
        return earlier

    def _is_mirrored(self, pairs: int) -> bool:
        return pairs == PAIRS or self.findings.has_decisions or self.findings.has_complex

    def _emulate(
        self, kind: type[Emulator], roundoff: Roundoff, tracer: Tracer[Key], keys: list[Key], earlier: dict[Key, Spread]
    ) -> dict[Key, Spread]:
        if self._pairs > ROUGH_PAIRS and not self.affords_ensemble:
            raise TooLarge
        self._has_emulated = True
        exact = {key: self.outputs[key] for key in keys}
        pairs, slack = self._pairs, tracer.scalar_slack
        spreads = emulate(
            tracer.run, exact, kind, roundoff, slack, pairs, earlier, is_mirrored=self._is_mirrored(pairs)
        )
        return {key: replace(spread, is_vague=self._repeats) for key, spread in spreads.items()}

    def _adjusted(self, level: str, bounds: dict[Key, Tensor]) -> dict[Key, Tensor]:
        """For a subclass that knows what the outputs are."""
        return bounds

    @property
    def is_deep(self) -> bool:
        return self.findings.depth >= _DEEP

    def _roundoff(self, level: str) -> Roundoff:
        how = {"special": self.special, "tf32": self.tf32, "textbook": self._textbook}
        roundoff = Roundoff.at(level, self.dtype, ordinary=self._tracer.range.is_ordinary, **how)
        if level != OPERANDS:
            return roundoff
        findings = self.findings
        return replace(roundoff, stored_matmuls=findings.stored_matmuls, stored_joins=findings.computes_with_joined)

    def _tightened(self, level: str, bounds: dict[Key, Tensor]) -> dict[Key, Tensor]:
        """Sampled bounds, where the derived ones of a deep or a complex reference say too little."""
        findings = self.findings
        is_deep = findings.depth >= _DEEP_IN_16_BITS if level == "low" else self.is_deep
        applies = not self.special and (findings.has_complex or (self._typical and is_deep))
        if not applies or findings.left_torch or level == OPERANDS:
            return bounds
        if not (loose := [key for key in bounds if self._is_loose(key, bounds[key], level)]):
            return bounds
        roundoff = self._roundoff(level)
        spreads, sigmas = self.spreads if roundoff.us else {}, _SIGMAS[Rounder]
        if any(key not in spreads for key in loose):
            spreads, sigmas = self._emulate(Shaker, roundoff, self._tracer, loose, {}), _SIGMAS[Shaker]
        cause = "complex numbers" if findings.has_complex else "many steps"
        self.findings = findings.with_note(f"the reference has {cause}, so emulated kernels set its tolerance")
        floor = 2 * roundoff.sub * max(1.0, self._tracer.range.largest) + roundoff.tiny
        tightened = dict(bounds)
        for key in loose:
            sampled = (spreads[key].sigma.reshape(-1).to(bounds[key].dtype) * sigmas).add_(floor)
            tightened[key] = torch.minimum(bounds[key], sampled, out=sampled)
        return tightened

    def _is_loose(self, key: Key, bound: Tensor, level: str) -> bool:
        if not bound.numel() or not (self.outputs[key].is_floating_point() or self.outputs[key].is_complex()):
            return False
        limit = _LOOSE_IN_FP32 if level == "fp32" else UNVERIFIED_ABOVE
        values = self.values[key]
        sizes = values.to(bound.dtype).abs().clamp_(min=min(self.extent(key).rms, LARGEST[bound.dtype]))
        is_wide = bound > sizes.mul_(limit)
        # Sure zeros do not count: an embedding's gradient may have little else.
        counted = torch.count_nonzero(is_wide | (values != 0))
        return int(torch.count_nonzero(is_wide)) > int(counted) / 2

    @cached_property
    def casts(self) -> Casts:
        """Where the program casts to 16 bits when it runs in the tested dtype, for a subclass that can tell."""
        return {}

    @property
    def marked_casts(self) -> Casts:
        """Those of them that a run in float64 may reach. If it calls none, that spares the run which finds them."""
        return self.casts if self.findings.calls_casts else {}
