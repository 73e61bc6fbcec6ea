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
from ..tally import Tally
from .bench import Bench


def check_resume(bench: Bench, scenario: Scenario) -> None:
    if device_type(bench.check.device) == "lazy":
        return bench.tally.note("resuming was not checked, since lazy tensors cannot be saved")
    bench.begin(scenario, step=scenario.steps)
    hyper = bench.hyper(scenario)
    with bench.stages.running("subject"):
        unbroken = bench.subject(scenario, hyper)
        if not hasattr(unbroken.optimizers[0], "load_state_dict"):
            return bench.tally.note("resuming was not checked, since the optimizer has no load_state_dict")
        for step in range(1, RESUME_AFTER + 1):
            unbroken.step(step, scenario.gradients(step))
        # Through bytes: loading the dictionary itself would share its tensors, and hide faults.
        saved = io.BytesIO()
        torch.save(unbroken.optimizers[0].state_dict(), saved)
        pairs = zip(scenario.parameters, unbroken.snapshots(), strict=True)
        midway = replace(scenario, parameters=tuple(replace(p, values=now["param"]) for p, now in pairs))
        resumed = bench.subject(midway, hyper)
        resumed.optimizers[0].load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=False))
        for run in (unbroken, resumed):
            for step in range(RESUME_AFTER + 1, scenario.steps + 1):
                run.step(step, scenario.gradients(step))
        ends = list(zip(resumed.snapshots(), unbroken.snapshots(), strict=True))
    for got, want in ends:
        for name in want:
            _compare(bench.tally, name, got, want[name])


def _compare(tally: Tally, name: str, resumed: Snapshot, want: Tensor) -> None:
    tally.covers(name)
    got = resumed.get(name)
    if got is None or got.shape != want.shape:
        tally.fail("resume", name, detail=f"{name} is lost or reshaped by saving and loading")
    elif got.dtype != want.dtype:
        detail = f"{name} is {dtype_name(got.dtype)} after saving and loading, not {dtype_name(want.dtype)}"
        tally.fail("resume", name, detail=detail)
    elif not (equal := same(flat_array(got), flat_array(want))).all():
        at = int(np.argmin(equal))
        index = [int(position) for position in np.unravel_index(at, want.shape)]
        detail = f"{name} differs from the unbroken run after saving and loading"
        tally.fail("resume", name, index=index, got=flat_array(got)[at], want=flat_array(want)[at], detail=detail)
