"""An optimizer at work on private copies of a scenario's parameters."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..inputs.scenarios import Scenario
from ..plan.check import OutputKey, Role, output_key
from ..spec import resolve
from ..spec.layouts import layout_of
from .backends.base import plain_step
from .guards import Damage, GuardedCopy, fetched, guarded
from .settings import seed_global_generators

# A parameter's tensors: "param", each state tensor as "state.<name>", and "scale" if the state is stored scaled.
Snapshot = dict[str, Tensor]
# Parameters to the optimizers that hold them, outermost first.
Build = Callable[[Sequence[Tensor]], list[Any]]
LR_FACTOR = 0.25


def snapshot_key(name: str) -> OutputKey:
    """Of one of a snapshot's tensors."""
    if name == "param":
        return OutputKey(Role.PARAMETER, name)
    return output_key(name) if name == "scale" else OutputKey(Role.STATE, name.removeprefix("state."))


def states_of(optimizers: Sequence[Any], param: Tensor) -> list[Mapping[str, Any]]:
    """The mappings in which the optimizers keep a parameter's state."""
    tables = [getattr(optimizer, "state", None) for optimizer in optimizers]
    return [table[param] for table in tables if table is not None and param in table]


def set_hyper(group: MutableMapping[str, Any], name: str, value: Any) -> None:
    """As a scheduler does it: a value that is kept as a tensor stays that tensor."""
    if isinstance(group[name], Tensor):
        group[name].fill_(value)
    else:
        group[name] = value


def change_lr(optimizer: Any, name: str | None) -> None:
    for group in getattr(optimizer, "param_groups", ()):
        if name is not None and group.get(name) is not None:
            set_hyper(group, name, float(group[name]) * LR_FACTOR)


class OptimizerRun:
    """`lr` is the subject's name for its learning rate, and `scale` the attribute by which its state is multiplied.

    Its snapshots lie on the device that it is `judged_on`.
    Its methods take and return plain data, so that a recording can stand in for it.
    """

    def __init__(
        self,
        build: Build,
        scenario: Scenario,
        device: str,
        *,
        dtype: torch.dtype | None = None,
        lr: str | None = None,
        scale: str | None = None,
        stepper: Callable[[Any], Callable[..., Any]] = plain_step,
        judged_on: str = "cpu",
    ) -> None:
        self._judged_on = judged_on
        self._scenario, self._device, self._dtype, self._lr, self._scale = scenario, device, dtype, lr, scale
        self._placed = [self._place(parameter.values, parameter.layout) for parameter in scenario.parameters]
        self._grads: list[GuardedCopy | None] = [None] * len(self._placed)
        self.params = [placed.tensor.requires_grad_() for placed in self._placed]
        with guarded(device):
            self.optimizers = build(self.params)
        self._step = stepper(self.optimizers[0])

    def _place(self, values: Tensor, layout: str) -> GuardedCopy:
        values = values.to(self._judged_on, self._dtype or values.dtype)
        return GuardedCopy(values, layout_of(layout, values.shape), self._device)

    def _gradient(self, index: int, values: Tensor | None) -> GuardedCopy | None:
        """In the last step's memory, as after `zero_grad(set_to_none=False)`, so that a state that aliases it shows."""
        if values is None:
            return None
        placed = self._place(values, self._scenario.parameters[index].grad_layout)
        previous = self._grads[index]
        return placed if previous is None else previous.refilled(placed)

    def step(self, step: int, grads: Sequence[Tensor | None]) -> None:
        self._grads = [self._gradient(index, grad) for index, grad in enumerate(grads)]
        tensors = [None if grad is None else grad.tensor for grad in self._grads]
        if step == self._scenario.lr_change:
            change_lr(self.optimizers[0], self._lr)
        # Stochastic rounding then falls the same way in a resumed run as in an unbroken one.
        seed_global_generators(step, self._device)
        for param, grad in zip(self.params, tensors, strict=True):
            param.grad = None if self._scenario.closure else grad

        def closure() -> Tensor:
            for param in self.params:
                param.grad = None
            pairs = zip(self.params, tensors, strict=True)
            loss = torch.stack([(param * grad).sum() for param, grad in pairs if grad is not None]).sum()
            loss.backward()
            return loss

        with guarded(self._device):
            if self._scenario.closure:
                self._step(closure)
            else:
                self._step()

    def takes_closure(self) -> bool:
        return bool(resolve.parameters(self.optimizers[0].step))

    def attributes(self, names: Sequence[str]) -> dict[str, Any]:
        """Those of the names that the optimizer itself has, with their values."""
        found = {name: getattr(self.optimizers[0], name) for name in names if hasattr(self.optimizers[0], name)}
        return {name: value.tolist() if isinstance(value, Tensor) else value for name, value in found.items()}

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            setattr(self.optimizers[0], name, value)

    def _tensors(self, param: Tensor) -> Snapshot:
        states = reversed(states_of(self.optimizers, param))
        named = {f"state.{name}": value for state in states for name, value in state.items()}
        return {"param": param, **{name: value for name, value in named.items() if isinstance(value, Tensor)}}

    def snapshots(self) -> list[Snapshot]:
        shared = {}
        if self._scale is not None:
            scale = float(getattr(self.optimizers[0], self._scale))
            shared["scale"] = torch.tensor(scale, dtype=torch.float64, device="cpu")
        snapshots = []
        for param in self.params:
            tensors = shared | self._tensors(param)
            snapshots.append({name: fetched(tensor, self._judged_on) for name, tensor in tensors.items()})
        return snapshots

    @torch.no_grad()
    def adopt(self, snapshots: Sequence[Snapshot]) -> None:
        """Takes over another run's parameters and state, so that both make the next step from the same point."""
        if self._scale is not None and "scale" in snapshots[0]:
            scale = float(snapshots[0]["scale"])
            if scale != getattr(self.optimizers[0], self._scale):
                setattr(self.optimizers[0], self._scale, scale)
        for param, snapshot in zip(self.params, snapshots, strict=True):
            for name, tensor in self._tensors(param).items():
                if name in snapshot and snapshot[name].shape == tensor.shape:
                    tensor.copy_(snapshot[name])

    def damage(self, index: int, may_change_grad: bool) -> list[Damage]:
        """To one parameter and its gradient."""
        found = []
        if self._placed[index].written()[1]:
            found.append(Damage("overwrite", "param", "memory outside the parameter's view was overwritten"))
        if (placed := self._grads[index]) is None:
            return found
        inside, outside = placed.written()
        # The optimizer may also have put another tensor in the gradient's place.
        current = self.params[index].grad
        is_replaced = current is not placed.tensor and not placed.holds(current)
        # An optimizer that never calls its closure has no gradient to change. Its step is wrong instead.
        if (inside or is_replaced) and not may_change_grad and not (self._scenario.closure and current is None):
            found.append(Damage("mutation", "grad", ".grad was changed, and the case does not say mutates: [grad]"))
        if outside:
            found.append(Damage("overwrite", "grad", "memory outside the gradient's view was overwritten"))
        return found
