"""Sets up a scenario, and judges each step from the subject's own parameters and state before it.

A bound on a whole trajectory would grow until it hid real faults.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...inputs.sample import ParameterPlace
from ...inputs.scenarios import Scenario
from ...numerics.formats import Format, dtype_name, torch_dtype
from ...numerics.pieces import cut
from ...numerics.spacing import elements, ulp
from ...plan.check import CaseCheck, OutputKey, Role
from ...plan.execution import Actor
from ...subjects.call_log import CallLog
from ...subjects.optimizer_run import OptimizerRun, Snapshot, snapshot_key
from ...verdict.limits import Limit
from ..common import compare
from ..common.compare import Observed
from ..common.execute import Context
from ..common.reference_device import require_agreement
from ..result.faults import Fault, StageError
from .hyper import Hyper
from .reference import Float64Reference, Grads, RuleReference, StepExpectation, StepReference, hyper_defaults, rule_of

# The first step has no state to read.
_AUDITED_STEPS = 2


class Setup:
    """How a scenario's subject and reference are made."""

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

    def reference(self, scenario: Scenario, hyper: Hyper, device: str = "cpu") -> StepReference:
        with self.stages.running(Actor.REFERENCE):
            if self.rule is None:
                return Float64Reference(self.check, scenario, hyper, device)
            return RuleReference(self.check, scenario, hyper, self.rule, device)

    def subject(self, scenario: Scenario, hyper: Hyper, judged_on: str) -> OptimizerRun:
        """The subject on the tested device, or its recording."""
        inputs = [parameter.values for parameter in scenario.parameters]
        return self.log.run("subject", inputs, lambda: self.live(scenario, hyper, judged_on=judged_on))

    def step(self, run: OptimizerRun, step: int, grads: Grads) -> None:
        """A step that will be judged. A mutant changes it."""
        run.step(step, grads)

    def live(
        self,
        scenario: Scenario,
        hyper: Hyper,
        device: str | None = None,
        dtype: torch.dtype | None = None,
        judged_on: str = "cpu",
    ) -> OptimizerRun:
        scale = self.check.case.state_scale
        return OptimizerRun(
            hyper.subject,
            scenario,
            device or self.check.device,
            dtype=dtype,
            lr=hyper.lr,
            scale=scale,
            judged_on=judged_on,
            stepper=self._context.backend.stepper,
        )


class Steps:
    """One scenario's subject and reference, with its fp32 control or the same subject on the CPU.

    The reference runs on `device`. With `audit`, that of the first steps must agree with one on the CPU.
    """

    def __init__(
        self, setup: Setup, scenario: Scenario, hyper: Hyper, *, control: bool, device: str = "cpu", audit: bool = False
    ) -> None:
        self._setup, self._scenario, self._hyper, self._device = setup, scenario, hyper, device
        self.control = control
        self.reference = setup.reference(scenario, hyper, device)
        self._on_cpu = setup.reference(scenario, hyper) if audit and device != "cpu" else None
        with setup.stages.running(Actor.SUBJECT):
            self.run = setup.subject(scenario, hyper, device)
        self._other: OptimizerRun | None = None

    def all(self) -> None:
        scenario = self._scenario
        for step in range(1, scenario.steps + 1):
            if step > 1:
                self._setup.begin(scenario, step=step)
            if not self.one(step, scenario.gradients(step)):
                return

    def one(self, step: int, grads: Grads, *, judged: bool = True) -> bool:
        """False if the subject's state is too malformed to make another step from."""
        running = self._setup.stages.running
        with running(Actor.SUBJECT):
            before = self._snapshots()
            self._setup.step(self.run, step, grads)
            after = self._snapshots()
        beside = self._beside(step, before, grads)
        is_sound = True
        with running(Actor.REFERENCE):
            expected = self.reference.expect(step, before, grads, after)
            if self._on_cpu is not None and step <= _AUDITED_STEPS:
                for dtype, on_cpu in self._on_cpu.expect(step, before, grads, after).items():
                    require_agreement(expected[dtype], on_cpu)
            if judged:
                for index, parameter in enumerate(self._scenario.parameters):
                    own = expected[parameter.values.dtype]
                    is_sound &= self._judge(step, index, before[index]["param"], after[index], beside[index], own)
        for one in expected.values():
            self._setup.builder.add_findings(one)
        return is_sound

    def _snapshots(self) -> list[Snapshot]:
        """A recording's come from the CPU."""
        return [{name: tensor.to(self._device) for name, tensor in now.items()} for now in self.run.snapshots()]

    def _beside(self, step: int, before: Sequence[Snapshot], grads: Grads) -> list[Snapshot]:
        """The same step from the same point, on the CPU or in fp32."""
        setup = self._setup
        if not setup.check.compares_devices and not self.control:
            return [{} for _ in before]
        try:
            with setup.stages.running(Actor.CONTROL if self.control else Actor.SUBJECT_ON_CPU):
                if self._other is None:
                    device, dtype = (None, torch.float32) if self.control else ("cpu", None)
                    self._other = setup.live(self._scenario, self._hyper, device, dtype, self._device)
                self._other.adopt(before)
                self._other.step(step, grads)
                return self._other.snapshots()
        except StageError as error:
            if not self.control:
                raise
            self.control = False
            setup.builder.note(f"it could not be run in fp32 too: {error.summary}")
            return [{} for _ in before]

    def _judge(
        self, step: int, index: int, start: Tensor, after: Snapshot, beside: Snapshot, expected: StepExpectation
    ) -> bool:
        check, builder, scenario = self._setup.check, self._setup.builder, self._scenario
        dtype = scenario.parameters[index].values.dtype
        other_dtype = None if dtype == torch_dtype(check.dtype) else dtype_name(dtype)
        self._setup.begin(scenario, step, ParameterPlace(index, tuple(start.shape), other_dtype))
        for kind, name, detail in self.run.damage(index, "grad" in check.case.mutates):
            builder.fail(Fault(kind, OutputKey(Role.PARAMETER if name == "param" else Role.INPUT, name), detail))
        for name in expected.names_of(index):
            key = snapshot_key(name)
            if name not in after:
                return builder.admit(key, _missing_state(key, after))
            seen = Observed(key, (index, name), after[name])
            other = beside.get(name)
            seen = replace(seen, on_cpu=other) if check.compares_devices else replace(seen, control=other)
            flaw = compare.flaw(check, seen, expected.outputs[index, name], _allowed_dtypes(key, dtype))
            if not builder.admit(key, flaw):
                return False
            # Decay pulls every element one way, so a lost update or a rounded decay factor would look like a bias.
            bias = key.role is Role.PARAMETER and not scenario.decays and scenario.where.typical
            verdict = compare.assess(check, builder.where, seen, expected, bias=bias)
            judgement = compare.judgement(check, builder.where, seen, expected, verdict)
            if key.role is Role.PARAMETER and verdict.details is not None:
                judgement = replace(judgement, telling=_count_moving(start, verdict.details.limit))
                seen = replace(seen, start=start)
            if builder.wants_resolution(key, verdict):
                resolution = partial(compare.resolution_of, check, seen, expected, verdict, check.promise(key))
                judgement = replace(judgement, resolution=resolution)
            builder.add(judgement)
        return True


def _missing_state(key: OutputKey, after: Snapshot) -> Fault:
    others = ", ".join(name for name in after if snapshot_key(name).role is Role.STATE) or "no state"
    detail = f"the reference has {key} after this step, and the subject has {others}"
    hint = "if the subject has another name for it, write state: {rule's name: subject's name}"
    return Fault("shape", key, detail, hint=hint)


def _allowed_dtypes(key: OutputKey, param: torch.dtype) -> list[torch.dtype]:
    """State may be wider than its parameter, and not narrower. torch keeps scalars in fp32 even for fp64."""
    if key.role is Role.PARAMETER:
        return [param]
    halves = [torch.float16, torch.bfloat16] if param.itemsize == 2 else []
    return list(dict.fromkeys([param, *halves, torch.float32, torch.float64]))


def _count_moving(start: Tensor, limit: Limit) -> int:
    """The verified elements at which a step that did nothing would fail. Only those show that the optimizer works."""
    count, fmt, before = 0, Format.of(start.dtype), elements(start)
    for block in limit.output.blocks():
        values = cut(before, block.span).to(block.r.device).double()
        moves = (block.r - values).abs_() > ulp(values, fmt).add_(limit.allowed(block.span))
        count += int(moves.logical_and_(limit.verified(block)).count_nonzero())
    return count
