"""What a subject is held to on one sample: derived bounds, and the emulated kernels where those say too little."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from ..numerics.pieces import spread_over
from .branches import slopes_of
from .derivation import Derivation, Forward
from .emulators import Emulator, Rounder, Shaker
from .ensemble import CLOSER_PAIRS, PAIRS, ROUGH_PAIRS, Mirroring, Spread, Spreads, emulate
from .findings import MOST_BRANCHES
from .overlap import ON_ONE_LINE
from .plain import TooLarge
from .pruning import tapes_by_output
from .roundoff import BEYOND_FP32, EXACT_IN_FP32, NEARLY_EXACT, OPERANDS, UNVERIFIED_ABOVE, Roundoff
from .sizes import LARGEST
from .tape import Tape
from .tracing import Key, Program, Tracer, float64_by_default
from .wide_bounds import is_mostly_wide, is_wide_where_large

__all__ = ["Expectation", "Forward", "Key", "Program", "float64_by_default"]

# Two matmuls, or six sums.
_DEEP = 6
# Two sums. A divergence of two nearly equal distributions is far smaller than the terms whose errors its bound adds up.
_MAY_CANCEL = 2
# A matmul and a sum. The statistics miss a few wrong elements, so those need a bound that says something.
_DEEP_IN_16_BITS = 4
# A bound of this share of the values would hide a fault of a few times that.
_LOOSE_IN_FP32 = 2e-3

# How many of the ensemble's standard deviations one element may be off. Six kernels only estimate those, so a correct
# element's error has the long tails of Student's t.
_SIGMAS = {Rounder: 20.0, Shaker: 4.0}
# An error beyond so many deviations of 16-bit kernels, scaled to fp32's roundoff, is taken for a rounding to 16 bits.
# That is a sixteenth of a deviation in bf16, and half of one in fp16. Outputs in fp32 have erred by under a thousandth.
_FP32_OVER_16_BITS = 2.0**9
# In eps of the tested dtype. A step in fp16 or tf32 is off by more.
_NEARLY_EXACT = 2.0**-7
# In roundoffs of one step.
_EXACT_IN_FP32 = 2.0
# The bound of `fp32`, scaled to a roundoff of 16 bits, is about twice that of `low` where that one is tight.
_SCALED_OVER_DERIVED = 2
# As a share of an output. The first and last tokens of a sequence have so few terms that their derived bound counts.
_FEW_ELEMENTS = 0.05
_MOST_FOR_MEDIAN = 2**12
# Times the sampled bound, where only ties make the derived one wide. Without them, that would be about as wide.
_WITHOUT_TIES = 16.0
# Of the rms. A kernel may round each addition of a short sum, as no emulated one does, and that sum may cancel.
_LEAST_FOR_SUMS = 0.05
# Why a bound is sampled, as a note says it.
_MANY_STEPS, _TIES, _SUMS = "many steps", "ties", "roundings that add up"
_TWINS = ("closer", "_thorough_twin", "_twin_in_16_bits")


class Expectation(Derivation[Key]):
    """The other keywords are those of a `Derivation`.

    A `rough` expectation emulates only one kernel, so whatever does not clearly pass must be judged again by its
    `thorough` twin. Unless it `affords_ensemble`, whatever needs the whole one raises `TooLarge`. With `repeats`, an
    input's rows are all equal.
    """

    # Its rows were picked for their errors. A decision may have gone the other way in each, which looks like a gain.
    has_picked_jumps = False

    def __init__(
        self,
        program: Program[Key],
        inputs: Mapping[str, Tensor],
        dtype: torch.dtype,
        *,
        rough: bool = False,
        repeats: bool = False,
        affords_ensemble: bool = True,
        **keywords: Any,
    ) -> None:
        super().__init__(program, inputs, dtype, **keywords)
        self.affords_ensemble, self._repeats = affords_ensemble, repeats
        self._pairs, self._has_emulated = ROUGH_PAIRS if rough else PAIRS, False
        self._pairs_in_fp32 = self._pairs
        self._spreads: dict[int, dict[Key, Spread | None]] = {}  # by the number of pairs. The twins share this
        self._slopes: dict[Key, Tensor | None] = {}  # and this
        self._bounds: dict[str, dict[Key, Tensor]] = {}

    def release(self) -> None:
        super().release()
        for found in (self._spreads, self._slopes, self._bounds):
            found.clear()
        for name in _TWINS:
            if (twin := vars(self).pop(name, None)) is not None:
                twin.release()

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
        """Of a rough one. It is rough too, but what it says of 16-bit roundings rests on a few kernels."""
        return self._twin_with_rough_fp32(CLOSER_PAIRS)

    @cached_property
    def _thorough_twin(self) -> Self:
        return self._twin(PAIRS, PAIRS, {})

    @cached_property
    def _twin_in_16_bits(self) -> Self:
        return self._twin_with_rough_fp32(PAIRS)

    def _twin_with_rough_fp32(self, pairs: int) -> Self:
        return self._twin(pairs, ROUGH_PAIRS, {"fp32": self._bounds.setdefault("fp32", {})})

    def _twin(self, pairs: int, pairs_in_fp32: int, bounds: dict[str, dict[Key, Tensor]]) -> Self:
        """It shares this one's values, derived bounds and emulated kernels."""
        twin = copy.copy(self)
        twin._pairs, twin._pairs_in_fp32, twin._bounds = pairs, pairs_in_fp32, bounds
        return twin

    @cached_property
    def with_steps_kept_wide(self) -> Self:
        """For a reference that `has_wide_steps`."""
        assert self._wide_tape is not None
        twin = copy.copy(self)
        for name in (*_TWINS, "_own_tapes"):
            vars(twin).pop(name, None)
        twin.keeps_steps_wide, twin._bounds, twin._derived = True, {}, {"fp32": self._derived["fp32"]}
        # On unusual values, a chunked kernel's matmuls may lose more than such a reference's steps.
        if self._typical:
            twin._tracer, twin._spreads = self._tracer.with_steps_of(self._wide_tape), {}
        return twin

    def bound(self, key: Key, level: str) -> Tensor:
        """How far from its reference each element of an output may be, before it is rounded to its dtype."""
        bounds = self._bounds.setdefault(level, {})
        if key not in bounds and level == BEYOND_FP32:
            bounds |= self._adjusted(level, self._beyond_fp32())
        elif key not in bounds and level == NEARLY_EXACT:
            bounds[key] = self._nearly_exact(key, _NEARLY_EXACT * torch.finfo(self.dtype).eps)
        elif key not in bounds and level == EXACT_IN_FP32:
            bounds[key] = self._nearly_exact(key, _EXACT_IN_FP32 * self._roundoff("fp32").u)
        elif key not in bounds:
            keys = self._bounded_with(key, level)
            found = self._low_without_run(key, keys) if level == "low" else None
            found = found or self._tightened(level, self._derive(level, keys))
            bounds |= self._adjusted(level, found)
        return bounds[key]

    @property
    def may_be_nearly_exact(self) -> bool:
        """Whether the bound of `fp32` needs a run of its own, which an output inside `NEARLY_EXACT` can do without."""
        is_worth_it = self._pairs_in_fp32 == ROUGH_PAIRS and self.dtype.itemsize == 2 and self._typical
        return is_worth_it and not self.findings.has_marker and self._needs_sampling_in_fp32

    def _nearly_exact(self, key: Key, share: float) -> Tensor:
        """An element may be small because its terms cancel, so it may be off by as much as the median one."""
        derived = self.derived_in_fp32(key)
        sizes = self.values[key].to(derived.dtype).abs().nan_to_num_(0.0, 0.0)
        some = sizes[spread_over(len(sizes), _MOST_FOR_MEDIAN)]
        median = some.masked_fill(some == 0, math.nan).nanmedian().nan_to_num_(0.0)
        return torch.minimum(derived, sizes.clamp_(min=median).mul_(share))

    def can_spare_fp32(self, key: Key) -> bool:
        """Whether the bound of `fp32` needs a run of its own, and a miss of `BEYOND_FP32` may stand for one of it."""
        is_worth_it = self._pairs_in_fp32 == ROUGH_PAIRS and self.dtype.itemsize == 2 and self.is_deep
        return is_worth_it and self._needs_sampling_in_fp32 and key in self.spreads

    @cached_property
    def _needs_sampling_in_fp32(self) -> bool:
        if not self.may_sample("fp32"):
            return False
        return any(self._why_wide(key, bound, "fp32") for key, bound in self._derive("fp32", [*self.outputs]).items())

    def _beyond_fp32(self) -> dict[Key, Tensor]:
        share = _FP32_OVER_16_BITS * self._roundoff("fp32").u / torch.finfo(self.dtype).eps
        found = {}
        for key, derived in self._derive("fp32", list(self.spreads)).items():
            found[key] = torch.minimum(derived, self.spreads[key].sigma.reshape(-1).to(derived.dtype) * share)
        return found

    @property
    def bound_dtype(self) -> torch.dtype:
        return self._roundoff("fp32").dtype

    def _low_without_run(self, wanted: Key, keys: list[Key]) -> dict[Key, Tensor] | None:
        """The bounds of `low`, where those of `fp32` show that the sampled ones are the tighter.

        None if that of the `wanted` output must be derived. Another, such as a logsumexp, may never be asked for.
        """
        if not (self.is_deep and self.may_sample("low")):
            return None
        found = {}
        for key, of_fp32 in self._derive("fp32", keys).items():
            bound = self._mostly_sampled(key, of_fp32) if self._may_scale_fp32 else self._sampled_alone(key, of_fp32)
            if bound is not None:
                found[key] = bound
            elif key == wanted or not self._may_scale_fp32:
                return None
        return found

    def _sampled_alone(self, key: Key, of_fp32: Tensor) -> Tensor | None:
        """If even the bound of `fp32` is wider in every element."""
        if not self._is_loose(key, of_fp32, "low") or key not in self.spreads:
            return None
        sampled = self._sampled(self.spreads[key], Rounder, self._roundoff("low"), of_fp32.dtype)
        return sampled if (of_fp32 - sampled).amin() >= 0 else None

    @property
    def _may_scale_fp32(self) -> bool:
        """Whether the bound of `fp32`, scaled to a roundoff of 16 bits, may stand for the derived one of `low`.

        It knows nothing of underflow, so it may not fail a kernel. It overstates a marked rounding, and that of a long
        sum of inputs, which attention and linear attention do not have.
        """
        findings = self.findings
        has_other_roundings = findings.quantises or findings.narrowings
        is_linear_attention = findings.has_outer_product and self.has_long_tape
        return self._pairs < PAIRS and (findings.is_attention or is_linear_attention) and not has_other_roundings

    def _mostly_sampled(self, key: Key, of_fp32: Tensor) -> Tensor | None:
        """If the derived bound would be the tighter in only a few elements. Those get the scaled one of `fp32`."""
        roundoff = self._roundoff("low")
        scaled = of_fp32 * (roundoff.us / roundoff.u)
        likely = scaled / _SCALED_OVER_DERIVED
        if not self._is_loose(key, likely, "low") or key not in self.spreads:
            return None
        sampled = self._sampled(self.spreads[key], Rounder, roundoff, of_fp32.dtype)
        if torch.count_nonzero((likely < sampled) & (likely > 0)) > _FEW_ELEMENTS * len(sampled):
            return None
        return torch.minimum(sampled, scaled, out=sampled)

    def _bounded_with(self, key: Key, level: str) -> list[Key]:
        """The outputs whose bounds come from the same run."""
        tape = self._tracer.tape
        return list(self.outputs) if tape is None or self.is_deep else tape.keys_played_with(key)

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
            roundoff = self._quick.roundoff_for(self._tracer, self._roundoff("fp32"), floats)
            self._slopes |= dict.fromkeys(forward) | slopes_of(run, floats, matmuls, roundoff)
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
        mirroring = self._mirroring(self._pairs, Rounder)
        for fewer in (ROUGH_PAIRS, CLOSER_PAIRS):
            if fewer < self._pairs and mirroring in (self._mirroring(fewer, Rounder), Mirroring.IF_CURVED):
                known = self._spreads.get(fewer, {})
                earlier |= {key: spread for key in keys if (spread := known.get(key)) is not None}
        return earlier

    def _mirroring(self, pairs: int, kind: type[Emulator]) -> Mirroring:
        """Over many steps or on unusual values, the magnified errors may grow beyond proportion. A pair shows that."""
        is_plain = self._typical and self.findings.depth < _DEEP_IN_16_BITS and not self.findings.has_decisions
        if self.may_jump and self._typical and kind is Rounder:
            return Mirroring.TIPPING
        if self.may_jump or self.findings.has_complex:
            return Mirroring.ALWAYS
        if pairs < PAIRS or is_plain:
            return Mirroring.NEVER
        return Mirroring.IF_CURVED if self._typical and kind is Rounder else Mirroring.ALWAYS

    def _emulate(
        self, kind: type[Emulator], roundoff: Roundoff, tracer: Tracer[Key], keys: list[Key], earlier: dict[Key, Spread]
    ) -> dict[Key, Spread]:
        pairs = self._pairs if roundoff.us or kind is Rounder else self._pairs_in_fp32
        if pairs > ROUGH_PAIRS and not self.affords_ensemble:
            raise TooLarge
        self._has_emulated = True
        exact = self._exact(keys)

        def emulated(roundoff: Roundoff) -> dict[Key, Spread]:
            mirroring, slack = self._mirroring(pairs, kind), tracer.scalar_slack
            excess = self.excess_of_chunks
            return emulate(tracer.run, exact, kind, roundoff, slack, pairs, earlier, mirroring=mirroring, excess=excess)

        spreads = None
        if roundoff.tested.bits == 16:
            spreads = self._quick.spreads(emulated, self._tracer, roundoff, exact)
        if spreads is None:
            spreads = emulated(roundoff)
        is_vague = self._repeats or self.excess_of_chunks >= ON_ONE_LINE
        return {key: replace(spread, is_vague=is_vague) for key, spread in spreads.items()}

    @property
    def excess_of_chunks(self) -> float:
        """Nothing cancels in a recurrence whose terms do not depend on its state."""
        excess = self.findings.excess_of_chunks
        return 1.0 if excess == 1 or self.carries_state else excess

    def _adjusted(self, level: str, bounds: dict[Key, Tensor]) -> dict[Key, Tensor]:
        """For a subclass that knows what the outputs are."""
        return bounds

    @property
    def is_deep(self) -> bool:
        return self.findings.depth >= _DEEP

    def may_sample(self, level: str) -> bool:
        """Whether that bound may come from emulated kernels, and so differ with their number."""
        findings = self.findings
        may_tie = level == "fp32" and self.may_jump and not findings.quantises
        may_be_wide = self._is_deep_for(level) or may_tie or self._may_add_up(level)
        applies = not self.special and (findings.has_complex or (self._typical and may_be_wide))
        return applies and not findings.left_torch

    def _is_deep_for(self, level: str) -> bool:
        least_depth = _DEEP_IN_16_BITS if level in ("low", OPERANDS) else _DEEP
        if level == "fp32" and not self.findings.quantises:
            least_depth = _MAY_CANCEL
        return self.findings.depth >= least_depth

    def _may_add_up(self, level: str) -> bool:
        """A shallow reference's bound is wide too where many rounded terms add up, as in a weight's gradient."""
        rounds_terms = level in ("low", OPERANDS) or (level == "fp32" and self.findings.has_marker)
        return rounds_terms and self.rounds_coarsely and self.is_followed and not self._is_deep_for(level)

    def _tightened(self, level: str, bounds: dict[Key, Tensor]) -> dict[Key, Tensor]:
        """Sampled bounds, where the derived ones say too little for one of the causes in `_why_wide`."""
        if not self.may_sample(level):
            return bounds
        causes = {key: cause for key, bound in bounds.items() if (cause := self._why_wide(key, bound, level))}
        if not causes:
            return bounds
        # A kernel that rounds only some steps errs no more than those that round all.
        adds_up = self._may_add_up(level)
        roundoff = self._roundoff("low" if level == OPERANDS or adds_up else level)
        spreads = self.spreads if roundoff.us or adds_up else {}
        kind = Rounder if all(key in spreads for key in causes) else Shaker
        if kind is Shaker:
            spreads = self._emulate(Shaker, roundoff, self._tracer, list(causes), {})
        tightened = dict(bounds)
        for key, cause in causes.items():
            sampled = self._sampled(spreads[key], kind, roundoff, bounds[key].dtype, cause)
            tightened[key] = torch.minimum(bounds[key], self._with_allowance(key, sampled, cause), out=sampled)
        return tightened

    def _why_wide(self, key: Key, derived: Tensor, level: str) -> str | None:
        """What the reference has. None if that bound is good enough."""
        findings = self.findings
        if self._may_add_up(level):
            may_help = key in self.forward or not findings.has_marker_and_kink
            return _SUMS if may_help and self._is_loose(key, derived, level) and key in self.spreads else None
        if (self._is_deep_for(level) or findings.has_complex) and self._is_loose(key, derived, level):
            return "complex numbers" if findings.has_complex else _MANY_STEPS
        # An op that rounds nothing has no sums through which a tie could widen the bound of other elements.
        may_help = level == "fp32" and self.may_jump and findings.fewest_roundings < math.inf
        if may_help and self.outputs[key].is_floating_point():
            return _TIES if is_wide_where_large(derived, self.values[key], self.extent(key).rms) else None
        return None

    def _with_allowance(self, key: Key, sampled: Tensor, cause: str) -> Tensor:
        """In place, for what a correct kernel may do and no emulated one does."""
        if cause == _TIES:
            sampled.mul_(_WITHOUT_TIES)
        if cause == _SUMS:
            sampled.clamp_(min=min(_LEAST_FOR_SUMS * self.extent(key).rms, LARGEST[sampled.dtype]))
            # Only the error rules allow for every subgradient at a kink. A marker makes their bound the wide one.
            if not self.findings.has_marker:
                sampled.add_(self.derived_in_fp32(key))
        return sampled

    def _sampled(
        self, spread: Spread, kind: type[Emulator], roundoff: Roundoff, dtype: torch.dtype, cause: str = _MANY_STEPS
    ) -> Tensor:
        self.findings = self.findings.with_note(f"the reference has {cause}, so emulated kernels set its tolerance")
        floor = 2 * roundoff.sub * max(1.0, self._tracer.range.largest) + roundoff.tiny
        return (spread.sigma.reshape(-1).to(dtype) * _SIGMAS[kind]).add_(floor)

    def _is_loose(self, key: Key, bound: Tensor, level: str) -> bool:
        if not bound.numel() or not (self.outputs[key].is_floating_point() or self.outputs[key].is_complex()):
            return False
        is_tightened_early = level == "fp32" and (self.is_deep or self.findings.has_complex)
        limit = _LOOSE_IN_FP32 if is_tightened_early else UNVERIFIED_ABOVE
        return is_mostly_wide(bound, self.values[key], self.extent(key).rms, limit)
