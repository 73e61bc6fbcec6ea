"""A sample or a scenario as plain data and tensors, and back. This is format 1 of a saved failure's `inputs`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...inputs.sample import Sample, Signature, Upstream
from ...inputs.scenarios import Parameter, Scenario
from ...inputs.where import Where
from ...plan.outputs import output_key
from ...spec.layouts import layout_of

Stored = tuple[dict[str, Any], dict[str, Tensor]]
UPSTREAM_PREFIX = "upstream/"
_SIGNATURE_TUPLES = ("state", "gradients", "mutable", "scratch")
_SCENARIO_FIELDS = ("steps", "amplified", "decays", "varied_group", "lr_change", "closure", "refusable")


def from_sample(sample: Sample) -> Stored:
    data = {name: getattr(sample.signature, name) for name in (*_SIGNATURE_TUPLES, "slots")}
    data |= {
        "identity": sample.identity,
        "upstream": sample.upstream.suite,
        "upstream_layout": sample.upstream.layout,
        "special": sample.special,
        "where": _from_where(sample.where),
        "keywords": sorted(sample.signature.keywords),
        "layouts": {name: layout.name for name, layout in sample.layouts.items() if layout is not None},
        "order": list(sample.tensors),
    }
    upstream = {f"{UPSTREAM_PREFIX}{key}": tensor for key, tensor in sample.upstream.given.items()}
    return data, {**sample.tensors, **upstream}


def to_sample(data: Mapping[str, Any], tensors: Mapping[str, Tensor], names: Mapping[str, Any]) -> Sample:
    given = {}
    for name, tensor in tensors.items():
        if name.startswith(UPSTREAM_PREFIX):
            given[output_key(name.removeprefix(UPSTREAM_PREFIX))] = tensor
    return Sample(
        _to_where(data["where"]),
        names,
        tensors={name: tensors[name] for name in data["order"]},
        signature=Signature(data["slots"], frozenset(data["keywords"]), *(tuple(data[n]) for n in _SIGNATURE_TUPLES)),
        layouts={name: layout_of(layout, tensors[name].shape) for name, layout in data["layouts"].items()},
        upstream=Upstream(data["upstream"], given=given, layout=data["upstream_layout"]),
        special=data["special"],
        identity=tuple(data["identity"]),
    )


def from_scenario(scenario: Scenario, has_case_groups: bool) -> Stored:
    data = {name: getattr(scenario, name) for name in _SCENARIO_FIELDS}
    data |= {
        "where": _from_where(scenario.where),
        # The groups' own arguments come from the case, as all others do.
        "groups": None if has_case_groups else len(scenario.groups),
        "parameters": [[p.group, p.layout, p.grad_layout] for p in scenario.parameters],
    }
    tensors = {f"param.{at}": parameter.values for at, parameter in enumerate(scenario.parameters)}
    for step in range(1, scenario.steps + 1):
        tensors |= {f"grad.{at}.{step}": grad for at, grad in enumerate(scenario.gradients(step)) if grad is not None}
    return data, tensors


def to_scenario(
    data: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    names: Mapping[str, Any],
    case_groups: tuple[Mapping[str, Any], ...],
) -> Scenario:
    parameters = tuple(Parameter(tensors[f"param.{at}"], *rest) for at, rest in enumerate(data["parameters"]))
    return Scenario(
        _to_where(data["where"]),
        names,
        parameters,
        lambda step: [tensors.get(f"grad.{at}.{step}") for at in range(len(parameters))],
        groups=case_groups if data["groups"] is None else ({},) * data["groups"],
        **{name: data[name] for name in _SCENARIO_FIELDS},
    )


def _from_where(where: Where) -> dict[str, Any]:
    return {name: getattr(where, name) for name in ("coordinates", "free", "typical", "ordinary", "focus")}


def _to_where(data: Mapping[str, Any]) -> Where:
    facts = {"free": tuple(data["free"]), "typical": data["typical"], "ordinary": data["ordinary"]}
    return replace(Where.from_coordinates(data["coordinates"]), focus=data.get("focus"), **facts)
