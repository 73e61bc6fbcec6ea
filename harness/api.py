"""`harness.run`: cases to results, without pytest."""

import os
from collections.abc import Sequence
from pathlib import Path

from . import failures, outcome
from .options import parse_options
from .plan import deferred, plan, running_order
from .reports.files import prepare_folder, write_reports
from .results import Result, Run
from .runner import Runner
from .spec import load, validate
from .spec.case import Case, locate
from .spec.errors import CaseError, Problem, show
from .spec.fields import listed

Source = Case | str | os.PathLike[str]


def run(
    cases: Source | Sequence[Source],
    *,
    dtype: object = None,
    device: object = None,
    backend: object = None,
    depth: str = "standard",
    seed: int = 0,
    strict: bool = False,
    timeout: float = 120.0,
    threads: int = 1,
    isolate: bool = True,
    max_memory: str | float = "4GiB",
    out: str | os.PathLike[str] | None = None,
) -> list[Result]:
    """Runs every check of a `Case`, a case file, a folder of them, or a list of these, one after another.

    The keywords are the options of `harness run`; `dtype`, `device` and `backend` take one value or a list. Reports
    are written only if `out` names a folder. A bad case or option raises `CaseError`; a failing check does not.
    """
    options = parse_options(
        dtype=dtype,
        device=device,
        backend=backend,
        depth=depth,
        seed=seed,
        strict=strict,
        timeout=timeout,
        threads=threads,
        isolate=isolate,
        max_memory=max_memory,
    )
    sources = listed(cases)
    if odd := [source for source in sources if not isinstance(source, Case | str | os.PathLike)]:
        raise CaseError([Problem(f"expected a Case or a path, got {show(odd[0])}")])
    own = [source for source in sources if isinstance(source, Case)]
    found, problems = load.read([source for source in sources if not isinstance(source, Case)], options.max_memory)
    problems += [locate(case, problem) for case in own for problem in validate.problems(case, options.max_memory)]
    if problems := problems + load.duplicate_names([*found, *own]):
        raise CaseError(problems)
    if out is not None:
        prepare_folder(Path(out))
    checks = [check for case in (*found, *own) for check in plan(case, options)]
    done: dict[int, Result] = {}
    with Runner(options) as runner:
        try:
            for position in running_order(checks):
                check = checks[position]
                done[position] = runner.run(check)
                if out is not None:
                    done[position], files = runner.capture(check, done[position], load.absolute(out))
                    failures.write(Path(out), check.id, files)
        finally:
            results = outcome.mark_stale([done[position] for position in sorted(done)], options.strict)
            if out is not None:
                complete, waiting = len(results) == len(checks), deferred([*found, *own], options)
                record = Run(complete=complete, environment=runner.environment, deferred=waiting, results=results)
                write_reports(record, Path(out))
                failures.keep_only(Path(out), results)
    return results if out is None else [failures.located(result, load.absolute(out)) for result in results]
