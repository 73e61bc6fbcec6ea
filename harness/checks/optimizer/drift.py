"""How far a whole run strays from the float64 trajectory. It informs, and never changes the verdict.

Every step can be correctly rounded and the run still useless: that is the dtype's limit, and not a fault of the code.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...inputs.scenarios import Scenario
from ...numerics.formats import Array, flat_array
from ...plan.execution import Actor
from ...results.records import Drift
from ...subjects.optimizer_run import Snapshot
from ..result.plots import short
from .reference import master_of
from .steps import Setup

# A state that has decayed to this share of its peak has no effect any more, so its relative error means nothing.
_SPENT = 1e-6
_POINTS = 24


def _side_by_side(setup: Setup, scenario: Scenario) -> Iterator[tuple[list[Snapshot], list[Snapshot]]]:
    hyper = setup.hyper(scenario, logged=False)
    exact = setup.reference(scenario, hyper).trajectory()
    with setup.stages.running(Actor.SUBJECT):
        run = setup.live(scenario, hyper)
    for step in range(1, scenario.steps + 1):
        setup.stages.where = replace(scenario.where, step=step)
        with setup.stages.running(Actor.SUBJECT):
            run.step(step, scenario.gradients(step))
            got = run.snapshots()
        with setup.stages.running(Actor.REFERENCE):
            want = next(exact)
        yield got, want


def _weights(setup: Setup, snapshots: Sequence[Snapshot]) -> Array:
    return np.concatenate([flat_array(now[master_of(setup.check, now) or "param"]) for now in snapshots])


def _relative_error(got: Array, want: Array) -> float:
    """Over the finite elements."""
    finite = np.isfinite(got) & np.isfinite(want)
    size = float(np.linalg.norm(want[finite]))
    if not finite.any():
        return np.inf
    return float(np.linalg.norm((got - want)[finite])) / size if size else 0.0


def measure_drift(setup: Setup, steady: Scenario, spike: Scenario) -> Drift:
    start = weights = exact = np.concatenate([flat_array(parameter.values) for parameter in steady.parameters])
    lost = due = 0
    first_nonfinite, curve = None, []
    plotted = {round(steady.steps ** (at / _POINTS)) for at in range(_POINTS + 1)}
    for step, (got, want) in enumerate(_side_by_side(setup, steady), 1):
        previous, previous_exact = weights, exact
        weights, exact = _weights(setup, got), _weights(setup, want)
        due += int((exact != previous_exact).sum())
        lost += int(((exact != previous_exact) & (weights == previous)).sum())
        if first_nonfinite is None and not all(t.isfinite().all() for now in got for t in now.values()):
            first_nonfinite = step
        if step in plotted:
            with np.errstate(invalid="ignore"):
                curve.append((step, short(_relative_error(weights - start, exact - start))))
    with np.errstate(invalid="ignore"):
        return Drift(
            steps=steady.steps,
            update_error=_relative_error(weights - start, exact - start),
            lost_updates=lost / due if due else 0.0,
            first_nonfinite_step=first_nonfinite,
            state_error=_state_errors(setup, spike),
            curve=curve,
        )


def _state_errors(setup: Setup, spike: Scenario) -> dict[str, float]:
    peaks: dict[str, float] = {}
    errors: dict[str, float] = {}
    for (got, *_), (want, *_) in _side_by_side(setup, spike):
        states = {name: flat_array(want[name]) for name in want if name.startswith("state.") and name in got}
        sizes = {name: float(np.linalg.norm(values)) for name, values in states.items()}
        peaks, scale = peaks or sizes, float(got.get("scale", 1.0))
        errors = {
            name.removeprefix("state."): _relative_error(flat_array(got[name]) / scale, values)
            for name, values in states.items()
            if name != "state.step" and sizes[name] > _SPENT * peaks.get(name, 0.0)
        }
    return errors
