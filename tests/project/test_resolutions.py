"""In every case of the registry, each output has a resolution, and an error of twice that fails."""

import itertools

import pytest

from harness.checks.cases import execute_case
from harness.checks.op.case import OpCaseCheck, op_of
from harness.checks.op.subject import OpSubject
from harness.checks.optimizer.check import OptimizerCheck
from harness.checks.optimizer.steps import Setup
from harness.checks.result.groups import folded
from harness.inputs.scenarios import Scenarios
from harness.numerics.formats import widened
from harness.plan.execution import Execution
from harness.plan.planning import plan
from harness.spec import grid
from harness.spec.load import load, shipped_registry
from harness.spec.options import Options


def one_check_of_each_case():
    """The dtypes take turns."""
    for position, case in enumerate(load([shipped_registry()], Options.max_memory)):
        checks = plan(case, Options(device=("cpu",), depth="quick", dtype=("bf16", "fp16", "fp32")))
        plain = [check for check in checks if check.variant == checks[0].variant and check.backend == checks[0].backend]
        if plain:
            yield plain[position % len(plain)]


class OffOp(OpSubject):
    def __init__(self, context, check, resolutions):
        super().__init__(context, op_of(check, context.protocol))
        self.resolutions = resolutions

    def off(self, outputs):
        changed = dict(outputs)
        for key, out in outputs.items():
            if resolution := self.resolutions.get(str(folded(key))):
                changed[key] = (widened(out) * (1 + 2 * resolution)).to(out.dtype)
        return changed

    def start(self, *args, **kwargs):
        run = super().start(*args, **kwargs)
        run.outputs = self.off(run.outputs)
        return run

    def backward(self, run, upstream):
        return self.off(super().backward(run, upstream))


class OffOptimizer(Setup):
    """Each update is too long."""

    def __init__(self, context, check, resolution):
        super().__init__(context, check)
        self.share = 1 + 2 * resolution

    def step(self, run, step, grads):
        starts = run.snapshots()
        super().step(run, step, grads)
        longer = []
        for before, after in zip(starts, run.snapshots(), strict=True):
            param = before["param"].double().lerp(after["param"].double(), self.share)
            longer.append({"param": param.to(after["param"].dtype)})
        run.adopt(longer)


def run(check, resolutions):
    """On few samples, to save time."""

    def body(context):
        if check.is_optimizer:
            setup = OffOptimizer(context, check, resolutions["param"]) if resolutions else Setup(context, check)
            scenarios = Scenarios(check, next(grid.points(check.case, ())), ("contiguous",))
            optimizer = OptimizerCheck(context, check, setup)
            # A 16-bit parameter may lose its whole update, except in the amplified scenario.
            for scenario in list(scenarios.main())[::2]:
                optimizer.run_scenario(scenario)
        else:
            case = OpCaseCheck(context, check, OffOp(context, check, resolutions))
            case.loop.run(itertools.islice(case.schedule.samples(), 1))

    return execute_case(check, body, Execution(control=False))


@pytest.mark.parametrize("check", list(one_check_of_each_case()), ids=lambda check: check.id)
def test_twice_the_resolution_fails(check):
    result = run(check, {})
    if result.status == "skipped":
        pytest.skip(result.reason)
    assert result.status in ("passed", "known"), result
    sound = [output for output in result.outputs if output.name not in {failure.output for failure in result.failures}]
    resolutions = {output.name: output.resolution for output in sound if output.resolution}
    # No relative error changes a zero.
    floats = [output for output in sound if output.dtype.startswith(("fp", "bf")) and output.least_peak]
    assert [output.name for output in floats if output.name not in resolutions] == []
    if check.is_optimizer:
        resolutions = {name: value for name, value in resolutions.items() if name == "param"}
    if resolutions:
        assert resolutions.keys() <= {failure.output for failure in run(check, resolutions).failures}
