"""Runs an optimizer through its scenarios, a resume, its examples and a measure of drift."""

from ...backends.devices import is_fatal
from ...backends.kernels import is_missing_kernel, refuses_strides
from ...inputs.scenarios import Scenario, Scenarios
from ...oracle.formats import dtype_name
from ...spec import grid, vocabulary
from ...spec.errors import CaseError, Problem, unknown
from .. import compare
from ..context import Context
from ..stages import StageError
from .bench import Bench
from .drift import measure_drift
from .examples import check_example
from .resume import check_resume
from .rule import RuleReference
from .steps import Steps


class OptimizerCheck:
    def __init__(self, context: Context, bench: Bench | None = None) -> None:
        self._check, self._tally, self._control = context.check, context.tally, context.control
        self._bench = bench or Bench(context)
        self._state_names: set[str] = set()
        if self._check.case.reference is None:
            self._tally.is_own_reference()

    def run(self) -> None:
        check, tally, bench = self._check, self._tally, self._bench
        points = list(grid.points(check.case, vocabulary.DEPTHS[check.depth].sizes))
        for point in points:
            scenarios = Scenarios(check, point)
            for scenario in scenarios.main():
                self.run_scenario(scenario)
            if point.focus is None and tally.outputs:
                for scenario in scenarios.special():
                    self.run_scenario(scenario)
                if check.comparison == "precision":
                    self.run_scenario(scenarios.resume())
        if not tally.outputs:
            return
        compare.judge_biases(tally)
        for index in range(len(check.case.examples)):
            check_example(bench, index)
        self._require_names()
        if check.comparison == "precision" and check.recorded is not None:
            tally.drift = check.recorded.result.drift
        elif check.comparison == "precision":
            try:
                tally.drift = measure_drift(bench, *Scenarios(check, points[0]).drift())
            except StageError as error:
                tally.note(f"drift was not measured: {error.reason}")

    def run_scenario(self, scenario: Scenario) -> None:
        try:
            if scenario.name == "resume":
                check_resume(self._bench, scenario)
            else:
                self._steps(scenario)
        except StageError as error:
            if self._tally.accepts(error):
                return
            if scenario.name == "main" or error.who != "subject" or is_fatal(error.cause):
                raise
            if self._is_refusal(scenario, error):
                return self._tally.left_out(f"the optimizer refuses the scenario {scenario.name}: {error.summary}")
            # The other scenarios may still have something to tell.
            self._tally.fail("exception", None, detail=f"the subject raised {error.summary}", ratio=0.0)
            self._tally.hint(error.trace)
            self._tally.hint(f"to accept it, add to known: {{kind: exception, where: scenario == '{scenario.name}'}}")

    def _is_refusal(self, scenario: Scenario, error: StageError) -> bool:
        """Some of torch's kernels can say what they do not take only once they are called."""
        if scenario.name == "layouts":
            return refuses_strides(error.cause)
        partners = (dtype_name(parameter.values.dtype) for parameter in scenario.parameters)
        return any(is_missing_kernel(error.cause, dtype, self._check.device) for dtype in partners)

    def _steps(self, scenario: Scenario) -> None:
        bench = self._bench
        bench.begin(scenario, step=1)
        control = self._control and scenario.name == "main"
        try:
            hyper = bench.hyper(scenario)
            steps = Steps(bench, scenario, hyper, control=control)
        except StageError as error:
            if not scenario.refusable or error.who != "subject" or is_fatal(error.cause):
                raise
            return self._tally.left_out(f"the optimizer refuses the scenario {scenario.name}: {error.summary}")
        if scenario.closure and not steps.run.takes_closure():
            return self._tally.left_out("a closure was not checked, since step takes none")
        steps.all()
        if scenario.closure and self._tally.fails_only_in("closure"):
            self._tally.hint("the gradients come from the closure there, so step must call it first")
        self._control = steps.control if control else self._control
        if isinstance(steps.reference, RuleReference):
            self._state_names |= steps.reference.state_names
            read = {"foreach", "fused", *map(hyper.key, bench.wanted or ())}
            if unread := [name for name in hyper.given(0) if name not in read]:
                self._tally.hint(
                    f"the rule does not read {', '.join(unread)}; if it has another name for one, use rename"
                )

    def _require_names(self) -> None:
        self._tally.require_declared_outputs()
        for name in self._check.case.state if self._state_names else ():
            if name not in self._state_names:
                raise CaseError(
                    [Problem(unknown("state of the rule", name, sorted(self._state_names)), ("state", name))]
                )
