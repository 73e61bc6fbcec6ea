"""An ensemble of emulated correct kernels: the reference runs again, and each of its steps is rounded to 16 bits.

The runs come in pairs, which make the same rounding errors with opposite signs, and magnify them. Half their difference
is then a correct kernel's error. Their sum is zero, except where a decision such as a ReLU or a top-k has fallen the
other way. Magnified errors reach every decision that a real kernel could take differently.
"""

import random
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..numerics.formats import Array, Format
from .call import tensors_in
from .decompositions import decomposition
from .findings import Observer
from .private import Op
from .roundoff import Roundoff
from .rules import resampling
from .rules.registry import EXACT, rule_for
from .tracker import Args, Kwargs, Tracker

PAIRS = 6
_MAGNIFIED = 3.0
# A slice of fewer elements says too little about its noise.
_LEAST_POOLED = 8
Key = TypeVar("Key", bound=Hashable)


class Emulator(Tracker):
    """One run. It rounds each step where the tracker would bound it. `opposite` is the first run of its pair."""

    def __init__(self, roundoff: Roundoff, seed: int, opposite: "Emulator | None" = None) -> None:
        super().__init__(roundoff, Observer())
        self._rng, self._opposite = random.Random(seed), opposite
        self.is_faithful = True  # unless an op has steps that it cannot see, such as a rounded coordinate
        self.errors: list[NDArray[np.int8]] = []  # of each step, in 254ths of an ulp

    def _compute(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        rule = rule_for(op)
        result = op.run(*args, **kwargs)
        outputs = tensors_in(result)
        if self.marker is not None and op.name == "clone":
            self._round(result, self.marker)
        if rule in EXACT or not any(out.dtype == torch.float64 for out in outputs):
            return result
        formula = None if rule or op.written or op in self._decomposing else decomposition(op)
        is_opaque = rule is None and decomposition(op) is None and not op.is_pointwise
        if is_opaque or (rule is not None and rule.__module__ == resampling.__name__):
            self.is_faithful = False
        stepwise = NotImplemented if formula is None else self._decompose(op, formula, args, kwargs)
        mirrors = [] if stepwise is NotImplemented else tensors_in(stepwise)
        for position, out in enumerate(outputs):
            if len(mirrors) == len(outputs) and mirrors[position].numel() == out.numel():
                out.copy_(mirrors[position].reshape(out.shape))
            else:
                self._round(out, self.roundoff.tested)
        return result

    def _round(self, out: Tensor, fmt: Format) -> None:
        """On a grid that is stretched at random. So each pair errs in its own way, and equal values err alike."""
        if out.dtype != torch.float64:
            return
        # Through NumPy, so that autograd sees no write.
        values = out.detach().numpy()
        stretch = 2 ** self._rng.random()
        gaps = fmt.ulp(values / stretch, stretch)
        step = len(self.errors)
        earlier = [] if self._opposite is None else self._opposite.errors[step : step + 1]
        # The shapes differ once a decision has sent, say, a token to another expert.
        if earlier and earlier[0].shape == values.shape:
            error = -earlier[0]
        else:
            places = values / gaps
            error = np.asarray(np.where(np.abs(values) <= fmt.max, (np.rint(places) - places) * 254, 0), np.int8)
        self.errors.append(error)
        values += gaps * error * (_MAGNIFIED / 254)


@dataclass(frozen=True)
class Spread:
    """How correct kernels err in one output. Each array has the output's shape."""

    errors: list[Array]  # of each emulated kernel
    jumps: Array  # the square of how far decisions may move an element
    rounding: Array  # the variance of the output's own rounding

    @cached_property
    def sigma(self) -> Array:
        """Each element's standard deviation. It is infinite where a run gave no number."""
        return self.sigma_without(None)

    def sigma_without(self, member: int | None) -> Array:
        errors = [error for position, error in enumerate(self.errors) if position != member]
        variance = np.asarray(sum(error**2 for error in errors) / len(errors))
        is_known = np.isfinite(variance + self.jumps)
        # A few runs may agree by chance, so no element counts on much less than its rows and columns show.
        variance = np.maximum(variance, _pooled(np.where(is_known, variance, 0.0)) / 2)
        if variance.any():
            # Where the reference is zero by mathematics, another algorithm leaves the noise of a sum that cancels.
            variance = np.where(variance == 0, np.median(variance[variance > 0]), variance)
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
    run: Callable[[Tracker], Mapping[Key, Tensor]], exact: Mapping[Key, Tensor], roundoff: Roundoff
) -> dict[Key, Spread]:
    """The spread of each float output, or nothing if the reference cannot be emulated.

    `run` runs the reference under a tracker, and `exact` is what it gave.
    """
    wanted = {key: out.numpy() for key, out in exact.items() if out.dtype == torch.float64 and out.numel()}

    def deviations(emulator: Emulator) -> dict[Key, Array]:
        try:
            outputs = run(emulator)
        except Exception:
            # Something refuses values this near, so nothing can be said.
            outputs = {}
        found = {}
        for key, want in wanted.items():
            is_alike = key in outputs and outputs[key].shape == want.shape
            found[key] = outputs[key].numpy() - want if is_alike else np.full(want.shape, np.nan)
        return found

    errors: dict[Key, list[Array]] = {key: [] for key in wanted}
    jumps = {key: np.zeros(want.shape) for key, want in wanted.items()}
    for seed in range(PAIRS):
        first = Emulator(roundoff, seed)
        up = deviations(first)
        if not first.is_faithful:
            return {}
        down = deviations(Emulator(roundoff, seed, first))
        for key in wanted:
            errors[key].append((up[key] - down[key]) / (2 * _MAGNIFIED))
            jumps[key] += (up[key] + down[key]) ** 2 / PAIRS
    return {key: Spread(errors[key], jumps[key], roundoff.tested.ulp(wanted[key]) ** 2 / 12) for key in wanted}
