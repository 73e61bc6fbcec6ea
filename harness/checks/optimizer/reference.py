"""What one step should give, by an update rule or by an optimizer in float64, from the subject's state before it."""

import copy
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from ...errors import CaseError, Problem
from ...inputs.scenarios import Scenario
from ...numerics.formats import Format, widened
from ...oracle.expectation import Expectation, float64_by_default
from ...plan.check import CaseCheck
from ...references import rules
from ...spec import resolve
from ...spec.case import folder
from ...spec.fields import leaves
from ...spec.sources import built_in_rules
from ...subjects.optimizer_run import LR_FACTOR, OptimizerRun, Snapshot, change_lr, states_of
from .declared import as_numbers
from .hyper import Hyper

Grads = Sequence[Tensor | None]
# A parameter's position, and the name of a tensor in its snapshot.
StepKey = tuple[int, str]

_USUAL_MASTERS = ("master", "master_param", "master_weight", "fp32_param")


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
        """The whole scenario in float64 on the CPU, step by step, without a bound."""


def named_inputs(before: Sequence[Snapshot], grads: Grads) -> dict[str, Tensor]:
    tensors = {f"{index}/{name}": tensor for index, snapshot in enumerate(before) for name, tensor in snapshot.items()}
    return tensors | {f"{index}/grad": grad for index, grad in enumerate(grads) if grad is not None}


def dtypes_of(scenario: Scenario) -> list[torch.dtype]:
    return list(dict.fromkeys(parameter.values.dtype for parameter in scenario.parameters))


def rule_of(check: CaseCheck) -> Callable[..., Any] | None:
    """The case's update rule, or None if an optimizer in float64 is the reference."""
    if check.case.reference is None:
        return None
    name = check.case.reference.rule
    if isinstance(name, str) and name.isidentifier():
        rule: Callable[..., Any] = getattr(
            importlib.import_module(f"{rules.__name__}.{built_in_rules()[name].module}"), name
        )
        return rule
    rule = resolve.target(name, folder(check.case))
    return None if isinstance(rule, type) or len(resolve.parameters(rule)) < 3 else rule


def hyper_defaults(rule: Callable[..., Any]) -> dict[str, Any]:
    """A rule's hyper-parameters with their defaults; `inspect.Parameter.empty` where it has none."""
    found = list(resolve.parameters(rule).values())[3:]
    named = [p for p in found if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name not in ("step", "dtype")]
    return {parameter.name: parameter.default for parameter in named}


def master_of(check: CaseCheck, snapshot: Snapshot) -> str | None:
    """The name of the state tensor that holds the parameter in full precision."""
    names = (f"state.{name}" for name in ([check.case.master] if check.case.master else _USUAL_MASTERS))
    return next((name for name in names if name in snapshot and snapshot[name].shape == snapshot["param"].shape), None)


@dataclass(frozen=True)
class _Progress:
    """How far one parameter has come. The steps are counted here, and never read from the subject."""

    steps: int = 0
    state: tuple[str, ...] = ()


class RuleReference:
    def __init__(
        self, check: CaseCheck, scenario: Scenario, hyper: Hyper, rule: Callable[..., Any], device: str
    ) -> None:
        self._check, self._scenario, self.rule, self._device = check, scenario, rule, device
        self._progress = [_Progress() for _ in scenario.parameters]
        self._lr = (hyper.rule_lr,) if hyper.lr else None
        self._signature = resolve.parameters(rule)
        self._hyper = [hyper.for_rule(group, hyper_defaults(rule)) for group in range(len(scenario.groups))]
        if missing := [name for name, value in self._hyper[0].items() if value is inspect.Parameter.empty]:
            message = f"the rule needs {', '.join(missing)}; give it in args, or map it with rename"
            raise CaseError([Problem(message, ("reference",))])
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._signature.values()):
            for group, values in enumerate(self._hyper):
                self._hyper[group] = {name: as_numbers(value) for name, value in hyper.given(group).items()} | values

    @property
    def state_names(self) -> set[str]:
        return {name for progress in self._progress for name in progress.state}

    def _scalars(self, step: int) -> dict[str, Tensor]:
        """As tensors they carry an error, so that `1 - beta2` allows for a kernel that holds beta2 in fp32."""
        change = self._scenario.lr_change
        factor = LR_FACTOR if change is not None and step >= change else 1.0
        return {
            f"hyper/{group}/{path}": torch.tensor(value * (factor if path == self._lr else 1), dtype=torch.float64)
            for group, values in enumerate(self._hyper)
            for path, value in leaves(values)
            if isinstance(value, float) or (path == self._lr and isinstance(value, int))
        }

    def expect(
        self, step: int, before: Sequence[Snapshot], grads: Grads, after: Sequence[Snapshot]
    ) -> dict[torch.dtype, StepExpectation]:
        scalars, progress = self._scalars(step), list(self._progress)
        inputs = named_inputs(before, grads) | scalars

        def program(dtype: torch.dtype, inputs: dict[str, Tensor]) -> dict[StepKey, Tensor]:
            indices = [at for at, parameter in enumerate(self._scenario.parameters) if parameter.values.dtype == dtype]
            starts = {at: self._start(at, inputs, progress[at], before[at]) for at in indices}
            ends = {at: self._update(at, inputs, progress[at], *starts[at]) for at in indices}
            if self._is_rightly_skipped(before[0], after[0], [state for _, state in ends.values()], dtype):
                ends, self._progress = starts, list(progress)
            stored = {at: self._stored(*ends[at], after[at]) for at in indices}
            return {(at, name): tensor for at in indices for name, tensor in stored[at].items()}

        return {
            dtype: StepExpectation(
                functools.partial(program, dtype),
                inputs,
                dtype,
                hyper=scalars,
                tf32=self._check.tf32,
                device=self._device,
            )
            for dtype in dtypes_of(self._scenario)
        }

    def trajectory(self) -> Iterator[list[Snapshot]]:
        points: list[tuple[Tensor, dict[str, Tensor]]] = [(widened(p.values), {}) for p in self._scenario.parameters]
        for step in range(1, self._scenario.steps + 1):
            grads = [None if grad is None else widened(grad) for grad in self._scenario.gradients(step)]
            inputs = named_inputs([], grads) | self._scalars(step)
            with float64_by_default():
                points = [self._update(at, inputs, self._progress[at], *point) for at, point in enumerate(points)]
            yield [self._stored(param, state, {"param": param}) for param, state in points]

    def _key(self, name: str) -> str:
        return f"state.{self._check.case.state.get(name, name)}"

    def _start(
        self, index: int, inputs: Mapping[str, Tensor], progress: _Progress, before: Snapshot
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The parameter and its true state. A master counts only once a step has vouched for it."""
        master = master_of(self._check, before) if progress.steps else None
        state = {name: inputs[f"{index}/{self._key(name)}"] for name in progress.state}
        if "scale" in before:
            state = {name: tensor / float(before["scale"]) for name, tensor in state.items()}
        return inputs[f"{index}/{master or 'param'}"], state

    def _stored(self, param: Tensor, state: Mapping[str, Tensor], after: Snapshot) -> Snapshot:
        """As the subject keeps them."""
        stored = {self._key(name): t * float(after["scale"]) if "scale" in after else t for name, t in state.items()}
        master = master_of(self._check, after)
        return {"param": param, **({master: param} if master else {}), **stored}

    def _is_rightly_skipped(
        self, before: Snapshot, after: Snapshot, states: Sequence[Mapping[str, Tensor]], dtype: torch.dtype
    ) -> bool:
        """An optimizer that lowers its state's scale has skipped the step, which it may if the state overflowed."""
        if "scale" not in before or float(after["scale"]) >= float(before["scale"]):
            return False
        limit = 0.99 * Format.of(dtype).max / float(before["scale"])
        return any(not (tensor.abs() < limit).all() for state in states for tensor in state.values())

    def _update(
        self, index: int, inputs: Mapping[str, Tensor], progress: _Progress, param: Tensor, state: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if f"{index}/grad" not in inputs:
            return param, state
        parameter = self._scenario.parameters[index]

        def tracked(value: Any, path: tuple[Any, ...]) -> Any:
            if isinstance(value, list | tuple):
                return tuple(tracked(item, (*path, at)) for at, item in enumerate(value))
            return inputs.get(f"hyper/{parameter.group}/{path}", value)

        keywords = {name: tracked(value, (name,)) for name, value in self._hyper[parameter.group].items()}
        offered = {"step": progress.steps + 1, "dtype": parameter.values.dtype}
        keywords |= {name: value for name, value in offered.items() if name in self._signature}
        match self.rule(param, inputs[f"{index}/grad"], dict(state), **keywords):
            case (Tensor() as new, Mapping() as after) if all(isinstance(value, Tensor) for value in after.values()):
                self._progress[index] = replace(progress, steps=progress.steps + 1, state=tuple(after))
                return new, dict(after)
            case _:
                raise TypeError("a rule returns (param, state), where state is a dict of tensors")


class Float64Reference:
    """If it is the subject itself, it cannot see a wrong formula."""

    def __init__(self, check: CaseCheck, scenario: Scenario, hyper: Hyper, device: str) -> None:
        self._check, self._scenario, self._lr, self._device = check, scenario, hyper.lr, device
        self._build = functools.partial(hyper.reference, resolve.target(check.reference, folder(check.case)))
        self._latest: tuple[list[Any], list[Tensor]] | None = None
        # These hyper-parameters are plain numbers, so the error of `1 - beta` in fp32 must be allowed for by hand.
        stated = as_numbers(list(hyper.stated(0).values()))
        decays = [value for _, value in leaves(stated) if isinstance(value, float) and 0.5 < value < 1]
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
            dtype: StepExpectation(
                program, inputs, dtype, tf32=self._check.tf32, scalar_slack=self._slack, device=self._device
            )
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
