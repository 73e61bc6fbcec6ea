"""The check of an optimizer: each step is judged from the subject's own parameters and state before it.

A bound on a whole trajectory would grow until it hid real faults.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..backends.stepping import OptimizerRun, Snapshot
from ..inputs.scenarios import Scenario, example_scenario, scenarios
from ..oracle.formats import Format, Mask, flat_array, torch_dtype
from ..oracle.judge import Verdict
from ..plan import Check
from ..spec.errors import unknown
from . import compare, examples
from .hyper import Hyper
from .stages import StageError, Stages
from .step_reference import RuleReference, StepExpectation, StepReference, TwinReference, hyper_defaults, rule_of
from .tally import Tally


class OptimizerCheck:
    def __init__(self, check: Check, tally: Tally, stages: Stages, *, control: bool = True) -> None:
        self._check, self._tally, self._stages = check, tally, stages
        self._dtype = torch_dtype(check.dtype)
        self._control = control and check.comparison == "precision" and self._dtype.itemsize == 2
        with stages.running("reference"):
            self._rule = rule_of(check)
        if check.case.reference is None:
            tally.is_own_reference()

    def run(self) -> None:
        check = self._check
        for scenario in scenarios(check):
            self._guarded(scenario)
        compare.judge_biases(self._tally)
        for index in range(len(check.case.examples)):
            self._example(index)
        self._tally.require_declared_outputs()

    def _begin(self, scenario: Scenario, step: int) -> None:
        where = replace(scenario.where, coordinates={**scenario.where.coordinates, "step": step})
        self._stages.at(where.coordinates)
        self._tally.begin(where)

    def _guarded(self, scenario: Scenario) -> None:
        try:
            self._scenario(scenario)
        except StageError as error:
            if not self._tally.accepts(error):
                raise

    def _hyper(self, scenario: Scenario) -> Hyper:
        with self._stages.running("subject"):
            return Hyper(self._check, scenario, None if self._rule is None else list(hyper_defaults(self._rule)))

    def _reference(self, scenario: Scenario, hyper: Hyper) -> StepReference:
        with self._stages.running("reference"):
            if self._rule is None:
                return TwinReference(self._check, scenario, hyper)
            return RuleReference(self._check, scenario, hyper, self._rule)

    def _scenario(self, scenario: Scenario) -> None:
        check, running = self._check, self._stages.running
        self._begin(scenario, 1)
        hyper = self._hyper(scenario)
        reference = self._reference(scenario, hyper)
        with running("subject"):
            run = OptimizerRun(hyper.subject, scenario, check.device)
            before = run.snapshots()
        twin: OptimizerRun | None = None
        for step in range(1, scenario.steps + 1):
            if step > 1:
                self._begin(scenario, step)
            grads = scenario.gradients(step)
            with running("subject"):
                run.step(grads)
                after = run.snapshots()
            beside: list[Snapshot] = [{} for _ in after]
            if check.comparison == "device" or self._control:
                try:
                    with running("fp32 control" if self._control else "subject on cpu"):
                        device = check.device if self._control else "cpu"
                        twin = twin or OptimizerRun(hyper.subject, scenario, device, in_fp32=self._control)
                        twin.adopt(before)
                        twin.step(grads)
                        beside = twin.snapshots()
                except StageError as error:
                    if not self._control:
                        raise
                    self._control = False
                    self._tally.note(f"the fp32 control did not run: {error.summary}")
            with running("reference"):
                expected = reference.expect(before, grads)
                sound = [
                    self._judge(scenario, run, index, before, after, beside, expected) for index in range(len(after))
                ]
            self._tally.note(*expected.findings.notes)
            if not all(sound):
                return
            before = after

    def _judge(
        self,
        scenario: Scenario,
        run: OptimizerRun,
        index: int,
        before: Sequence[Snapshot],
        after: Sequence[Snapshot],
        beside: Sequence[Snapshot],
        expected: StepExpectation,
    ) -> bool:
        """Judges one parameter's step. False if its state is too malformed to make another step from."""
        tally, start = self._tally, before[index]["param"]
        facts = {"shape": list(start.shape), "numel": start.numel(), "rank": start.dim()}
        tally.begin(replace(tally.where, coordinates={**tally.where.coordinates, **facts}), new_sample=False)
        for kind, name, detail in run.damage(index, "grad" in self._check.case.mutates):
            tally.fail(kind, name, detail=detail)
        for name in expected.names_of(index):
            if name not in after[index]:
                options = [other for other in after[index] if other != "param"]
                raise ValueError(
                    f"the subject has an {unknown('state', name, options)}; map the rule's names with state"
                )
            other = {"on_cpu" if self._check.comparison == "device" else "control": beside[index].get(name)}
            seen = compare.Observed(name, f"{index}/{name}", after[index][name], **other)
            # State may be wider than its parameter, and not narrower.
            dtypes = [start.dtype] if name == "param" else [start.dtype, torch.float32, torch.float64]
            if not compare.well_formed(tally, seen, expected.outputs[seen.key], dict.fromkeys(dtypes)):
                return False
            # Decay pulls every element one way, so a lost update or a rounded decay factor would look like a bias.
            bias = name == "param" and not scenario.decays and scenario.where.typical
            verdict = compare.assess(tally, seen, expected, bias=bias)
            telling = _moves(start, expected.values[seen.key], verdict) if name == "param" else None
            compare.record(tally, seen, expected, verdict, telling)
        return True

    def _example(self, index: int) -> None:
        check, running = self._check, self._stages.running
        example, scenario = check.case.examples[index], example_scenario(check, index, self._dtype)
        if example.raises is not None:
            self._begin(scenario, 1)
            try:
                hyper = self._hyper(scenario)
                with running("subject"):
                    run = OptimizerRun(hyper.subject, scenario, check.device)
                    for step in range(1, scenario.steps + 1):
                        run.step(scenario.gradients(step))
            except StageError as error:
                return examples.meets_raises(self._tally, example, error)
            return examples.meets_raises(self._tally, example, None)
        before = self._tally.samples
        self._guarded(scenario)
        if self._tally.samples == before:
            return
        unrounded = example_scenario(check, index, torch.float64)
        reference = self._reference(unrounded, self._hyper(scenario))
        snapshot: Snapshot = {"param": unrounded.parameters[0].values}
        with running("reference"):
            for step in range(1, unrounded.steps + 1):
                expected = reference.expect([snapshot], unrounded.gradients(step))
                snapshot = {name: expected.outputs[f"0/{name}"] for name in expected.names_of(0)}
            bounds = {name: expected.bound(f"0/{name}", "fp32") for name in snapshot}
            examples.meets_expectation(self._tally, example, snapshot, bounds, ["param"])


def _moves(start: torch.Tensor, want: np.ndarray, verdict: Verdict) -> Mask:
    """The elements at which a step that did nothing would fail. Only those show that the optimizer works."""
    values = flat_array(start)
    with np.errstate(invalid="ignore"):
        moves: Mask = np.abs(want - values) > verdict.allowed + Format.of(start.dtype).ulp(values) / 2
    return moves
