"""An ensemble of emulated correct kernels, and how far they stray from the reference.

The two runs of a pair make opposite errors. Half their difference is then a correct kernel's error. Their sum is zero,
except where a decision such as a ReLU or a top-k has fallen the other way. Where the reference has no decisions, one
run of each pair is mostly enough.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from enum import Enum, auto
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..numerics.memory import unwritten
from .blocks import matching_views
from .emulators import Emulator, Rounder
from .roundoff import Roundoff
from .spread import Spread
from .ties import allow_other_choices, allow_other_rows
from .tipping import TURNS, even_out_rows
from .tracker import Tracker

__all__ = ["CLOSER_PAIRS", "PAIRS", "ROUGH_PAIRS", "Mirroring", "Spread", "Spreads", "emulate"]

# One pair shows that most correct kernels are well within all limits. Only the whole ensemble may fail one.
PAIRS, ROUGH_PAIRS = 6, 1
# A row's elements share some roundings, and in one of many rows a lone kernel is nearly right in those by chance.
CLOSER_PAIRS = 3
# Sums of squares of larger ones would overflow, so those count as unknown.
_LARGEST_ERROR = 1e145
# As shares of a kernel's errors. The two runs of a pair in an ordinary block have 0.2 to 0.6 of those in common.
_MOST_CURVED, _MOST_CURVED_AT_PEAK = 0.75, 2.0
Key = TypeVar("Key", bound=Hashable)


class Mirroring(Enum):
    """Which pairs get their second run."""

    NEVER = auto()
    IF_CURVED = auto()  # the last does, and the others only if its errors have grown beyond proportion
    ALWAYS = auto()
    TIPPING = auto()  # all do, and the last three of the whole ensemble take every close decision the other way


class _Kernel(NamedTuple, Generic[Key]):
    errors: dict[Key, Tensor]
    jumps: dict[Key, Tensor | None]
    may_miss_choices: Tensor | bool

    def is_curved(self, excess: float) -> bool:
        """Whether its two runs have about as much in common as they differ."""
        are_within = []
        for key, jumps in self.jumps.items():
            assert jumps is not None
            for order, most in ((2, _MOST_CURVED), (math.inf, _MOST_CURVED_AT_PEAK)):
                allowed = torch.linalg.vector_norm(self.errors[key], order) * (most / excess)
                are_within.append((torch.linalg.vector_norm(jumps, order) <= allowed) & allowed.isfinite())
        return not torch.stack(are_within).all()

    def scale_jumps(self, factor: float) -> None:
        for jumps in self.jumps.values():
            if jumps is not None:
                jumps.mul_(factor)


class Spreads(Mapping[Key, Spread]):
    """Each is emulated when it is asked for. `find` gives None for one of the `keys` that has no spread."""

    def __init__(self, keys: Collection[Key], find: Callable[[Key], Spread | None]) -> None:
        self._keys, self._find = keys, find

    def __getitem__(self, key: Key) -> Spread:
        if key not in self._keys or (spread := self._find(key)) is None:
            raise KeyError(key)
        return spread

    def __iter__(self) -> Iterator[Key]:
        return (key for key in self._keys if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def emulate(
    run: Callable[[Tracker], Mapping[Key, Tensor]],
    exact: Mapping[Key, Tensor],
    kind: type[Emulator],
    roundoff: Roundoff,
    scalar_slack: float,
    pairs: int,
    earlier: Mapping[Key, Spread],
    *,
    mirroring: Mirroring = Mirroring.ALWAYS,
    excess: float = 1.0,
) -> dict[Key, Spread]:
    """The spread of each float output, or nothing if the reference cannot be emulated.

    `run` runs the reference under a tracker, and `exact` is what it gave. The `earlier` spreads, of fewer pairs, spare
    the runs of those. A kernel with another algorithm may err `excess` times as much as these do.
    """
    floats = {key: out for key, out in exact.items() if out.is_floating_point() or out.is_complex()}
    wanted = {key: _real(out).double() for key, out in floats.items() if out.numel()}
    if not wanted:
        return {}
    # These are most of a large check's memory, and the errors of 16 bits need no more.
    kept_as = torch.float32 if kind is Rounder else torch.float64

    def deviations(emulator: Emulator, seed: int) -> dict[Key, Tensor]:
        if mirroring is Mirroring.TIPPING:
            emulator.expect_decisions(seed % TURNS if seed >= PAIRS - TURNS else None)
        try:
            outputs = run(emulator)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            # Something refuses values this near, so nothing can be said.
            outputs = {}
        found = {}
        for key, want in wanted.items():
            is_alike = key in outputs and outputs[key].shape == exact[key].shape
            found[key] = _deviation(_real(outputs[key]).to(roundoff.precision) if is_alike else None, want, kept_as)
        return found

    def kernel(seed: int, *, is_mirrored: bool) -> _Kernel[Key] | None:
        first = kind(roundoff, scalar_slack, seed, None, is_alone=not is_mirrored)
        errors = deviations(first, seed)
        if not first.is_faithful:
            return None
        down = deviations(kind(roundoff, scalar_slack, seed, first), seed) if is_mirrored else {}
        jumps = {key: _split(error, down.pop(key)) if down else _unknown(error) for key, error in errors.items()}
        for key, error in errors.items():
            error.div_(kind.magnified / excess)
            if error.dtype == torch.float64 and not error.abs().amax() <= _LARGEST_ERROR:
                jumps[key] = _infinite_at(error.abs() > _LARGEST_ERROR, error, jumps[key])
            if first.may_miss_rows and (of_output := jumps[key]) is not None:
                allow_other_rows(of_output)
        return _Kernel(errors, jumps, first.may_miss_choices)

    last = None
    is_mirrored = mirroring in (Mirroring.ALWAYS, Mirroring.TIPPING)
    if mirroring is Mirroring.IF_CURVED:
        if (last := kernel(pairs - 1, is_mirrored=True)) is None:
            return {}
        if is_mirrored := last.is_curved(excess):
            earlier = {}
        else:
            # Its jumps stand for those of all pairs.
            last.scale_jumps(math.sqrt(pairs))
    errors = {key: list(earlier[key].errors) if earlier else [] for key in wanted}
    jumps = {key: earlier[key].jumps if earlier else None for key in wanted}
    may_miss_choices = next((spread.may_miss_choices for spread in earlier.values()), False)
    for seed in range(max(map(len, errors.values())), pairs):
        one = last if last is not None and seed == pairs - 1 else kernel(seed, is_mirrored=is_mirrored)
        if one is None:
            return {}
        may_miss_choices = may_miss_choices | one.may_miss_choices
        for key in wanted:
            errors[key].append(one.errors[key])
            jumps[key] = _together(one.jumps.pop(key), jumps[key])
    for key, of_output in jumps.items():
        if of_output is not None and mirroring is Mirroring.TIPPING and pairs == PAIRS:
            even_out_rows(of_output, wanted[key], roundoff.tested.eps)
        if of_output is not None:
            allow_other_choices(of_output, may_miss_choices)
    stored_as = roundoff.tested if kind is Rounder else None
    spread = partial(Spread, stored_as=stored_as, may_miss_choices=may_miss_choices)
    return {key: spread(want, errors[key], jumps[key]) for key, want in wanted.items()}


def _real(out: Tensor) -> Tensor:
    parts = torch.view_as_real(out.resolve_conj()) if out.is_complex() else out
    return parts.detach().resolve_neg()


def _deviation(got: Tensor | None, want: Tensor, dtype: torch.dtype) -> Tensor:
    if got is None:
        return want.new_full(want.shape, math.nan, dtype=dtype)
    deviation = unwritten(want.shape, dtype, want.device)
    for ours, theirs, apart in matching_views(got, want, deviation):
        torch.sub(ours, theirs.to(ours.dtype), out=apart)
    return deviation


def _split(up: Tensor, down: Tensor) -> Tensor:
    """Turns `up` into the pair's error. Gives the size of what both runs have in common, in `down`."""
    for first, second in matching_views(up, down):
        common = first + second
        first.sub_(second).mul_(0.5).nan_to_num_(0.0, 0.0, 0.0)
        torch.abs(common, out=second).nan_to_num_(math.inf, math.inf)
    return down


def _unknown(alone: Tensor) -> Tensor | None:
    """The jumps of a run that has no second. Where it gave no number, its error becomes zero and the jump infinite."""
    if math.isfinite(alone.sum()):
        return None
    jumps = _infinite_at(~alone.isfinite(), alone, None)
    alone.nan_to_num_(0.0, 0.0, 0.0)
    return jumps


def _together(new: Tensor | None, earlier: Tensor | None) -> Tensor | None:
    """Of two kernels' jumps. It uses up the new ones."""
    if new is None or earlier is None:
        return earlier if new is None else new
    return new.hypot_(earlier)


def _infinite_at(mask: Tensor, error: Tensor, jumps: Tensor | None) -> Tensor:
    return (torch.zeros_like(error) if jumps is None else jumps).masked_fill(mask, math.inf)
