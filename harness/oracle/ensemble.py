"""An ensemble of emulated correct kernels, and how far they stray from the reference.

The two runs of a pair make opposite errors. Half their difference is then a correct kernel's error. Their sum is zero,
except where a decision such as a ReLU or a top-k has fallen the other way.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from torch import Tensor

from ..numerics.formats import Array, flat_array
from .emulators import Emulator, Rounder
from .roundoff import Roundoff
from .tracker import Tracker

# One pair shows that most correct kernels are well within all limits. Only the whole ensemble may fail one.
PAIRS, ROUGH_PAIRS = 6, 1
# A slice of fewer elements says too little about its noise.
_LEAST_POOLED = 8
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Spread:
    """How correct kernels err in one output. Each array has the output's shape, with a last 2 if it is complex."""

    errors: list[Array]  # of each emulated kernel
    jumps: Array  # the square of how far decisions may move an element
    rounding: Array | float  # the variance of the output's own rounding
    # Where an input's rows are all equal, whole rows of errors cancel by chance, and other ones in another algorithm.
    is_vague: bool = False

    @cached_property
    def sigma(self) -> Array:
        """Each element's standard deviation. It is infinite where a run gave no number."""
        return self.sigma_without(None)

    @property
    def old_sigma(self) -> Array:
        return self.sigma

    def sigma_without(self, member: int | None) -> Array:
        errors = [error for position, error in enumerate(self.errors) if position != member]
        variance = np.zeros(self.jumps.shape)
        for error in errors:
            variance += np.square(error, dtype=np.float64)
        variance /= len(errors)
        is_known = np.isfinite(variance + self.jumps)
        # A few runs may agree by chance, so no element counts on much less than its rows and columns show.
        variance = np.maximum(variance, _pooled(np.where(is_known, variance, 0.0)) / 2)
        if variance.any() and not variance.all():
            # Where the reference is zero by mathematics, another algorithm leaves the noise of a sum that cancels.
            variance = np.where(variance == 0, np.median(variance[variance > 0]), variance)
        if self.is_vague:
            variance = 4 * np.maximum(variance, variance.mean(where=is_known) if is_known.any() else 0.0)
        return np.where(is_known, np.sqrt(variance + self.jumps + self.rounding), np.inf)


def _pooled(variance: Array) -> Array:
    """The product of each dimension's profile, which has the same means along every dimension as `variance`."""
    overall = float(variance.mean())
    fit = np.full(variance.shape, overall)
    for dim, length in enumerate(variance.shape):
        if overall and variance.size // length >= _LEAST_POOLED:
            others = tuple(other for other in range(variance.ndim) if other != dim)
            fit *= variance.mean(others, keepdims=True) / overall
    return fit


def emulate(
    run: Callable[[Tracker], Mapping[Key, Tensor]],
    exact: Mapping[Key, Tensor],
    kind: type[Emulator],
    roundoff: Roundoff,
    scalar_slack: float,
    pairs: int,
    earlier: Mapping[Key, Spread],
) -> dict[Key, Spread]:
    """The spread of each float output, or nothing if the reference cannot be emulated.

    `run` runs the reference under a tracker, and `exact` is what it gave. The `earlier` spreads, of fewer pairs, spare
    the runs of those.
    """
    floats = {key: out for key, out in exact.items() if out.is_floating_point() or out.is_complex()}
    wanted = {key: _array(out) for key, out in floats.items() if out.numel()}

    def deviations(emulator: Emulator) -> dict[Key, Array]:
        try:
            outputs = run(emulator)
        except Exception:
            # Something refuses values this near, so nothing can be said.
            outputs = {}
        found = {}
        for key, want in wanted.items():
            is_alike = key in outputs and outputs[key].shape == exact[key].shape
            found[key] = _array(outputs[key]) - want if is_alike else np.full(want.shape, np.nan)
        return found

    errors: dict[Key, list[Array]] = {key: [] for key in wanted}
    jumps = {key: np.zeros(want.shape) for key, want in wanted.items()}
    done = 0
    for key, spread in earlier.items():
        done = len(spread.errors)
        errors[key] += spread.errors
        jumps[key] += spread.jumps * done / pairs
    # These are most of a large check's memory, and the errors of 16 bits need no more.
    kept_as = np.float32 if kind is Rounder else np.float64
    for seed in range(done, pairs):
        first = kind(roundoff, scalar_slack, seed, None)
        up = deviations(first)
        if not first.is_faithful:
            return {}
        down = deviations(kind(roundoff, scalar_slack, seed, first))
        for key in wanted:
            errors[key].append(((up[key] - down[key]) / (2 * kind.magnified)).astype(kept_as))
            jumps[key] += (up[key] + down[key]) ** 2 / pairs
        del up, down
    spreads = {}
    for key, want in wanted.items():
        rounding = roundoff.tested.ulp(want) ** 2 / 12 if kind is Rounder else 0.0
        spreads[key] = Spread(errors[key], jumps[key], rounding)
    return spreads


def _array(out: Tensor) -> Array:
    return flat_array(out).reshape((*out.shape, 2) if out.is_complex() else out.shape)
