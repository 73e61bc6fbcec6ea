"""What the parts of an optimizer's check share: how a scenario's subject and reference are set up."""

from dataclasses import replace

import torch

from ...inputs.scenarios import Scenario
from ...inputs.where import ParameterPlace
from ...plan.check import CaseCheck
from ...plan.stage import Actor
from ...subjects.call_log import CallLog
from ...subjects.optimizer_run import OptimizerRun
from ..common.context import Context
from .expectation import Grads, StepReference
from .hyper import Hyper
from .in_float64 import Float64Reference
from .rule import RuleReference, hyper_defaults, rule_of


class Setup:
    def __init__(self, context: Context, check: CaseCheck) -> None:
        self.check, self._context = check, context
        self.builder, self.stages, self.log = context.builder, context.stages, context.log
        with self.stages.running(Actor.REFERENCE):
            self.rule = rule_of(check)
        self.wanted = None if self.rule is None else list(hyper_defaults(self.rule))

    def begin(self, scenario: Scenario, step: int, parameter: ParameterPlace | None = None) -> None:
        """A step is one sample for all its parameters."""
        self._context.begin(replace(scenario.where, step=step, parameter=parameter), new_sample=parameter is None)

    def hyper(self, scenario: Scenario, *, logged: bool = True) -> Hyper:
        with self.stages.running(Actor.SUBJECT):
            return Hyper(self.check, scenario, self.wanted, self.log if logged else CallLog())

    def reference(self, scenario: Scenario, hyper: Hyper) -> StepReference:
        with self.stages.running(Actor.REFERENCE):
            if self.rule is None:
                return Float64Reference(self.check, scenario, hyper)
            return RuleReference(self.check, scenario, hyper, self.rule)

    def subject(self, scenario: Scenario, hyper: Hyper) -> OptimizerRun:
        """The subject on the tested device, or its recording."""
        inputs = [parameter.values for parameter in scenario.parameters]
        return self.log.run("subject", inputs, lambda: self.live(scenario, hyper))

    def step(self, run: OptimizerRun, step: int, grads: Grads) -> None:
        """A step that will be judged. A mutant changes it."""
        run.step(step, grads)

    def live(
        self, scenario: Scenario, hyper: Hyper, device: str | None = None, dtype: torch.dtype | None = None
    ) -> OptimizerRun:
        scale = self.check.case.state_scale
        return OptimizerRun(hyper.subject, scenario, device or self.check.device, dtype=dtype, lr=hyper.lr, scale=scale)
