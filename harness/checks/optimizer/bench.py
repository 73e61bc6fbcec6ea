"""What the parts of an optimizer's check share: how a scenario's subject and reference are set up."""

import torch

from ...backends.stepping import OptimizerRun
from ...backends.tape import Tape
from ...inputs.scenarios import Scenario
from ..context import Context
from .expectation import StepReference
from .hyper import Hyper
from .rule import RuleReference, hyper_defaults, rule_of
from .twin import TwinReference


class Bench:
    def __init__(self, context: Context) -> None:
        self.check, self.tally, self.stages, self.tape = context.check, context.tally, context.stages, context.tape
        with self.stages.running("reference"):
            self.rule = rule_of(self.check)
        self.wanted = None if self.rule is None else list(hyper_defaults(self.rule))

    def begin(self, scenario: Scenario, *, new_sample: bool = True, **coordinates: object) -> None:
        where = scenario.where.with_coordinates(**coordinates)
        self.stages.at(where.coordinates)
        self.tally.begin(where, new_sample=new_sample)

    def hyper(self, scenario: Scenario, *, taped: bool = True) -> Hyper:
        with self.stages.running("subject"):
            return Hyper(self.check, scenario, self.wanted, self.tape if taped else Tape())

    def reference(self, scenario: Scenario, hyper: Hyper) -> StepReference:
        with self.stages.running("reference"):
            if self.rule is None:
                return TwinReference(self.check, scenario, hyper)
            return RuleReference(self.check, scenario, hyper, self.rule)

    def subject(self, scenario: Scenario, hyper: Hyper) -> OptimizerRun:
        """The subject on the tested device, or its recording."""
        inputs = [parameter.values for parameter in scenario.parameters]
        return self.tape.run("subject", inputs, lambda: self.live(scenario, hyper))

    def live(
        self, scenario: Scenario, hyper: Hyper, device: str | None = None, dtype: torch.dtype | None = None
    ) -> OptimizerRun:
        scale = self.check.case.state_scale
        return OptimizerRun(hyper.subject, scenario, device or self.check.device, dtype=dtype, lr=hyper.lr, scale=scale)
