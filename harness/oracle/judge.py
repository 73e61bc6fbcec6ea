"""One output of one sample against its expectation: the grade that it earns, and where it misses its promise."""

import functools
from collections.abc import Callable

import numpy as np
from torch import Tensor

from ..spec.parts import Tolerance
from . import measures
from .expectation import Expectation
from .records import Verdict
from .sweep import Sweep
from .trial import Trial


def judge(
    got: Tensor,
    name: str,
    expected: Expectation,
    tolerance: Tolerance,
    promise: str,
    *,
    other: Tensor | None = None,
    bias: bool = False,
    graded: bool = True,
    stochastic: bool = False,
) -> Verdict:
    """Judges `got` against the reference or, given `other`, against that second implementation.

    Unless `graded`, the `low` bound is never tried, and only the ratio, the misses and `max_abs` are certain.
    """
    is_narrow = got.is_floating_point() and got.element_size() <= 2
    stochastic = stochastic and got.element_size() <= 2
    levels = ["fp32", *["tf32"] * expected.tf32, *["low"] * (graded and expected.dtype.itemsize <= 2)]
    promised = levels[-1] if promise == "low" else promise if promise in levels else "fp32"
    with_bias = bias and is_narrow and other is None and not expected.findings.has_fixed_weights

    def attempt(way: Callable[..., Verdict | None]) -> Verdict | None:
        leaning = measures.Leaning(stochastic=stochastic) if with_bias else None
        if (found := way(leaning, graded)) is not None and leaning is not None:
            # Only under `low` can outputs share the rounding of a step before the last.
            is_independent = stochastic and promise != "low"
            found.bias = leaning.bias(np.inf if is_independent else expected.findings.roundings_behind(name))
        return found

    with np.errstate(all="ignore"):
        if tolerance.derived and other is None and Sweep.applies(got, name, expected):
            sweep = Sweep(got, name, expected, stochastic)
            for level in levels[: levels.index(promised) + 1]:
                if (found := attempt(functools.partial(sweep.passes, level))) is not None:
                    return found
                if sweep.gave_up:
                    break
        trial = Trial(got, name, expected, other, stochastic)
        found = attempt(functools.partial(trial.judge, tolerance, levels, promised))
    assert found is not None
    return found
