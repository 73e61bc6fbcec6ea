"""A check on the inputs of a saved failure, with the case and the code as they are now."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from ...checks.cases import execute_case
from ...checks.common.context import Context
from ...checks.common.execution import Execution
from ...checks.op.case import OpCaseCheck
from ...checks.optimizer.check import OptimizerCheck
from ...errors import CaseError, Problem
from ...plan.check import CaseCheck
from ...results import failures
from ...results.records import plain
from ...results.result import Result
from ...spec import grid
from ...spec.case import Case, display_path
from . import stored


def rerun(check: CaseCheck, how: Execution, folder: Path) -> Result:
    return execute_case(check, lambda context: _rerun(context, check, folder), how)


def _rerun(context: Context, check: CaseCheck, folder: Path) -> None:
    case, data = check.case, failures.read(folder).inputs
    assert data is not None
    try:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / failures.TENSORS).items()}
        names = _names(case, data["where"]["coordinates"]["sizes"])
        if check.is_optimizer:
            scenario = stored.to_scenario(data, tensors, names, tuple(group.args for group in case.params))
        else:
            sample = stored.to_sample(data, tensors, names)
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        message = f"the saved failure in {display_path(folder)} is damaged: {type(error).__name__}: {error}"
        raise CaseError([Problem(message)]) from None
    if check.is_optimizer:
        OptimizerCheck(context, check).run_scenario(scenario)
    elif (inputs := list(sample.signature.slots)) != list(case.inputs):
        raise CaseError([Problem(f"the failure was saved with the inputs {', '.join(inputs)}", ("inputs",))])
    else:
        OpCaseCheck(context, check).loop.run([sample])


def _names(case: Case, saved: Mapping[str, Any]) -> dict[str, Any]:
    """With the sweep's own values where it still has them, since JSON knows neither tuples nor infinity."""
    rows = (row for row in grid.rows(case) if all(plain(value) == saved.get(name) for name, value in row.items()))
    return {**saved, **next(rows, {})}
