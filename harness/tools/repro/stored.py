"""The `inputs` of a saved failure, in format 1: a sample or a scenario as plain data and tensors, and its rerun."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ...checks.cases import execute_case
from ...checks.common.execute import Context
from ...checks.op.case import OpCaseCheck
from ...checks.optimizer.check import OptimizerCheck
from ...errors import CaseError, Problem
from ...inputs.sample import Sample, Signature, Upstream, Where, encoded_state
from ...inputs.scenarios import Parameter, Scenario
from ...plan.check import CaseCheck, output_key
from ...plan.execution import Actor, Execution
from ...results import failures
from ...results.records import plain
from ...results.result import Result
from ...spec import grid
from ...spec.case import Case, display_path
from ...spec.layouts import layout_of

Stored = tuple[dict[str, Any], dict[str, Tensor]]
UPSTREAM_PREFIX = "upstream/"
_SIGNATURE_TUPLES = ("state", "gradients", "mutable", "scratch")
_SCENARIO_FIELDS = ("steps", "amplified", "decays", "varied_group", "lr_change", "closure", "refusable")


def rerun(check: CaseCheck, how: Execution, folder: Path) -> Result:
    return execute_case(check, lambda context: _rerun(context, check, folder), how)


def _rerun(context: Context, check: CaseCheck, folder: Path) -> None:
    case, data = check.case, failures.read(folder).inputs
    assert data is not None
    try:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / failures.TENSORS).items()}
        names = _names(case, data["where"]["coordinates"]["sizes"])
        if check.is_optimizer:
            scenario = to_scenario(data, tensors, names, tuple(group.args for group in case.params))
        else:
            sample = to_sample(data, tensors, names)
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        message = f"the saved failure in {display_path(folder)} is damaged: {type(error).__name__}: {error}"
        raise CaseError([Problem(message)]) from None
    if check.is_optimizer:
        OptimizerCheck(context, check).run_scenario(scenario)
    elif (inputs := list(sample.signature.slots)) != list(case.inputs):
        raise CaseError([Problem(f"the failure was saved with the inputs {', '.join(inputs)}", ("inputs",))])
    else:
        loop = OpCaseCheck(context, check).loop
        with context.stages.running(Actor.SUBJECT):
            encoded = encoded_state(loop.subject.module(sample.names))
        loop.run([replace(sample, encoded_state=encoded)])


def _names(case: Case, saved: Mapping[str, Any]) -> dict[str, Any]:
    """With the sweep's own values where it still has them, since JSON knows neither tuples nor infinity."""
    rows = (row for row in grid.rows(case) if all(plain(value) == saved.get(name) for name, value in row.items()))
    return {**saved, **next(rows, {})}


def from_sample(sample: Sample) -> Stored:
    data = {name: getattr(sample.signature, name) for name in (*_SIGNATURE_TUPLES, "slots", "scratch_upstream")}
    data |= {
        "identity": sample.identity,
        "upstream": sample.upstream.suite,
        "upstream_layout": sample.upstream.layout,
        "special": sample.special,
        "scalable": sample.scalable,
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
    roles: dict[str, Any] = {name: tuple(data[name]) for name in _SIGNATURE_TUPLES}
    signature = Signature(data["slots"], frozenset(data["keywords"]), **roles)
    return Sample(
        _to_where(data["where"]),
        names,
        tensors={name: tensors[name] for name in data["order"]},
        signature=replace(signature, scratch_upstream=data.get("scratch_upstream", False)),
        layouts={name: layout_of(layout, tensors[name].shape) for name, layout in data["layouts"].items()},
        upstream=Upstream(data["upstream"], given=given, layout=data["upstream_layout"]),
        special=data["special"],
        identity=tuple(data["identity"]),
        scalable=tuple(data.get("scalable", ())),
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
