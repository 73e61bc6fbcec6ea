"""A sample or a scenario as plain data and tensors, and back. This is format 1 of a saved failure's `inputs`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...inputs.layouts import LAYOUTS
from ...inputs.sample import Sample, Where
from ...inputs.scenarios import Parameter, Scenario

Stored = tuple[dict[str, Any], dict[str, Tensor]]
_SAMPLE_TUPLES = ("state", "gradients", "mutable", "scratch", "identity")
_SCENARIO_FIELDS = ("steps", "amplified", "decays", "varied_group", "lr_change", "closure", "refusable")


def from_sample(sample: Sample) -> Stored:
    data = {
        name: getattr(sample, name) for name in (*_SAMPLE_TUPLES, "slots", "upstream", "upstream_layout", "special")
    }
    data |= {
        "where": vars(sample.where),
        "keywords": sorted(sample.keywords),
        "layouts": {name: layout.name for name, layout in sample.layouts.items() if layout is not None},
        "order": list(sample.tensors),
    }
    return data, {**sample.tensors, **{f"upstream/{name}": t for name, t in sample.given_upstream.items()}}


def to_sample(data: Mapping[str, Any], tensors: Mapping[str, Tensor], names: Mapping[str, Any]) -> Sample:
    keys: dict[str, Any] = {name: tuple(data[name]) for name in _SAMPLE_TUPLES}
    keys |= {name: data[name] for name in ("slots", "upstream", "upstream_layout", "special")}
    return Sample(
        _where(data),
        names,
        tensors={name: tensors[name] for name in data["order"]},
        keywords=frozenset(data["keywords"]),
        layouts={name: LAYOUTS[layout](tuple(tensors[name].shape)) for name, layout in data["layouts"].items()},
        given_upstream={name[9:]: tensor for name, tensor in tensors.items() if name.startswith("upstream/")},
        **keys,
    )


def from_scenario(scenario: Scenario, has_case_groups: bool) -> Stored:
    data = {name: getattr(scenario, name) for name in _SCENARIO_FIELDS}
    data |= {
        "where": vars(scenario.where),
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
        _where(data),
        names,
        parameters,
        lambda step: [tensors.get(f"grad.{at}.{step}") for at in range(len(parameters))],
        groups=case_groups if data["groups"] is None else ({},) * data["groups"],
        **{name: data[name] for name in _SCENARIO_FIELDS},
    )


def _where(data: Mapping[str, Any]) -> Where:
    return Where(**{**data["where"], "free": tuple(data["where"]["free"])})
