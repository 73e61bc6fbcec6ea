"""`harness hunt`: Hypothesis draws candidates, is steered towards the worst ratio, and shrinks a failure."""

import contextlib
import functools
import itertools
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from ...checks.cases import execute_case
from ...checks.common.execute import Context
from ...checks.result.faults import Stop
from ...plan.check import CaseCheck
from ...plan.execution import Execution
from ...results.result import Result
from ..records import Find
from .candidate import OpHunt, fails
from .crash import shrink
from .exhaustive import try_every_length, try_every_value
from .optimizer import OptimizerHunt, runs
from .search import candidates, pin

# Rounds of many short candidates take turns with rounds of a few long ones.
_SHORT_CANDIDATES, _LONG_CANDIDATES = 100, 25
_SETTINGS = hypothesis.settings(
    database=None,
    deadline=None,
    derandomize=False,
    phases=[hypothesis.Phase.generate, hypothesis.Phase.target, hypothesis.Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
)


def hunt(check: CaseCheck, how: Execution, seconds: float, trail: Path | None = None) -> tuple[Result, Find | None]:
    """There is no `Find` if the check could not start."""
    find = None

    def body(context: Context) -> Result:
        nonlocal find
        find, repeated = (_of_optimizer if check.is_optimizer else _of_op)(context, check, seconds, trail)
        if repeated is not None and fails(repeated):
            return repeated
        reason = "" if find.trials else "no input could be judged"
        if find.keys:
            find, reason = replace(find, keys={}), "a failure did not repeat"
        return Result(**check.labels, status="inconclusive" if reason else "passed", reason=reason)

    # A candidate is too small to gain from a device, and a fall back to the CPU would start the hunt again.
    result = execute_case(check, body, replace(how, reference_device="cpu"))
    return result, find


def shrink_crash(check: CaseCheck, how: Execution, seconds: float, trail: Path) -> tuple[Result, Find | None]:
    """If the process outlives this, the `Find` pins the candidate that crashed last."""
    find = None

    def body(context: Context) -> Result:
        nonlocal find
        search = _search(context, check, trail)
        found = shrink(search, seconds)
        find = replace(Find(keys=found.keys(check)) if check.is_optimizer else pin(check, found), trials=search.count)
        return Result(**check.labels, status="passed")

    result = execute_case(check, body, replace(how, reference_device="cpu"))
    return result, find


def repeat_crash(check: CaseCheck, how: Execution, trail: Path) -> Result:
    def body(context: Context) -> Result | None:
        search = _search(context, check, trail)
        return search.run(search.resume())

    return execute_case(check, body, replace(how, reference_device="cpu"))


def _search(context: Context, check: CaseCheck, trail: Path) -> OpHunt | OptimizerHunt:
    return OptimizerHunt(context, check, trail) if check.is_optimizer else OpHunt(context, check, trail)


def _of_optimizer(context: Context, check: CaseCheck, seconds: float, trail: Path | None) -> tuple[Find, Result | None]:
    """What was found, and the result of running that once more."""
    search, deadline = OptimizerHunt(context, check, trail), time.monotonic() + seconds
    run = smallest_failure(functools.partial(runs, check), search.run, check.seed, deadline, _to_shrink(seconds))
    find = Find(trials=search.count, worst=search.worst, keys=run.keys(check) if run else {})
    return find, search.run(run) if run else None


def _of_op(context: Context, check: CaseCheck, seconds: float, trail: Path | None) -> tuple[Find, Result | None]:
    start = time.monotonic()
    search = OpHunt(context, check, trail)
    values, found = try_every_value(search)
    found = found or try_every_length(search, start + seconds / 3)
    strategy = functools.partial(candidates, search)
    found = found or smallest_failure(strategy, search.run, check.seed, start + seconds, _to_shrink(seconds))
    find = replace(pin(check, found) if found else Find(), trials=search.count, values=values, worst=search.worst)
    return find, search.run(found) if found else None


def _to_shrink(seconds: float) -> float:
    return max(10.0, seconds / 2)


class _Sized(Protocol):
    @property
    def elements(self) -> int: ...


Drawn = TypeVar("Drawn", bound=_Sized)


class _Fails(Exception):
    pass


def smallest_failure(
    strategy: Callable[[bool], st.SearchStrategy[Drawn]],
    run: Callable[[Drawn], Result | None],
    seed: int,
    deadline: float,
    shrink_seconds: float,
) -> Drawn | None:
    """`strategy` is told whether the round is of long candidates. `run` gives None for one that does not apply."""
    found: list[Drawn] = []
    limit, has_run = deadline, False

    def attempt(candidate: Drawn) -> None:
        nonlocal limit, has_run
        # A first candidate always runs.
        if time.monotonic() > limit and has_run:
            raise Stop
        result = run(candidate)
        hypothesis.assume(result is not None and result.status != "skipped")
        assert result is not None
        has_run = True
        if fails(result):
            limit = limit if found else time.monotonic() + shrink_seconds
            found.append(candidate)
            raise _Fails
        if result.status != "known":
            hypothesis.target(max((output.ratio for output in result.outputs), default=0.0))

    with tempfile.TemporaryDirectory() as home:
        # Or it leaves a folder in the user's project.
        set_hypothesis_home_dir(home)
        for round in itertools.count():
            is_long = round % 2 == 1
            settings = hypothesis.settings(_SETTINGS, max_examples=_LONG_CANDIDATES if is_long else _SHORT_CANDIDATES)
            test = hypothesis.seed(seed * 10**6 + round)(settings(hypothesis.given(strategy(is_long))(attempt)))
            with contextlib.suppress(_Fails, Stop, hypothesis.errors.Flaky, hypothesis.errors.Unsatisfiable):
                test()
            if found or time.monotonic() > deadline:
                break
    return min(reversed(found), key=lambda candidate: candidate.elements, default=None)
