"""A run against the stored results of an earlier one."""

from collections.abc import Collection

from ..results.result import Result
from ..results.run import Run
from ..spec.options import Options
from ..spec.vocabulary import device_type, split_instruction_sets
from .changes import Changes, changes


def against(baseline: Run, run: Run, options: Options, selected: Collection[str] | None) -> Changes:
    """What the command line left out is not lost coverage. `selected` is given if `-k` or a shard chose the checks."""
    asked_for = []
    for result in baseline.results:
        is_selected = selected is None or result.id in selected
        if is_selected and result.dtype in (options.dtype or [result.dtype]) and _runs_as_asked(result, options):
            asked_for.append(result)
    return changes(baseline.model_copy(update={"results": asked_for}), run)


def _runs_as_asked(result: Result, options: Options) -> bool:
    devices, instruction_sets = split_instruction_sets(options.device)
    if result.backend in instruction_sets:
        return True
    if options.backend and result.backend not in options.backend:
        return False
    if instruction_sets and options.backend:
        devices.append("cpu")
    return not options.device or device_type(result.device) in map(device_type, devices)
