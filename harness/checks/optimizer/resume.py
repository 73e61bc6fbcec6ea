"""An optimizer that is saved and loaded must go on exactly as one that was not."""

import io
from dataclasses import replace

import torch
from torch import Tensor

from ...inputs.scenarios import RESUME_AFTER, Scenario
from ...numerics.formats import dtype_name
from ...numerics.spacing import flat
from ...plan.check import OutputKey
from ...plan.execution import Actor
from ...spec.vocabulary import device_type
from ...subjects.optimizer_run import Snapshot, snapshot_key
from ...verdict.misses import index_of
from ...verdict.ratios import same
from ..common.compare import differences
from ..result.faults import Fault
from .hyper import Hyper
from .steps import Setup


def check_resume(setup: Setup, scenario: Scenario) -> None:
    """Also compares two unbroken runs: where those differ, a resumed one cannot be held to either."""
    builder = setup.builder
    setup.begin(scenario, step=scenario.steps)
    hyper = setup.hyper(scenario)
    inputs = [[parameter.values for parameter in scenario.parameters], scenario.gradients(1)]
    with setup.stages.running(Actor.SUBJECT):
        finals = setup.log.take("resume", inputs, lambda: _final_snapshots(setup, scenario, hyper))
    varies = False
    for first, second in zip(finals["unbroken"], finals["again"], strict=True):
        found = differences(_keyed(first), _keyed(second))
        builder.varies(found)
        varies = varies or bool(found)
    if "resumed" not in finals:
        is_lazy = device_type(setup.check.device) == "lazy"
        cause = "lazy tensors cannot be saved" if is_lazy else "the optimizer has no load_state_dict"
        return builder.note(f"resuming was not checked, since {cause}")
    builder.answered()
    if varies:
        builder.note("the values after resuming were not checked, since two unbroken runs differ too")
    for got, want in zip(finals["resumed"], finals["unbroken"], strict=True):
        for key, tensor in _keyed(want).items():
            builder.covers(key)
            if fault := _difference(key, _keyed(got).get(key), tensor, values=not varies):
                builder.fail(fault)


def _final_snapshots(setup: Setup, scenario: Scenario, hyper: Hyper) -> dict[str, list[Snapshot]]:
    runs = {name: setup.live(scenario, hyper) for name in ("unbroken", "again")}
    for run in runs.values():
        for step in range(1, RESUME_AFTER + 1):
            run.step(step, scenario.gradients(step))
    unbroken = runs["unbroken"]
    if device_type(setup.check.device) != "lazy" and hasattr(unbroken.optimizers[0], "load_state_dict"):
        # Through bytes: loading the dictionary itself would share its tensors, and hide faults.
        saved = io.BytesIO()
        torch.save(unbroken.optimizers[0].state_dict(), saved)
        pairs = zip(scenario.parameters, unbroken.snapshots(), strict=True)
        midway = replace(scenario, parameters=tuple(replace(p, values=now["param"]) for p, now in pairs))
        runs["resumed"] = setup.live(midway, hyper)
        runs["resumed"].optimizers[0].load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=False))
    for run in runs.values():
        for step in range(RESUME_AFTER + 1, scenario.steps + 1):
            run.step(step, scenario.gradients(step))
    return {name: run.snapshots() for name, run in runs.items()}


def _keyed(snapshot: Snapshot) -> dict[OutputKey, Tensor]:
    return {snapshot_key(name): tensor for name, tensor in snapshot.items()}


def _difference(key: OutputKey, got: Tensor | None, want: Tensor, *, values: bool) -> Fault | None:
    if got is None or got.shape != want.shape:
        return Fault("resume", key, f"{key} is lost or reshaped by saving and loading")
    if got.dtype != want.dtype:
        detail = f"{key} is {dtype_name(got.dtype)} after saving and loading, not {dtype_name(want.dtype)}"
        return Fault("resume", key, detail)
    if values and not (equal := same(flat(got), flat(want))).all():
        at = int(equal.byte().argmin())
        index = index_of(at, want.shape)
        detail = f"{key} differs from the unbroken run after saving and loading"
        return Fault("resume", key, detail, index, float(flat(got)[at]), float(flat(want)[at]))
    return None
