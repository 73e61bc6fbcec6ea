"""Hypothesis's part: it draws candidates, is steered towards the worst ratio, and shrinks a failure."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir

from ...checks.result.faults import Stop
from ...results.result import Result
from .candidate import fails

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
