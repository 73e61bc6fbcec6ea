"""An optimizer's hyper-parameters: those that the subject is built with, and those that its rule is told."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...errors import CaseError, Problem, nearest, unknown
from ...inputs.scenarios import Scenario
from ...plan.check import CaseCheck
from ...spec import resolve
from ...spec.case import Case, folder
from ...subjects.call_log import CallLog
from ...subjects.optimizer_run import set_hyper
from ..common.arguments import arguments
from .declared import as_numbers, declared_in, is_numeric
from .unshared import Unshared

# Usual values make eps and decay too small to see. With these, every term moves the result by many ulps.
AMPLIFIED: dict[str, Any] = {
    "lr": 0.1,
    "betas": (0.8, 0.95),
    "beta1": 0.8,
    "beta2": 0.95,
    "alpha": 0.9,
    "eps": 1e-3,
    "weight_decay": 0.1,
    "momentum": 0.8,
    "dampening": 0.25,
    "trust_coef": 0.5,
    "lr_decay": 0.1,
    "momentum_decay": 0.5,
}
# What the second of two groups gets.
_VARIED: dict[str, Any] = {"lr": 0.05, "betas": (0.6, 0.9), "eps": 1e-2, "weight_decay": 0.3, "momentum": 0.5}


def _is_like(value: Any, model: Any) -> bool:
    lengths = [len(item) if isinstance(item, list | tuple) else None for item in (value, model)]
    return is_numeric(value) and lengths[0] == lengths[1]


@dataclass(frozen=True)
class Layer:
    """An optimizer class, or a function that builds one, with its arguments. A wrapper and its inner one are two."""

    load: Callable[[], Callable[..., Any]]  # not called beside a recording, where the code may be missing
    args: Mapping[str, Any]

    @classmethod
    def named(cls, target: Any, case: Case, args: Mapping[str, Any]) -> "Layer":
        return cls(functools.cache(lambda: resolve.target(target, folder(case), is_subject=True)), args)

    @property
    def factory(self) -> Callable[..., Any]:
        return self.load()

    def with_args(self, args: Mapping[str, Any]) -> "Layer":
        return replace(self, args={**self.args, **args})

    @property
    def is_closed(self) -> bool:
        """Whether it takes nothing but the parameters, as `lambda params: SGD(params, lr=0.1)` does."""
        return not isinstance(self.factory, type) and len(resolve.parameters(self.factory)) == 1

    def build(self, held: Any, unshared: Unshared) -> Any:
        args = unshared.copy(dict(self.args))
        stated = [set(group) for group in held if isinstance(group, dict)] if isinstance(held, list) else []
        optimizer = self.factory(held) if self.is_closed else self.factory(held, **args)
        unshared.adopt(optimizer)
        if not self.is_closed:
            return optimizer
        for name, value in args.items():
            if name in vars(optimizer):
                setattr(optimizer, name, value)
                continue
            for at, group in enumerate(optimizer.param_groups):
                if name not in group:
                    raise TypeError(f"the optimizer has no hyper-parameter {name!r}")
                if at >= len(stated) or name not in stated[at]:
                    set_hyper(group, name, value)
        return optimizer


class Hyper:
    """The hyper-parameters of one scenario. `wanted` are the rule's, by the rule's names; None if there is no rule."""

    def __init__(self, check: CaseCheck, scenario: Scenario, wanted: Sequence[str] | None, log: CallLog) -> None:
        case, names = check.case, scenario.names
        self._log, self._device = log, check.device
        self._scenario, self._rename = scenario, case.rename
        self._options = arguments(case.reference.options, names) if case.reference else {}
        self._variant = arguments(check.overrides.args, names)
        self.groups: list[dict[str, Any]] = [arguments(dict(group), names) for group in scenario.groups]
        self._layers = [Layer.named(check.subject, case, arguments(case.args, names))]
        if (inner := case.wraps) is not None:
            self._layers.append(Layer.named(inner.optimizer, case, arguments(inner.args, names)))
        for name, value in arguments(dict(scenario.args), names).items():
            self._set(name, value)
        self._declared, per_group, outer = self._probe()
        self._has = {*per_group, *outer}
        self._require_known_keys([*per_group, *self.given(None), *map(self.key, wanted or ())])
        # Each hyper-parameter that we may change, by its usual name, which the rule or else the subject may have.
        usual = {
            name if name in AMPLIFIED else self.key(name): name for name in (AMPLIFIED if wanted is None else wanted)
        }
        self.rule_lr = usual.get("lr")
        self.lr = self.key(self.rule_lr) if self.rule_lr and self.key(self.rule_lr) in per_group else None
        keys = {name: self.key(usual[name]) for name in AMPLIFIED if name in usual and usual[name] not in self._options}
        if scenario.amplified:
            self._amplify(keys)
        if scenario.varied_group is not None:
            self._vary(
                scenario.varied_group, {n: key for n, key in keys.items() if key in per_group and key not in outer}
            )

    def key(self, name: str) -> str:
        """The subject's name for one of the rule's hyper-parameters."""
        return self._rename.get(name, name)

    @property
    def layers(self) -> list[Layer]:
        """The subject's, outermost first."""
        return [self._layers[0].with_args(self._variant), *self._layers[1:]]

    def subject(self, params: Sequence[Tensor]) -> list[Any]:
        return self._build(self.layers[0], params)

    def reference(self, factory: Callable[..., Any], params: Sequence[Tensor]) -> list[Any]:
        """The reference optimizer, which gets only the case's own arguments. It runs as a plain loop, whose every step
        the oracle can follow."""
        plain = {name: False for name in ("foreach", "fused") if self._layers[0].args.get(name)}
        return self._build(replace(self._layers[0], load=lambda: factory).with_args(plain), params)

    def given(self, group: int | None) -> dict[str, Any]:
        """Everything that the case says about a group, or with None about all of them, by the subject's names."""
        merged = {name: value for layer in reversed(self._layers) for name, value in layer.args.items()}
        return merged if group is None else merged | self.groups[group]

    def stated(self, group: int) -> dict[str, Any]:
        """`given`, with the subject's own defaults for what the case leaves out."""
        return self._declared | self.given(group)

    def for_rule(self, group: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """A value for each of the rule's hyper-parameters, whose own `defaults` come last."""
        stated = self.stated(group)
        own = {name: stated[self.key(name)] for name in defaults if self.key(name) in stated}
        return {name: as_numbers(value) for name, value in {**defaults, **own, **self._options}.items()}

    def left_to_rule(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The rule's defaults for what the subject has too, but not as a number, such as `eps=None`."""
        stated = self.stated(0)
        unstated = [name for name in defaults if name not in self._options and self.key(name) not in stated]
        return {name: defaults[name] for name in unstated if self.key(name) in self._has and is_numeric(defaults[name])}

    def _build(self, outer: Layer, params: Sequence[Tensor]) -> list[Any]:
        """The optimizers, outermost first."""
        pairs = list(zip(params, self._scenario.parameters, strict=True))
        unshared, groups = Unshared(), []
        for at, own in enumerate(self.groups):
            groups.append({**unshared.copy(own), "params": [p for p, spec in pairs if spec.group == at]})
        held: Any = list(params) if self.groups == [{}] else groups
        built: list[Any] = []
        for layer in reversed([outer, *self._layers[1:]]):
            held = layer.build(held, unshared)
            built.insert(0, held)
        return built

    def _probe(self) -> tuple[dict[str, Any], list[str], list[str]]:
        """Builds the subject, to learn its defaults, the keys of its groups, and its own attributes."""

        def probe() -> tuple[dict[str, Any], list[str], list[str]]:
            values = (parameter.values.to(self._device, copy=True) for parameter in self._scenario.parameters)
            built = self.subject([torch.nn.Parameter(tensor) for tensor in values])
            attributes = [name for optimizer in built for name in vars(optimizer)]
            return self._declared_defaults(built), list(getattr(built[-1], "defaults", {})), attributes

        return self._log.take("defaults", None, probe)

    def _signature(self, at: int) -> list[str]:
        return self._log.take("signature", None, lambda: list(resolve.parameters(self._layers[at].factory)))

    def _declared_defaults(self, probes: Sequence[Any]) -> dict[str, Any]:
        """All of a `partial`'s keywords count, since the user wrote them."""
        declared: dict[str, Any] = {}
        for layer, optimizer in reversed(list(zip(self._layers, probes, strict=True))):
            signature = {name: parameter.default for name, parameter in resolve.parameters(layer.factory).items()}
            sources = (signature, getattr(optimizer, "defaults", {}), vars(optimizer))
            declared |= declared_in(sources, is_closed=layer.is_closed)
            if isinstance(layer.factory, functools.partial):
                declared |= layer.factory.keywords
        if {"beta1", "beta2"} <= declared.keys():
            declared["betas"] = (declared["beta1"], declared["beta2"])
        return {name: value for name, value in declared.items() if name not in self._variant}

    def _require_known_keys(self, keys: Sequence[str]) -> None:
        """torch lets a group hold any key, so a typo there would go untested."""
        for at, group in enumerate(self.groups):
            for name in group:
                if name not in keys and (meant := nearest(name, keys, cutoff=0.8)):
                    raise CaseError([Problem(unknown("hyper-parameter", name, [meant]), ("params", at, name))])

    def _set(self, name: str, value: Any) -> None:
        """On the layer that was given this argument, else on the first that names it, else on the innermost."""
        places = range(len(self._layers))
        given = (at for at in places if name in self._layers[at].args)
        named = (at for at in places if name in self._signature(at))
        at = next(given, next(named, places[-1]))
        self._layers[at] = self._layers[at].with_args({name: value})

    def _amplify(self, keys: Mapping[str, str]) -> None:
        for name, key in keys.items():
            value = 0.0 if name == "weight_decay" and not self._scenario.decays else AMPLIFIED[name]
            if not _is_like((self.stated(0) | self._variant).get(key), value):
                continue
            before = list(self._layers)
            self._set(key, value)
            try:
                self._probe()
            except Exception:
                # The subject fixes this value itself, or does not allow ours beside its other arguments.
                self._layers = before

    def _vary(self, group: int, keys: Mapping[str, str]) -> None:
        for name, key in keys.items():
            present = self.stated(group).get(key)
            # What is zero even when amplified is a feature that the subject has not set up.
            if name in _VARIED and _is_like(present, _VARIED[name]) and present:
                self.groups[group][key] = _VARIED[name]
