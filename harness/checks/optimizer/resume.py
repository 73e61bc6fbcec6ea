"""An optimizer that is saved and loaded must go on exactly as one that was not."""

import io
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...inputs.scenarios import RESUME_AFTER, Scenario
from ...numerics.formats import dtype_name
from ...numerics.spacing import flat
from ...plan.check import OutputKey
from ...plan.execution import Actor
from ...spec.vocabulary import device_type
from ...subjects.devices import is_fatal
from ...subjects.optimizer_run import Snapshot, snapshot_key
from ...verdict.misses import index_of
from ...verdict.ratios import same
from ..common.compare import differences, same_bits
from ..result.faults import Fault, StageError
from .hyper import Hyper
from .steps import Setup

_PARAMETER = snapshot_key("param")
_RAISES_ANYWAY = "a new learning rate after a resume was not checked, since the optimizer raises without one too"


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
        return builder.note(_why_not_resumed(setup))
    builder.answered()
    if varies:
        builder.note("the values after resuming were not checked, since two unbroken runs differ too")
    for got, want in zip(finals["resumed"], finals["unbroken"], strict=True):
        for key, tensor in _keyed(want).items():
            builder.covers(key)
            if fault := _difference(key, _keyed(got).get(key), tensor, values=not varies):
                builder.fail(fault)


def check_lr_after_resume(setup: Setup, scenario: Scenario) -> None:
    """A scheduler writes to `param_groups`, which loading replaces. Other faults are left to `check_resume`."""
    builder = setup.builder
    setup.begin(scenario, step=scenario.steps)
    hyper = setup.hyper(scenario)
    inputs = [[parameter.values for parameter in scenario.parameters], scenario.gradients(1)]

    def finals(label: str, of: Scenario, *, twice: bool) -> dict[str, list[Snapshot]]:
        with setup.stages.running(Actor.SUBJECT):
            return setup.log.take(label, inputs, lambda: _final_snapshots(setup, of, hyper, twice=twice))

    try:
        changed = finals("changed", scenario, twice=False)
        if "resumed" not in changed:
            return builder.leave_out(_why_not_resumed(setup))
        builder.covers(_PARAMETER)
        if _agree(changed["resumed"], changed["unbroken"]):
            return
        steady = finals("steady", replace(scenario, lr_change=None), twice=True)
    except StageError as error:
        if is_fatal(error.cause) or _resumes_without_raising(setup, scenario, hyper):
            raise
        return builder.leave_out(_RAISES_ANYWAY)
    if not _agree(steady["unbroken"], steady["again"]):
        return builder.leave_out("a new learning rate after a resume was not checked, since two unbroken runs differ")
    start = "after load_state_dict, a learning rate that is set through param_groups"
    if _agree(changed["resumed"], steady["resumed"]) and not _agree(changed["unbroken"], steady["unbroken"]):
        detail = f"{start} has no effect: the step reads other groups, or a copy of the rate"
        builder.fail(Fault("resume", _PARAMETER, detail))
    elif _agree(steady["resumed"], steady["unbroken"]):
        builder.fail(Fault("resume", _PARAMETER, f"{start} gives another step than in an unbroken run"))


def _resumes_without_raising(setup: Setup, scenario: Scenario, hyper: Hyper) -> bool:
    try:
        with setup.stages.running(Actor.SUBJECT):
            steady = replace(scenario, lr_change=None)
            setup.log.take("raises", None, lambda: bool(_final_snapshots(setup, steady, hyper, twice=False)))
    except StageError:
        return False
    return True


def _agree(first: Sequence[Snapshot], second: Sequence[Snapshot]) -> bool:
    """In their parameters."""
    return all(same_bits(one["param"], other["param"]) for one, other in zip(first, second, strict=True))


def _why_not_resumed(setup: Setup) -> str:
    is_lazy = device_type(setup.check.device) == "lazy"
    cause = "lazy tensors cannot be saved" if is_lazy else "the optimizer has no load_state_dict"
    return f"resuming was not checked, since {cause}"


def _final_snapshots(
    setup: Setup, scenario: Scenario, hyper: Hyper, *, twice: bool = True
) -> dict[str, list[Snapshot]]:
    """Of the run `unbroken`; of `again`, if it is made `twice`; and of `resumed`, if the optimizer can be."""
    runs = {name: setup.live(scenario, hyper) for name in (("unbroken", "again") if twice else ("unbroken",))}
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
