"""The reference's values for one sample, and their bounds, each computed when it is first needed."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..numerics.formats import Array, flat_array, spans, widened
from ..numerics.pieces import Extent, Pieces
from ..numerics.spacing import flat
from .casts import Casts, marking
from .emulators import Emulator, Rounder, Shaker
from .ensemble import PAIRS, ROUGH_PAIRS, Spread, emulate
from .findings import ExitWatch, Observer
from .marker import ACTIVE
from .opaque import sampled_bound
from .plain import TooLarge
from .roundoff import OPERANDS, UNVERIFIED_ABOVE, Roundoff
from .tracker import Tracker

# Two matmuls, or six sums.
_DEEP = 6
# A matmul and a sum. The statistics miss a few wrong elements, so those need a bound that says something.
_DEEP_IN_16_BITS = 4
# A bound of this share of the values would hide a fault of a few times that.
_LOOSE_IN_FP32 = 2e-3

# How many of the ensemble's standard deviations one element may be off. Six kernels only estimate those, so a correct
# element's error has the long tails of Student's t.
_SIGMAS = {Rounder: 20.0, Shaker: 4.0}
# What tells one output from another. It means nothing here.
Key = TypeVar("Key", bound=Hashable)
# The whole reference, gradients included: from float64 copies of the inputs, by name, to the outputs.
Program = Callable[[dict[str, Tensor]], dict[Key, Tensor]]


@contextmanager
def float64_by_default() -> Iterator[None]:
    """The setting in which references run. Attention takes its plain path, since a fused kernel hides its steps."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.set_default_dtype(default)


class Expectation(Generic[Key]):
    """Runs `program` on exactly the values in `inputs`, which must already be rounded as the subject's are.

    `special` marks the `extreme` and `nonfinite` suites, and `hyper` names the inputs that are hyper-parameters.
    `scalar_slack` is a relative error to allow in the program's Python floats. `typical` values are unlike each other
    enough for their errors to be independent, which a deep graph's sampled bound rests on. A `rough` expectation
    emulates only one kernel, so whatever does not clearly pass must be judged again by its `thorough` twin. Unless it
    `affords_ensemble`, whatever needs the whole one raises `TooLarge`. With `repeats`, an input's rows are all equal.
    """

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
    ) -> None:
        self._device = torch.device(device)
        self.affords_ensemble = affords_ensemble
        self._typical, self._textbook, self._repeats = typical, textbook, repeats
        self._pairs, self._has_emulated = ROUGH_PAIRS if rough else PAIRS, False
        self.dtype, self.special, self.tf32 = dtype, special, tf32
        self._program, self._inputs, self._hyper, self._scalar_slack = program, inputs, hyper, scalar_slack
        self.outputs, bounds, tracker = self._trace(program, "fp32")
        # Replaced by another record if a bound that is computed later adds a note.
        self.findings = tracker.observer.findings
        self.values = {key: flat(out) for key, out in self.outputs.items()}
        self.old_values = {key: values.numpy() for key, values in self.values.items()}
        self._extents: dict[Key, Extent] = {}
        self._spreads: dict[int, dict[Key, Spread]] = {}  # by the number of pairs. The twins share this
        self._derived = {"fp32": bounds}
        self._bounds: dict[str, dict[Key, Array]] = {}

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
    def _thorough_twin(self) -> Self:
        return self._twin({})

    @cached_property
    def _twin_in_16_bits(self) -> Self:
        return self._twin({"fp32": self._bounds_at("fp32")})

    def _twin(self, bounds: dict[str, dict[Key, Array]]) -> Self:
        """It shares this one's values, derived bounds and emulated kernels."""
        twin = copy.copy(self)
        twin._pairs, twin._bounds = PAIRS, bounds
        return twin

    @cached_property
    def spreads_nan(self) -> bool:
        """Whether a NaN in the reference comes from the inputs, so that the subject must have it too."""
        return any(t.is_floating_point() and bool(t.isnan().any()) for t in self._inputs.values())

    def extent(self, key: Key) -> Extent:
        if key not in self._extents:
            self._extents[key] = Extent.of(self.values[key])
        return self._extents[key]

    @cached_property
    def input_elements(self) -> int:
        """Of the largest input."""
        return max((tensor.numel() for tensor in self._inputs.values()), default=0)

    @property
    def device(self) -> torch.device:
        """Where the reference runs, and where its values and bounds are."""
        return self._device

    @property
    def replays(self) -> bool:
        """Whether further bounds and emulated kernels can be had without running the user's code again."""
        return False

    def bound(self, key: Key, level: str) -> Tensor:
        return torch.from_numpy(self.old_bound(key, level))

    def old_bound(self, key: Key, level: str) -> Array:
        """How far from its reference each element of an output may be, before it is rounded to its dtype."""
        return self._bounds_at(level)[key]

    def _bounds_at(self, level: str) -> dict[Key, Array]:
        if level not in self._derived:
            self._derived[level] = self._trace(self._program, level)[1]
        if level not in self._bounds:
            self._bounds[level] = self._adjusted(level, self._tightened(level, self._derived[level]))
        return self._bounds[level]

    @property
    def spreads(self) -> dict[Key, Spread]:
        """How kernels that round to 16 bits would err in each float output. Empty if they cannot be emulated."""
        findings = self.findings
        is_followed = not (findings.has_complex or findings.left_torch or findings.random_note)
        if not (self._typical and is_followed and self.dtype.itemsize == 2):
            return {}
        if self._pairs not in self._spreads:
            earlier = self._spreads.get(ROUGH_PAIRS, {})
            self._spreads[self._pairs] = self._emulate(Rounder, self._roundoff("low"), earlier)
        return self._spreads[self._pairs]

    def _emulate(self, kind: type[Emulator], roundoff: Roundoff, earlier: dict[Key, Spread]) -> dict[Key, Spread]:
        if self._pairs == PAIRS and not self.affords_ensemble:
            raise TooLarge
        self._has_emulated = True
        with np.errstate(all="ignore"):
            run = partial(self._run, self._program)
            spreads = emulate(run, self.outputs, kind, roundoff, self._scalar_slack, self._pairs, earlier)
        return {key: replace(spread, is_vague=self._repeats) for key, spread in spreads.items()}

    def _adjusted(self, level: str, bounds: dict[Key, Array]) -> dict[Key, Array]:
        """For a subclass that knows what the outputs are."""
        return bounds

    @property
    def is_deep(self) -> bool:
        return self.findings.depth >= _DEEP

    def _roundoff(self, level: str) -> Roundoff:
        roundoff = Roundoff.at(level, self.dtype, special=self.special, tf32=self.tf32, textbook=self._textbook)
        if level != OPERANDS:
            return roundoff
        findings = self.findings
        return replace(roundoff, stored_matmuls=findings.stored_matmuls, stored_joins=findings.computes_with_joined)

    def _tightened(self, level: str, bounds: dict[Key, Array]) -> dict[Key, Array]:
        """Sampled bounds, where the derived ones of a deep or a complex reference say too little."""
        findings = self.findings
        is_deep = findings.depth >= _DEEP_IN_16_BITS if level == "low" else self.is_deep
        applies = not self.special and (findings.has_complex or (self._typical and is_deep))
        loose = [key for key in bounds if applies and self._is_loose(key, bounds[key], level)]
        if not loose or findings.left_torch or level == OPERANDS:
            return bounds
        roundoff = self._roundoff(level)

        with np.errstate(all="ignore"):
            spreads, sigmas = self.spreads if roundoff.us else {}, _SIGMAS[Rounder]
            if not spreads:
                spreads = self._emulate(Shaker, roundoff, {})
                sigmas = _SIGMAS[Shaker]
            sampled = {key: sigmas * spreads[key].old_sigma.reshape(-1) for key in loose}
        kind = "complex" if findings.has_complex else "deep"
        self.findings = findings.with_note(f"the reference is {kind}, so its bound is sampled")
        floor = 2 * roundoff.sub * max(1.0, self._largest_input) + roundoff.tiny
        return bounds | {key: np.minimum(bounds[key], sampled[key] + floor) for key in loose}

    def _is_loose(self, key: Key, bound: Array, level: str) -> bool:
        if not bound.size or not (self.outputs[key].is_floating_point() or self.outputs[key].is_complex()):
            return False
        values = self.old_values[key]
        limit = _LOOSE_IN_FP32 if level == "fp32" else UNVERIFIED_ABOVE
        return bool((bound > limit * np.maximum(np.abs(values), self.extent(key).rms)).mean() > 0.5)

    def _wide_inputs(self) -> dict[str, Tensor]:
        return {name: widened(tensor) for name, tensor in self._inputs.items()}

    @cached_property
    def casts(self) -> Casts:
        """Where the program casts to 16 bits when it runs in the tested dtype, for a subclass that can tell."""
        return {}

    def _prepare(self) -> None:
        """Before each run of the program, for work that is not to be followed."""

    def _run(
        self, program: Program[Key], tracker: Tracker, inputs: dict[str, Tensor] | None = None
    ) -> dict[Key, Tensor]:
        self._prepare()
        inputs = inputs or self._wide_inputs()
        for name in self._hyper:
            tracker.shadow.mark_hyper(inputs[name])
        casts = marking(self.casts) if tracker.roundoff.operands else nullcontext()
        token = ACTIVE.set((tracker, self.dtype))
        try:
            with np.errstate(all="ignore"), float64_by_default(), ExitWatch(tracker.observer), casts, tracker:
                outputs = program(inputs)
        finally:
            ACTIVE.reset(token)
        return {key: out.detach() for key, out in outputs.items()}

    def _trace(self, program: Program[Key], level: str) -> tuple[dict[Key, Tensor], dict[Key, Array], Tracker]:
        roundoff = self._roundoff(level)
        # Only the findings of the first run are kept, and only typical samples in 16 bits are tested for bias.
        may_lean = self._typical and roundoff.tested.bits <= 16 and level == "fp32"
        tracker = Tracker(roundoff, Observer(roundoff.tested if may_lean else None), self._scalar_slack)
        outputs = self._run(program, tracker)
        errors = {key: tracker.shadow.dense(out) for key, out in outputs.items()}
        if tracker.observer.findings.left_torch:
            tracker.observer.note("the reference computes outside torch, so its bound is sampled and may be too small")
            for key, error in zip(outputs, self._sampled(program, outputs, tracker), strict=True):
                errors[key] = (errors[key] + error).nan_to_num(nan=np.inf, posinf=np.inf)
        # A kernel may multiply in another order, so that an input magnifies what an intermediate lost to underflow.
        underflow = 2 * roundoff.sub * max(1.0, self._largest_input) if roundoff.sub else 0.0
        bounds, owners = {}, Counter(error.untyped_storage().data_ptr() for error in errors.values())
        for key, error in errors.items():
            is_shared = owners[error.untyped_storage().data_ptr()] > 1 or not error.is_contiguous()
            bound = flat_array(error).copy() if is_shared else flat_array(error)
            # Hardware may flush any subnormal result to zero.
            for part in (bound[span] for span in spans(bound.size)):
                is_inexact = part > 0
                part += underflow
                np.maximum(part, roundoff.tiny / 16, out=part)
                if not is_inexact.all():
                    part[~is_inexact] = 0.0
            bounds[key] = np.repeat(bound, 2) if outputs[key].is_complex() else bound
        return outputs, bounds, tracker

    @cached_property
    def _largest_input(self) -> float:
        floats = (Pieces(tensor) for tensor in self._inputs.values() if tensor.is_floating_point())
        sizes = (np.abs(pieces[span]) for pieces in floats for span in spans(len(pieces)))
        return max((float(size.max(initial=0.0, where=np.isfinite(size))) for size in sizes), default=0.0)

    def _sampled(self, program: Program[Key], outputs: dict[Key, Tensor], tracker: Tracker) -> list[Tensor]:
        inputs, roundoff = self._wide_inputs(), tracker.roundoff

        def run(shake: Callable[[Tensor], Tensor]) -> list[Tensor]:
            shaken = {name: shake(tensor) for name, tensor in inputs.items()}
            return list(self._run(program, Tracker(roundoff, Observer(), self._scalar_slack), shaken).values())

        errors, narrow = sampled_bound(run, [*inputs.values()], [*outputs.values()], tracker.shadow.dense, roundoff)
        if narrow:
            tracker.observer.saw_narrow_values("its code outside torch")
        return [error for error in errors if error is not None]
