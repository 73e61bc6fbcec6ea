"""`harness.run`: cases to results, without pytest."""

import contextlib
import os
import warnings
from collections.abc import Sequence

from ..errors import CaseError, Problem, show
from ..plan.planning import deferred, plan_all
from ..reports.files import claimed
from ..results import failures
from ..results.result import Result
from ..results.run import Run
from ..runner.collector import Collector
from ..runner.driver import Driver
from ..runner.tasks import RunTask
from ..spec import load, validate
from ..spec.case import Case, locate
from ..spec.fields import listed
from ..spec.option_text import parse_options
from ..spec.options import Options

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
    reference_device: object = "auto",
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
        reference_device=reference_device,
    )
    found = _read(listed(cases), options)
    folder = None if out is None else load.absolute(out)
    checks = plan_all(found, options)
    collector = Collector(checks, Run(deferred=deferred(found, options)), options, folder)
    with contextlib.nullcontext() if folder is None else claimed(folder):
        collector.begin()
        try:
            with Driver(options) as driver:
                driver.run([RunTask(check) for check in checks], collector.add, folder)
        finally:
            results = collector.finish().results
    if collector.trouble:
        # An exception would take the results with it.
        warnings.warn(collector.trouble, RuntimeWarning, stacklevel=2)
    return results if folder is None else [failures.located(result, folder) for result in results]


def _read(sources: Sequence[object], options: Options) -> list[Case]:
    paths, own = [], []
    for source in sources:
        if isinstance(source, Case):
            own.append(source)
        elif isinstance(source, str | os.PathLike):
            paths.append(source)
        else:
            raise CaseError([Problem(f"expected a Case or a path, got {show(source)}")])
    cases, problems = load.read(paths, options.max_memory)
    for case in own:
        problems += [locate(case, problem) for problem in validate.problems(case, options.max_memory)]
    cases += own
    problems += load.duplicate_names(cases)
    if problems:
        raise CaseError(problems)
    return cases
