"""An optimizer at work on private copies of a scenario's parameters."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..inputs import layouts
from ..inputs.scenarios import Scenario
from .placed import Placed, to_cpu

# A parameter's tensors: "param", and each state tensor as "state.<name>".
Snapshot = dict[str, Tensor]
# Parameters to the optimizers that hold them, outermost first.
Build = Callable[[Sequence[Tensor]], list[Any]]


def states_of(optimizers: Sequence[Any], param: Tensor) -> list[dict[str, Any]]:
    """The dictionaries in which the optimizers keep a parameter's state."""
    tables = [getattr(optimizer, "state", None) for optimizer in optimizers]
    return [table[param] for table in tables if table is not None and param in table]


class OptimizerRun:
    def __init__(self, build: Build, scenario: Scenario, device: str, *, in_fp32: bool = False) -> None:
        self._scenario, self._device, self._in_fp32 = scenario, device, in_fp32
        self._placed = [self._place(parameter.values, parameter.layout) for parameter in scenario.parameters]
        self._grads: list[Placed] = []
        self.params = [placed.tensor.requires_grad_() for placed in self._placed]
        self.optimizers = build(self.params)

    def _place(self, values: Tensor, layout: str) -> Placed:
        values = values.float() if self._in_fp32 else values
        return Placed(values, layouts.LAYOUTS[layout](tuple(values.shape)), self._device)

    def step(self, grads: Sequence[Tensor]) -> None:
        self._grads = [self._place(grad, p.layout) for grad, p in zip(grads, self._scenario.parameters, strict=True)]
        for param, grad in zip(self.params, self._grads, strict=True):
            param.grad = grad.tensor
        self.optimizers[0].step()

    def _tensors(self, param: Tensor) -> Snapshot:
        states = reversed(states_of(self.optimizers, param))
        named = {f"state.{name}": value for state in states for name, value in state.items()}
        return {"param": param, **{name: value for name, value in named.items() if isinstance(value, Tensor)}}

    def snapshots(self) -> list[Snapshot]:
        return [{name: to_cpu(tensor) for name, tensor in self._tensors(param).items()} for param in self.params]

    @torch.no_grad()
    def adopt(self, snapshots: Sequence[Snapshot]) -> None:
        """Takes over another run's parameters and state, so that both make the next step from the same point."""
        for param, snapshot in zip(self.params, snapshots, strict=True):
            for name, tensor in self._tensors(param).items():
                if name in snapshot and snapshot[name].shape == tensor.shape:
                    tensor.copy_(snapshot[name])

    def damage(self, index: int, may_change_grad: bool) -> Iterator[tuple[str, str, str]]:
        """The kind, the tensor and a description of each write to one parameter that the case does not allow."""
        if self._placed[index].written()[1]:
            yield "overwrite", "param", "memory outside the parameter's view was overwritten"
        inside, outside = self._grads[index].written()
        if inside and not may_change_grad:
            yield "mutation", "grad", ".grad was overwritten, and the case does not say mutates: [grad]"
        if outside:
            yield "overwrite", "grad", "memory outside the gradient's view was overwritten"
