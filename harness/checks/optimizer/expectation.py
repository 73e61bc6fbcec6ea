"""What one step should give, in float64, from the subject's own parameters and state before it."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ...inputs.scenarios import Scenario
from ...oracle.expectation import Expectation
from ...subjects.optimizer_run import Snapshot

Grads = Sequence[Tensor | None]
# A parameter's position, and the name of a tensor in its snapshot.
StepKey = tuple[int, str]


class StepExpectation(Expectation[StepKey]):
    @property
    def spreads_nan(self) -> bool:
        # A NaN that the subject made at an earlier step was judged then; how it spreads is of no interest.
        return False

    def names_of(self, index: int) -> list[str]:
        return [name for position, name in self.outputs if position == index]


class StepReference(Protocol):
    def expect(
        self, step: int, before: Sequence[Snapshot], grads: Grads, after: Sequence[Snapshot]
    ) -> dict[torch.dtype, StepExpectation]:
        """For the parameters of each dtype. Called once for each step, in order.

        `after` tells only how the subject keeps its state: whether it has a master, and at what scale.
        """

    def trajectory(self) -> Iterator[list[Snapshot]]:
        """The whole scenario in float64, step by step, without a bound."""


def named_inputs(before: Sequence[Snapshot], grads: Grads) -> dict[str, Tensor]:
    tensors = {f"{index}/{name}": tensor for index, snapshot in enumerate(before) for name, tensor in snapshot.items()}
    return tensors | {f"{index}/grad": grad for index, grad in enumerate(grads) if grad is not None}


def dtypes_of(scenario: Scenario) -> list[torch.dtype]:
    return list(dict.fromkeys(parameter.values.dtype for parameter in scenario.parameters))
