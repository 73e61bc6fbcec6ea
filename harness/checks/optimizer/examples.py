"""An optimizer's known answers, which may set and expect state."""

from collections.abc import Mapping
from typing import Any

import torch

from ...errors import CaseError, Problem, unknown
from ...inputs import draw
from ...inputs.scenarios import Scenario, example_scenario
from ...numerics.formats import torch_dtype, widened
from ...plan.check import output_key
from ...plan.execution import Actor
from ...spec.parts import Example
from ...subjects.optimizer_run import OptimizerRun, Snapshot, snapshot_key
from ..common import examples
from ..result.faults import Fault, StageError
from .reference import master_of
from .steps import Setup, Steps


def check_example(setup: Setup, index: int) -> None:
    example = setup.check.case.examples[index]
    scenario = example_scenario(setup.check, index, torch_dtype(setup.check.dtype))
    setup.begin(scenario, step=1)
    try:
        steps = Steps(setup, scenario, setup.hyper(scenario), control=False)
        history = _run(setup, steps, scenario, example)
    except StageError as error:
        is_the_subjects = error.actor is Actor.SUBJECT and not isinstance(error.cause, CaseError)
        if setup.builder.accepts(error):
            return
        if example.raises is None or not is_the_subjects:
            raise
        return examples.judge_raising(setup.builder, example, error)
    if example.raises is not None:
        return examples.judge_raising(setup.builder, example, None)
    if history is not None:
        with setup.stages.running(Actor.REFERENCE):
            _meets_expectation(setup, index, steps.run, history)


def _split(example: Example, run: OptimizerRun) -> tuple[dict[str, Any], dict[str, Any], int]:
    """The optimizer's own attributes to set, the parameter's state to set, and how many steps count as made."""
    attributes = {name: example.state[name] for name in run.attributes([n for n in example.state if n != "step"])}
    state = {f"state.{name}": value for name, value in example.state.items() if name not in (*attributes, "step")}
    return attributes, state, int(example.state.get("step", 1 if state else 0))


def _with_state(setup: Setup, now: Snapshot, scenario: Scenario, state: Mapping[str, Any]) -> Snapshot:
    """`now`, with the example's own parameter and state."""
    param = scenario.parameters[0].values
    values = {**now, "param": param, master_of(setup.check, now) or "param": param}
    for name, literal in state.items():
        if name not in now:
            raise CaseError([Problem(unknown("state", name, now), ("examples",))])
        values[name] = draw.literal(literal, None, now[name].dtype).expand(now[name].shape)
    return values


def _run(setup: Setup, steps: Steps, scenario: Scenario, example: Example) -> list[Snapshot] | None:
    """The subject's snapshot before each step and after the last; None if its state is malformed.

    State can only be set once it exists, so steps with zero gradients come first.
    """
    attributes, state, made = _split(example, steps.run)
    for step in range(1, made + 1):
        steps.one(step, [torch.zeros_like(scenario.parameters[0].values)], judged=False)
    with setup.stages.running(Actor.SUBJECT):
        steps.run.set_attributes(attributes)
        if made:
            steps.run.adopt([_with_state(setup, steps.run.snapshots()[0], scenario, state)])
    history = steps.run.snapshots()
    for step in range(made + 1, made + scenario.steps + 1):
        if not steps.one(step, scenario.gradients(step)):
            return None
        history += steps.run.snapshots()
    return history


def _meets_expectation(setup: Setup, index: int, run: OptimizerRun, history: list[Snapshot]) -> None:
    """The reference, on the unrounded values, must meet `expect`. Attributes are read from the subject."""
    check, example = setup.check, setup.check.case.examples[index]
    rounded, scenario = (example_scenario(check, index, dtype) for dtype in (torch_dtype(check.dtype), torch.float64))
    reference = setup.reference(rounded, setup.hyper(rounded))
    _, state, made = _split(example, run)
    now: Snapshot = {"param": scenario.parameters[0].values}
    for step in range(1, made + scenario.steps + 1):
        before, after = (history[max(0, step - made + offset)] for offset in (-1, 0))
        grad = scenario.gradients(step)[0] if step > made else torch.zeros_like(now["param"])
        scale = {"scale": before["scale"]} if "scale" in before else {}
        (expected,) = reference.expect(step, [now | scale], [grad], [after]).values()
        now = {name: widened(expected.outputs[0, name]) for name in expected.names_of(0)}
        if step == made:
            now = _with_state(setup, now, scenario, state)
    wanted = example.expect if isinstance(example.expect, dict) else {"param": example.expect}
    named = {}
    for key, literal in wanted.items():
        name = key.removeprefix("state.")
        if key not in now and f"state.{name}" not in now and (found := run.attributes([name])):
            if (actual := found[name]) != literal:
                setup.builder.fail(
                    Fault("example", output_key(name), f"the subject's {name} is {actual}, not {literal}")
                )
        else:
            named[key if key in now or f"state.{name}" not in now else f"state.{name}"] = literal
    outputs = {snapshot_key(name): tensor for name, tensor in now.items()}
    bounds = {snapshot_key(name): expected.bound((0, name), "fp32") for name in now}
    for fault in examples.missed_answers(check.case, example.model_copy(update={"expect": named}), outputs, bounds):
        setup.builder.fail(fault)
