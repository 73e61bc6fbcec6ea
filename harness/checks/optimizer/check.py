"""Runs an optimizer through its scenarios, a resume, its examples and a measure of drift."""

from ...errors import CaseError, Problem, unknown
from ...inputs.sample import MAIN_SCENARIO
from ...inputs.scenarios import RESUME, RESUME_LR_CHANGE, Scenario, Scenarios
from ...numerics.formats import dtype_name
from ...plan.check import CaseCheck
from ...plan.execution import Actor
from ...results.records import Drift
from ...spec import grid
from ...subjects.devices import is_fatal
from ...subjects.kernels import is_missing_kernel, refuses_strides
from ..common.execute import Context
from ..result.faults import Fault, StageError
from .drift import measure_drift
from .examples import check_example
from .reference import RuleReference, hyper_defaults
from .resume import check_lr_after_resume, check_resume
from .steps import Setup, Steps


class OptimizerCheck:
    def __init__(self, context: Context, check: CaseCheck, setup: Setup | None = None) -> None:
        self._context, self._check, self._builder = context, check, context.builder
        self._control = context.has_control
        self._setup = setup or Setup(context, check)
        self._state_names: set[str] = set()
        if check.case.reference is None:
            context.note_own_reference(has_examples=bool(check.case.examples))

    def run(self) -> None:
        check, builder, protocol = self._check, self._builder, self._context.protocol
        points = list(grid.points(check.case, protocol.sizes))
        for point in points:
            scenarios = Scenarios(check, point, protocol.layouts)
            for scenario in scenarios.main():
                self.run_scenario(scenario)
            if point.focus is None and builder.has_outputs:
                for scenario in scenarios.special(protocol.scenarios):
                    self.run_scenario(scenario)
        if not builder.has_outputs:
            return
        builder.judge_biases()
        for index in range(len(check.case.examples)):
            check_example(self._setup, index)
        self._require_names()
        if not check.compares_devices:
            builder.add_drift(self._drift(Scenarios(check, points[0], protocol.layouts)))

    def _drift(self, scenarios: Scenarios) -> Drift | None:
        if (recorded := self._context.how.recorded) is not None:
            return recorded.result.drift
        try:
            return measure_drift(self._setup, *scenarios.drift())
        except StageError as error:
            self._builder.note(f"drift was not measured: {error.reason}")
            return None

    def run_scenario(self, scenario: Scenario) -> None:
        try:
            if scenario.name == RESUME:
                check_resume(self._setup, scenario)
            elif scenario.name == RESUME_LR_CHANGE:
                check_lr_after_resume(self._setup, scenario)
            else:
                self._steps(scenario)
        except StageError as error:
            if self._builder.accepts(error):
                return
            if scenario.name == MAIN_SCENARIO or error.actor is not Actor.SUBJECT or is_fatal(error.cause):
                raise
            if self._is_refusal(scenario, error):
                return self._builder.leave_out(f"the optimizer refuses the scenario {scenario.name}: {error.summary}")
            # The other scenarios may still have something to tell.
            self._builder.fail(Fault("exception", detail=f"the subject raised {error.summary}", ratio=0.0))
            self._builder.hint(error.trace)
            self._builder.hint(f"to accept it, add to known: {{kind: exception, where: scenario == '{scenario.name}'}}")

    def _is_refusal(self, scenario: Scenario, error: StageError) -> bool:
        """Some of torch's kernels can say what they do not take only once they are called."""
        if scenario.name == "layouts":
            return refuses_strides(error.cause)
        partners = (dtype_name(parameter.values.dtype) for parameter in scenario.parameters)
        return any(is_missing_kernel(error.cause, dtype, self._check.device) for dtype in partners)

    def _steps(self, scenario: Scenario) -> None:
        setup = self._setup
        setup.begin(scenario, step=1)
        control = self._control and scenario.name == MAIN_SCENARIO
        try:
            hyper = setup.hyper(scenario)
            device = self._context.reference_device
            steps = Steps(setup, scenario, hyper, control=control, device=device, audit=not self._builder.has_outputs)
        except StageError as error:
            if not scenario.refusable or error.actor is not Actor.SUBJECT or is_fatal(error.cause):
                raise
            return self._builder.leave_out(f"the optimizer refuses the scenario {scenario.name}: {error.summary}")
        if scenario.closure and not steps.run.takes_closure():
            return self._builder.leave_out("a closure was not checked, since step takes none")
        steps.all()
        if scenario.closure and self._builder.fails_only_in("closure"):
            self._builder.hint("the gradients come from the closure there, so step must call it first")
        self._control = steps.control if control else self._control
        if isinstance(steps.reference, RuleReference):
            self._state_names |= steps.reference.state_names
            read = {"foreach", "fused", *map(hyper.key, setup.wanted or ())}
            if unread := [name for name in hyper.given(0) if name not in read]:
                self._builder.hint(
                    f"the rule does not read {', '.join(unread)}; if it has another name for one, use rename"
                )
            for name, value in hyper.left_to_rule(hyper_defaults(steps.reference.rule)).items():
                self._builder.hint(
                    f"the subject's {name} is not a number, so the rule used its own {value}; give it in reference"
                )

    def _require_names(self) -> None:
        self._builder.require_named_outputs(())
        for name in self._check.case.state:
            if self._state_names and name not in self._state_names:
                message = unknown("state of the rule", name, sorted(self._state_names))
                raise CaseError([Problem(message, ("state", name))])
