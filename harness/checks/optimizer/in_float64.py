"""An optimizer in float64 as the reference. If it is the subject itself, it cannot see a wrong formula."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...inputs.scenarios import Scenario
from ...oracle.expectation import float64_by_default
from ...plan.check import CaseCheck
from ...spec import resolve
from ...spec.case import folder
from ...spec.fields import leaves
from ...subjects.optimizer_run import OptimizerRun, Snapshot, change_lr, states_of
from .expectation import Grads, StepExpectation, StepKey, dtypes_of, named_inputs
from .hyper import Hyper


class Float64Reference:
    def __init__(self, check: CaseCheck, scenario: Scenario, hyper: Hyper) -> None:
        self._check, self._scenario, self._lr = check, scenario, hyper.lr
        self._build = functools.partial(hyper.reference, resolve.target(check.reference, folder(check.case)))
        self._latest: tuple[list[Any], list[Tensor]] | None = None
        # These hyper-parameters are plain numbers, so the error of `1 - beta` in fp32 must be allowed for by hand.
        decays = [value for _, value in leaves(hyper.stated(0)) if isinstance(value, float) and 0.5 < value < 1]
        self._slack = 2.0**-24 / (1 - max(decays, default=0.0))

    def expect(
        self, step: int, before: Sequence[Snapshot], grads: Grads, after: Sequence[Snapshot]
    ) -> dict[torch.dtype, StepExpectation]:
        previous = self._latest

        def program(inputs: dict[str, Tensor]) -> dict[StepKey, Tensor]:
            params = [inputs[f"{index}/param"].requires_grad_() for index in range(len(before))]
            optimizers = self._build(params)
            if previous is not None:
                _carry_over(*previous, optimizers, params, inputs)
            if step == self._scenario.lr_change:
                change_lr(optimizers[0], self._lr)
            for index, param in enumerate(params):
                param.grad = inputs.get(f"{index}/grad")
            optimizers[0].step()
            self._latest = optimizers, params
            outputs = {(index, "param"): param for index, param in enumerate(params)}
            for index, param in enumerate(params):
                found = {name: value for state in states_of(optimizers, param) for name, value in state.items()}
                # Another implementation may keep other state, and only the parameter can be compared then.
                shared = {n: v for n, v in found.items() if _is_data(n, v) and f"state.{n}" in after[index]}
                outputs |= {(index, f"state.{name}"): value for name, value in shared.items()}
            return outputs

        inputs = named_inputs(before, grads)
        return {
            dtype: StepExpectation(program, inputs, dtype, tf32=self._check.tf32, scalar_slack=self._slack)
            for dtype in dtypes_of(self._scenario)
        }

    def trajectory(self) -> Iterator[list[Snapshot]]:
        with float64_by_default():
            run = OptimizerRun(self._build, self._scenario, "cpu", dtype=torch.float64, lr=self._lr)
        for step in range(1, self._scenario.steps + 1):
            with float64_by_default():
                run.step(step, self._scenario.gradients(step))
            yield run.snapshots()


def _is_data(name: str, value: Any) -> bool:
    """The step count is left to the reference, so that a subject which miscounts cannot pass its count on."""
    return isinstance(value, Tensor) and value.is_floating_point() and name != "step"


def _carry_over(
    old: list[Any], old_params: list[Tensor], new: list[Any], params: list[Tensor], inputs: Mapping[str, Tensor]
) -> None:
    """Gives a fresh optimizer the counters of its predecessor, and the subject's state tensors."""

    def carried(key: str, name: str, value: Any) -> Any:
        return inputs[key] if key in inputs and _is_data(name, value) else _copy(value)

    for source, target in zip(old, new, strict=True):
        for theirs, ours in zip(source.param_groups, target.param_groups, strict=True):
            ours.update({key: _copy(value) for key, value in theirs.items() if key != "params"})
        for index, (old_param, param) in enumerate(zip(old_params, params, strict=True)):
            for state in states_of([source], old_param):
                target.state[param] = {n: carried(f"{index}/state.{n}", n, value) for n, value in state.items()}


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
