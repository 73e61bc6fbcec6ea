"""A run against the stored results of an earlier one."""

from collections.abc import Collection

from .options import Options
from .reports.changes import Changes, changes
from .results import Result, Run
from .spec.vocabulary import device_type


def against(baseline: Run, run: Run, options: Options, selected: Collection[str] | None) -> Changes:
    """What the command line left out is not lost coverage. `selected` is given if `-k` or a shard chose the checks."""

    def is_asked_for(result: Result) -> bool:
        choices = [
            (result.dtype, options.dtype),
            (result.backend, options.backend),
            (device_type(result.device), [device_type(device) for device in options.device]),
        ]
        return (selected is None or result.id in selected) and all(own in given for own, given in choices if given)

    return changes(baseline.model_copy(update={"results": list(filter(is_asked_for, baseline.results))}), run)
