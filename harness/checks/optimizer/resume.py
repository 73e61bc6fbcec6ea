"""An optimizer that is saved and loaded must go on exactly as one that was not."""

import io
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...backends.stepping import Snapshot
from ...inputs.scenarios import RESUME_AFTER, Scenario
from ...oracle.formats import dtype_name, flat_array
from ...oracle.verdict import same
from ...spec.vocabulary import device_type
from .. import repeats
from ..tally import Tally
from .bench import Bench
from .hyper import Hyper


def check_resume(bench: Bench, scenario: Scenario) -> None:
    """Also compares two unbroken runs: where those differ, a resumed one cannot be held to either."""
    tally = bench.tally
    bench.begin(scenario, step=scenario.steps)
    hyper = bench.hyper(scenario)
    inputs = [[parameter.values for parameter in scenario.parameters], scenario.gradients(1)]
    with bench.stages.running("subject"):
        ends = bench.tape.take("resume", inputs, lambda: _ends(bench, scenario, hyper))
    pairs = zip(ends["unbroken"], ends["again"], strict=True)
    varies = [name for first, second in pairs for name in repeats.differing(tally, first, second)]
    if "resumed" not in ends:
        is_lazy = device_type(bench.check.device) == "lazy"
        cause = "lazy tensors cannot be saved" if is_lazy else "the optimizer has no load_state_dict"
        return tally.note(f"resuming was not checked, since {cause}")
    tally.answered()
    if varies:
        tally.note("the values after resuming were not checked, since two unbroken runs differ too")
    for got, want in zip(ends["resumed"], ends["unbroken"], strict=True):
        for name in want:
            _compare(tally, name, got, want[name], values=not varies)


def _ends(bench: Bench, scenario: Scenario, hyper: Hyper) -> dict[str, list[Snapshot]]:
    runs = {name: bench.live(scenario, hyper) for name in ("unbroken", "again")}
    for run in runs.values():
        for step in range(1, RESUME_AFTER + 1):
            run.step(step, scenario.gradients(step))
    unbroken = runs["unbroken"]
    if device_type(bench.check.device) != "lazy" and hasattr(unbroken.optimizers[0], "load_state_dict"):
        # Through bytes: loading the dictionary itself would share its tensors, and hide faults.
        saved = io.BytesIO()
        torch.save(unbroken.optimizers[0].state_dict(), saved)
        pairs = zip(scenario.parameters, unbroken.snapshots(), strict=True)
        midway = replace(scenario, parameters=tuple(replace(p, values=now["param"]) for p, now in pairs))
        runs["resumed"] = bench.live(midway, hyper)
        runs["resumed"].optimizers[0].load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=False))
    for run in runs.values():
        for step in range(RESUME_AFTER + 1, scenario.steps + 1):
            run.step(step, scenario.gradients(step))
    return {name: run.snapshots() for name, run in runs.items()}


def _compare(tally: Tally, name: str, resumed: Snapshot, want: Tensor, *, values: bool) -> None:
    tally.covers(name)
    got = resumed.get(name)
    if got is None or got.shape != want.shape:
        tally.fail("resume", name, detail=f"{name} is lost or reshaped by saving and loading")
    elif got.dtype != want.dtype:
        detail = f"{name} is {dtype_name(got.dtype)} after saving and loading, not {dtype_name(want.dtype)}"
        tally.fail("resume", name, detail=detail)
    elif values and not (equal := same(flat_array(got), flat_array(want))).all():
        at = int(np.argmin(equal))
        index = [int(position) for position in np.unravel_index(at, want.shape)]
        detail = f"{name} differs from the unbroken run after saving and loading"
        tally.fail("resume", name, index=index, got=flat_array(got)[at], want=flat_array(want)[at], detail=detail)
