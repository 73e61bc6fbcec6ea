"""`harness hunt`: searches for inputs on which a subject fails, and shrinks them."""

import functools
import time
from dataclasses import replace

from ...checks.cases import execute_case
from ...checks.common.context import Context
from ...checks.common.execution import Execution
from ...plan.check import CaseCheck
from ...results.find import Find
from ...results.result import Result
from .candidate import OpHunt, fails
from .driver import smallest_failure
from .exhaustive import try_every_length, try_every_value
from .optimizer import OptimizerHunt, runs
from .search import candidates, pin


def hunt(check: CaseCheck, how: Execution, seconds: float) -> tuple[Result, Find | None]:
    """There is no `Find` if the check could not start."""
    find = None

    def body(context: Context) -> Result:
        nonlocal find
        find, repeated = (_of_optimizer if check.is_optimizer else _of_op)(context, check, seconds)
        if repeated is not None and fails(repeated):
            return repeated
        reason = "" if find.trials else "no input could be judged"
        if find.keys:
            find, reason = replace(find, keys={}), "a failure did not repeat"
        return Result(**check.labels, status="inconclusive" if reason else "passed", reason=reason)

    result = execute_case(check, body, how)
    return result, find


def _of_optimizer(context: Context, check: CaseCheck, seconds: float) -> tuple[Find, Result | None]:
    """What was found, and the result of running that once more."""
    search, deadline = OptimizerHunt(context, check), time.monotonic() + seconds
    run = smallest_failure(functools.partial(runs, check), search.run, check.seed, deadline, _to_shrink(seconds))
    find = Find(trials=search.count, worst=search.worst, keys=run.keys(check) if run else {})
    return find, search.run(run) if run else None


def _of_op(context: Context, check: CaseCheck, seconds: float) -> tuple[Find, Result | None]:
    start = time.monotonic()
    search = OpHunt(context, check)
    values, found = try_every_value(search)
    found = found or try_every_length(search, start + seconds / 3)
    strategy = functools.partial(candidates, search)
    found = found or smallest_failure(strategy, search.run, check.seed, start + seconds, _to_shrink(seconds))
    find = replace(pin(check, found) if found else Find(), trials=search.count, values=values, worst=search.worst)
    return find, search.run(found) if found else None


def _to_shrink(seconds: float) -> float:
    return max(10.0, seconds / 2)
