"""Each step is judged from the subject's own parameters and state before it.

A bound on a whole trajectory would grow until it hid real faults.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...backends.stepping import OptimizerRun, Snapshot
from ...inputs.scenarios import Scenario
from ...oracle.formats import Array, Format, Mask, dtype_name, flat_array, torch_dtype
from ...oracle.records import Verdict
from .. import compare
from ..stages import StageError
from .bench import Bench
from .expectation import Grads, StepExpectation
from .hyper import Hyper


class Steps:
    """One scenario's subject and reference, with its fp32 control or its twin on the CPU."""

    def __init__(self, bench: Bench, scenario: Scenario, hyper: Hyper, *, control: bool) -> None:
        self._bench, self._scenario, self._hyper = bench, scenario, hyper
        self.control = control
        self.reference = bench.reference(scenario, hyper)
        with bench.stages.running("subject"):
            self.run = bench.subject(scenario, hyper)
        self._twin: OptimizerRun | None = None

    def all(self) -> None:
        scenario = self._scenario
        for step in range(1, scenario.steps + 1):
            if step > 1:
                self._bench.begin(scenario, step=step)
            if not self.one(step, scenario.gradients(step)):
                return

    def one(self, step: int, grads: Grads, *, judged: bool = True) -> bool:
        """False if the subject's state is too malformed to make another step from."""
        running = self._bench.stages.running
        with running("subject"):
            before = self.run.snapshots()
            self.run.step(step, grads)
            after = self.run.snapshots()
        beside = self._beside(step, before, grads)
        with running("reference"):
            expected = self.reference.expect(step, before, grads, after)
            sound = [
                self._judge(step, index, before[index]["param"], after[index], beside[index], expected[p.values.dtype])
                for index, p in enumerate(self._scenario.parameters if judged else ())
            ]
        self._bench.tally.note(*(note for one in expected.values() for note in one.findings.notes))
        return all(sound)

    def _beside(self, step: int, before: Sequence[Snapshot], grads: Grads) -> list[Snapshot]:
        """The same step from the same point, on the CPU or in fp32."""
        bench = self._bench
        if bench.check.comparison != "device" and not self.control:
            return [{} for _ in before]
        try:
            with bench.stages.running("fp32 control" if self.control else "subject on cpu"):
                if self._twin is None:
                    device, dtype = (None, torch.float32) if self.control else ("cpu", None)
                    self._twin = bench.live(self._scenario, self._hyper, device, dtype)
                self._twin.adopt(before)
                self._twin.step(step, grads)
                return self._twin.snapshots()
        except StageError as error:
            if not self.control:
                raise
            self.control = False
            bench.tally.note(f"the fp32 control did not run: {error.summary}")
            return [{} for _ in before]

    def _judge(
        self, step: int, index: int, start: Tensor, after: Snapshot, beside: Snapshot, expected: StepExpectation
    ) -> bool:
        check, tally, scenario = self._bench.check, self._bench.tally, self._scenario
        facts: dict[str, object] = {"shape": list(start.shape), "numel": start.numel(), "rank": start.dim()}
        facts["parameter"] = index
        if (dtype := scenario.parameters[index].values.dtype) != torch_dtype(check.dtype):
            facts["dtype"] = dtype_name(dtype)
        self._bench.begin(scenario, new_sample=False, step=step, **facts)
        for kind, name, detail in self.run.damage(index, "grad" in check.case.mutates):
            tally.fail(kind, name, detail=detail)
        for name in expected.names_of(index):
            if name not in after:
                compare.mark_outside(tally, name)
                options = ", ".join(other for other in after if other.startswith("state.")) or "no state"
                tally.fail(
                    "shape", name, detail=f"the reference has {name} after this step, and the subject has {options}"
                )
                tally.hint("if the subject has another name for it, write state: {rule's name: subject's name}")
                return False
            other = {"on_cpu" if check.comparison == "device" else "control": beside.get(name)}
            seen = compare.Observed(name, f"{index}/{name}", after[name], **other)
            if not compare.well_formed(tally, seen, expected.outputs[seen.key], _allowed_dtypes(name, dtype)):
                return False
            # Decay pulls every element one way, so a lost update or a rounded decay factor would look like a bias.
            bias = name == "param" and not scenario.decays and scenario.where.typical
            verdict = compare.assess(tally, seen, expected, bias=bias)
            telling = _moves(start, expected.values[seen.key], verdict) if name == "param" else None
            compare.record(tally, seen, expected, verdict, telling)
        return True


def _allowed_dtypes(name: str, param: torch.dtype) -> list[torch.dtype]:
    """State may be wider than its parameter, and not narrower. torch keeps scalars in fp32 even for fp64."""
    halves = [torch.float16, torch.bfloat16] if param.itemsize == 2 else []
    return [param] if name == "param" else list(dict.fromkeys([param, *halves, torch.float32, torch.float64]))


def _moves(start: Tensor, want: Array, verdict: Verdict) -> Mask:
    """The elements at which a step that did nothing would fail. Only those show that the optimizer works."""
    values = flat_array(start)
    with np.errstate(invalid="ignore"):
        moves: Mask = np.abs(want - values) > verdict.allowed + Format.of(start.dtype).ulp(values)
    return moves
