"""A check on the inputs of a saved failure, with the case and the code as they are now."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from ... import failures
from ...results import plain
from ...spec import grid
from ...spec.case import Case, display_path
from ...spec.errors import CaseError, Problem
from ..context import Context
from ..op import OpCheck
from ..optimizer import OptimizerCheck
from . import stored


def rerun(context: Context, folder: Path) -> None:
    case, data = context.check.case, failures.read(folder).inputs
    assert data is not None
    try:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / failures.TENSORS).items()}
        names = _names(case, data["where"]["coordinates"]["sizes"])
        if context.check.kind == "optimizer":
            scenario = stored.to_scenario(data, tensors, names, tuple(group.args for group in case.params))
        else:
            sample = stored.to_sample(data, tensors, names)
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        message = f"the saved failure in {display_path(folder)} is damaged: {type(error).__name__}: {error}"
        raise CaseError([Problem(message)]) from None
    if context.check.kind == "optimizer":
        OptimizerCheck(context).run_scenario(scenario)
    elif list(sample.slots) != list(case.inputs):
        raise CaseError([Problem(f"the failure was saved with the inputs {', '.join(sample.slots)}", ("inputs",))])
    else:
        OpCheck(context).run_samples([sample])


def _names(case: Case, saved: Mapping[str, Any]) -> dict[str, Any]:
    """With the sweep's own values where it still has them, since JSON knows neither tuples nor infinity."""
    rows = (row for row in grid.rows(case) if all(plain(value) == saved.get(name) for name, value in row.items()))
    return {**saved, **next(rows, {})}
