"""How far a whole run strays from the float64 trajectory. It informs, and never changes the verdict.

Every step can be correctly rounded and the run still useless: that is the dtype's limit, and not a fault of the code.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ...backends.stepping import Snapshot
from ...inputs.scenarios import Scenario
from ...oracle.formats import Array, flat_array
from ...results import Drift
from ..plots import short
from .bench import Bench
from .rule import master_of

# A state that has decayed to this share of its peak has no effect any more, so its relative error means nothing.
_SPENT = 1e-6
_POINTS = 24


def _side_by_side(bench: Bench, scenario: Scenario) -> Iterator[tuple[list[Snapshot], list[Snapshot]]]:
    hyper = bench.hyper(scenario, taped=False)
    exact = bench.reference(scenario, hyper).trajectory()
    with bench.stages.running("subject"):
        run = bench.live(scenario, hyper)
    for step in range(1, scenario.steps + 1):
        bench.stages.at({**scenario.where.coordinates, "step": step})
        with bench.stages.running("subject"):
            run.step(step, scenario.gradients(step))
            got = run.snapshots()
        with bench.stages.running("reference"):
            want = next(exact)
        yield got, want


def _weights(bench: Bench, snapshots: Sequence[Snapshot]) -> Array:
    return np.concatenate([flat_array(now[master_of(bench.check, now) or "param"]) for now in snapshots])


def _relative_error(got: Array, want: Array) -> float:
    """Over the finite elements."""
    finite = np.isfinite(got) & np.isfinite(want)
    size = float(np.linalg.norm(want[finite]))
    return float(np.linalg.norm((got - want)[finite])) / size if size else 0.0 if finite.any() else np.inf


def measure_drift(bench: Bench, steady: Scenario, spike: Scenario) -> Drift:
    start = weights = exact = np.concatenate([flat_array(parameter.values) for parameter in steady.parameters])
    lost = due = 0
    first_nonfinite, curve = None, []
    plotted = {round(steady.steps ** (at / _POINTS)) for at in range(_POINTS + 1)}
    for step, (got, want) in enumerate(_side_by_side(bench, steady), 1):
        previous, previous_exact = weights, exact
        weights, exact = _weights(bench, got), _weights(bench, want)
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
            state_error=_state_errors(bench, spike),
            curve=curve,
        )


def _state_errors(bench: Bench, spike: Scenario) -> dict[str, float]:
    peaks: dict[str, float] = {}
    errors: dict[str, float] = {}
    for (got, *_), (want, *_) in _side_by_side(bench, spike):
        states = {name: flat_array(want[name]) for name in want if name.startswith("state.") and name in got}
        sizes = {name: float(np.linalg.norm(values)) for name, values in states.items()}
        peaks, scale = peaks or sizes, float(got.get("scale", 1.0))
        errors = {
            name.removeprefix("state."): _relative_error(flat_array(got[name]) / scale, values)
            for name, values in states.items()
            if name != "state.step" and sizes[name] > _SPENT * peaks.get(name, 0.0)
        }
    return errors
