"""What one step should give, in float64, from the subject's own parameters and state before it."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import resolve
from ..backends.stepping import Snapshot, states_of
from ..inputs.scenarios import Scenario
from ..oracle.expectation import Expectation
from ..oracle.formats import torch_dtype
from ..plan import Check
from ..references import update_rules
from ..spec.case import folder
from ..spec.fields import leaves
from .hyper import Hyper


class StepExpectation(Expectation):
    """Its outputs are named `<parameter's position>/<tensor>`, as in `0/state.exp_avg`."""

    @property
    def spreads_nan(self) -> bool:
        # A NaN that the subject made at an earlier step was judged then; how it spreads is of no interest.
        return False

    def names_of(self, index: int) -> list[str]:
        return [key.partition("/")[2] for key in self.outputs if key.startswith(f"{index}/")]


class StepReference(Protocol):
    def expect(self, before: Sequence[Snapshot], grads: Sequence[Tensor]) -> StepExpectation:
        """Called once for each step, in order."""


def rule_of(check: Check) -> Callable[..., Any] | None:
    """The case's update rule, or None if an optimizer in float64 is the reference."""
    if check.case.reference is None:
        return None
    name = check.case.reference.rule
    rule = (
        getattr(update_rules, name)
        if isinstance(name, str) and name.isidentifier()
        else resolve.target(name, folder(check.case))
    )
    return None if isinstance(rule, type) else rule


def hyper_defaults(rule: Callable[..., Any]) -> dict[str, Any]:
    """A rule's hyper-parameters with their defaults; `inspect.Parameter.empty` where it has none."""
    found = list(resolve.parameters(rule).values())[3:]
    named = [p for p in found if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name not in ("step", "dtype")]
    return {parameter.name: parameter.default for parameter in named}


def _inputs(before: Sequence[Snapshot], grads: Sequence[Tensor]) -> dict[str, Tensor]:
    tensors = {f"{index}/{name}": tensor for index, snapshot in enumerate(before) for name, tensor in snapshot.items()}
    return tensors | {f"{index}/grad": grad for index, grad in enumerate(grads)}


class RuleReference:
    def __init__(self, check: Check, scenario: Scenario, hyper: Hyper, rule: Callable[..., Any]) -> None:
        self._check, self._scenario, self._rule = check, scenario, rule
        self._step = 0
        self._state_names: list[list[str]] = [[] for _ in scenario.parameters]
        defaults = hyper_defaults(rule)
        self._hyper = [hyper.for_rule(group, defaults) for group in range(len(scenario.groups))]
        if missing := [name for name, value in self._hyper[0].items() if value is inspect.Parameter.empty]:
            raise TypeError(f"the rule needs {', '.join(missing)}; give it in args, or map it with rename")
        if resolve.takes(rule, "any other keyword"):
            self._hyper = [hyper.given(group) | values for group, values in enumerate(self._hyper)]
        # As tensors they carry an error, so that `1 - beta2` allows for a kernel that holds beta2 in fp32.
        self._scalars = {
            f"hyper/{group}/{path}": torch.tensor(value, dtype=torch.float64)
            for group, values in enumerate(self._hyper)
            for path, value in leaves(values)
            if isinstance(value, float)
        }

    def expect(self, before: Sequence[Snapshot], grads: Sequence[Tensor]) -> StepExpectation:
        self._step += 1
        step, names = self._step, [list(names) for names in self._state_names]

        def program(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            outputs: dict[str, Tensor] = {}
            for index in range(len(before)):
                outputs |= self._update(index, inputs, step, names[index])
            return outputs

        inputs, dtype = _inputs(before, grads) | self._scalars, torch_dtype(self._check.dtype)
        return StepExpectation(program, inputs, dtype, hyper=self._scalars, tf32=self._check.tf32)

    def _stored_as(self, name: str) -> str:
        return f"state.{self._check.case.state.get(name, name)}"

    def _update(self, index: int, inputs: Mapping[str, Tensor], step: int, names: list[str]) -> dict[str, Tensor]:
        param, group = inputs[f"{index}/param"], self._scenario.parameters[index].group

        def tracked(value: Any, path: tuple[Any, ...]) -> Any:
            if isinstance(value, list | tuple):
                return tuple(tracked(item, (*path, at)) for at, item in enumerate(value))
            return inputs.get(f"hyper/{group}/{path}", value)

        keywords = {name: tracked(value, (name,)) for name, value in self._hyper[group].items()}
        offered = {"step": step, "dtype": self._scenario.parameters[index].values.dtype}
        keywords |= {name: value for name, value in offered.items() if name in resolve.parameters(self._rule)}
        state = {name: inputs[f"{index}/{self._stored_as(name)}"] for name in names}
        match self._rule(param, inputs[f"{index}/grad"], state, **keywords):
            case (Tensor() as new, Mapping() as after):
                self._state_names[index] = list(after)
                return {f"{index}/param": new} | {f"{index}/{self._stored_as(name)}": after[name] for name in after}
            case other:
                raise TypeError(
                    f"a rule returns (param, state), with state a dict of tensors, not {type(other).__name__}"
                )


class TwinReference:
    """The optimizer itself in float64. It sees lost precision, and cannot see a wrong formula."""

    def __init__(self, check: Check, scenario: Scenario, hyper: Hyper) -> None:
        self._check, self._hyper = check, hyper
        self._factory = resolve.target(check.reference, folder(check.case))
        self._latest: tuple[list[Any], list[Tensor]] | None = None
        # These hyper-parameters are plain numbers, so the error of `1 - beta` in fp32 must be allowed for by hand.
        decays = [value for _, value in leaves(hyper.stated(0)) if isinstance(value, float) and 0.5 < value < 1]
        self._slack = 2.0**-24 / (1 - max(decays, default=0.0))

    def expect(self, before: Sequence[Snapshot], grads: Sequence[Tensor]) -> StepExpectation:
        previous = self._latest

        def program(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            params = [inputs[f"{index}/param"].requires_grad_() for index in range(len(before))]
            optimizers = self._hyper.twin(self._factory, params)
            if previous is not None:
                _carry_over(*previous, optimizers, params, inputs)
            for index, param in enumerate(params):
                param.grad = inputs[f"{index}/grad"]
            optimizers[0].step()
            self._latest = optimizers, params
            outputs = {f"{index}/param": param for index, param in enumerate(params)}
            for index, param in enumerate(params):
                for state in states_of(optimizers, param):
                    outputs |= {
                        f"{index}/state.{name}": value for name, value in state.items() if _is_data(name, value)
                    }
            return outputs

        dtype = torch_dtype(self._check.dtype)
        return StepExpectation(program, _inputs(before, grads), dtype, tf32=self._check.tf32, scalar_slack=self._slack)


def _is_data(name: str, value: Any) -> bool:
    """The step count is left to the reference, so that a subject which miscounts cannot pass its count on."""
    return isinstance(value, Tensor) and value.is_floating_point() and name != "step"


def _carry_over(
    old: list[Any], old_params: list[Tensor], new: list[Any], params: list[Tensor], inputs: Mapping[str, Tensor]
) -> None:
    """Gives a fresh optimizer the counters of its predecessor, and the subject's state tensors."""
    for source, target in zip(old, new, strict=True):
        for theirs, ours in zip(source.param_groups, target.param_groups, strict=True):
            ours.update(copy.deepcopy({key: value for key, value in theirs.items() if key != "params"}))
        for index, (old_param, param) in enumerate(zip(old_params, params, strict=True)):
            for state in states_of([source], old_param):
                target.state[param] = {
                    name: inputs[key]
                    if _is_data(name, value) and (key := f"{index}/state.{name}") in inputs
                    else _copy(value)
                    for name, value in state.items()
                }


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
