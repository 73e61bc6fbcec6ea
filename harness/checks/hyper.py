"""An optimizer's hyper-parameters: those that the subject is built with, and those that its rule is told."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import resolve
from ..inputs.scenarios import Scenario
from ..plan import Check
from ..spec.case import folder
from .calling import arguments

# Usual values make eps and decay too small to see. With these, every term moves the result by many ulps.
AMPLIFIED: dict[str, Any] = {
    "lr": 0.1,
    "betas": (0.8, 0.95),
    "beta1": 0.8,
    "beta2": 0.95,
    "eps": 1e-3,
    "weight_decay": 0.1,
    "momentum": 0.8,
    "trust_coef": 0.5,
}


def is_numeric(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(isinstance(item, int | float) and not isinstance(item, bool) for item in items)


@dataclass(frozen=True)
class Layer:
    """An optimizer class with its arguments. A wrapper and the optimizer inside it are two layers."""

    factory: Callable[..., Any]
    args: Mapping[str, Any]

    def with_args(self, args: Mapping[str, Any]) -> "Layer":
        return replace(self, args={**self.args, **args})


def build(
    layers: Sequence[Layer], groups: Sequence[Mapping[str, Any]], members: Sequence[Sequence[Tensor]]
) -> list[Any]:
    """The optimizers, outermost first."""
    held: Any = [{**group, "params": list(params)} for group, params in zip(groups, members, strict=True)]
    if len(groups) == 1 and not groups[0]:
        held = list(members[0])
    built: list[Any] = []
    for layer in reversed(layers):
        held = layer.factory(held, **layer.args)
        built.insert(0, held)
    return built


class Hyper:
    """The hyper-parameters of one scenario. `wanted` are the rule's, by the rule's names; None if there is no rule."""

    def __init__(self, check: Check, scenario: Scenario, wanted: Sequence[str] | None) -> None:
        case, names = check.case, scenario.names
        self._scenario, self._rename = scenario, case.rename
        self.options = arguments(case.reference.options, names) if case.reference else {}
        self._variant = arguments(check.overrides.args, names)
        self._groups: list[dict[str, Any]] = [arguments(dict(group), names) for group in scenario.groups]
        self._layers = [Layer(resolve.target(check.subject, folder(case)), arguments(case.args, names))]
        if case.wraps is not None:
            self._layers.append(
                Layer(resolve.target(case.wraps.optimizer, folder(case)), arguments(case.wraps.args, names))
            )
        for name, value in arguments(dict(scenario.args or {}), names).items():
            self._set(self._owner(name), name, value)
        self._declared = self._declared_defaults()
        if scenario.amplified:
            self._amplify([name for name in AMPLIFIED if wanted is None or name in wanted])

    def subject(self, params: Sequence[Tensor]) -> list[Any]:
        return self._build(self._layers[0].with_args(self._variant), params)

    def twin(self, factory: Callable[..., Any], params: Sequence[Tensor]) -> list[Any]:
        """The reference optimizer, which gets only the case's own arguments."""
        return self._build(replace(self._layers[0], factory=factory), params)

    def given(self, group: int) -> dict[str, Any]:
        """Everything that the case says about a group, by the subject's names."""
        merged = {name: value for layer in reversed(self._layers) for name, value in layer.args.items()}
        return merged | self._groups[group]

    def stated(self, group: int) -> dict[str, Any]:
        """`given`, with the subject's own defaults for the numbers that the case leaves out.

        Switches are never taken from the subject: one that it turns on unasked is a fault.
        """
        return self._declared | self.given(group)

    def for_rule(self, group: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """A value for each of the rule's hyper-parameters, whose own `defaults` come last."""
        stated = self.stated(group)
        found = {name: stated[key] for name in defaults if (key := self._rename.get(name, name)) in stated}
        return {**defaults, **found, **self.options}

    def _build(self, outer: Layer, params: Sequence[Tensor]) -> list[Any]:
        pairs = list(zip(params, self._scenario.parameters, strict=True))
        members = [[param for param, p in pairs if p.group == at] for at in range(len(self._groups))]
        return build([outer, *self._layers[1:]], self._groups, members)

    def _probe(self) -> list[Any]:
        parameters = self._scenario.parameters
        return self.subject([torch.nn.Parameter(parameter.values.clone()) for parameter in parameters])

    def _declared_defaults(self) -> dict[str, Any]:
        declared: dict[str, Any] = {}
        for layer, optimizer in reversed(list(zip(self._layers, self._probe(), strict=True))):
            signature = {name: parameter.default for name, parameter in resolve.parameters(layer.factory).items()}
            attributes = {name: value for name, value in vars(optimizer).items() if name in AMPLIFIED}
            for source in (attributes, getattr(optimizer, "defaults", {}), signature):
                declared |= {name: value for name, value in source.items() if is_numeric(value)}
        return {name: value for name, value in declared.items() if name not in self._variant}

    def _owner(self, name: str) -> int:
        """The layer that takes an argument: the one that was given it, else the first that names it, else the last."""
        places = range(len(self._layers))
        given = (at for at in places if name in self._layers[at].args)
        named = (at for at in places if name in resolve.parameters(self._layers[at].factory))
        return next(given, next(named, places[-1]))

    def _set(self, at: int, name: str, value: Any) -> None:
        self._layers[at] = self._layers[at].with_args({name: value})

    def _amplify(self, names: Sequence[str]) -> None:
        for name in names:
            key = self._rename.get(name, name)
            value = 0.0 if name == "weight_decay" and not self._scenario.decays else AMPLIFIED[name]
            present = (self.stated(0) | self._variant).get(key)
            if name in self.options or not is_numeric(present) or _length(present) != _length(value):
                continue
            before = list(self._layers)
            self._set(self._owner(key), key, value)
            try:
                self._probe()
            except (TypeError, ValueError):
                # The subject fixes this value itself, or does not allow ours beside its other arguments.
                self._layers = before


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) else None
