"""`harness lint`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import resolve
from ..options import Options
from ..plan import plan
from ..spec import load, validate
from ..spec.case import Case, folder, locate
from ..spec.errors import CaseError, Problem
from .project import case_paths

# Importing these runs none of the user's code.
_LIBRARIES = ("torch.", "torch:", "F.", "nn.", "harness.")


def lint_cases(given: Sequence[Path], options: Options) -> str:
    """A line that counts what was read. Raises CaseError."""
    paths = case_paths(given)
    cases, problems = load.read(paths, options.max_memory)
    problems += [problem for case in cases for problem in _library_names(case)]
    if not cases and not problems:
        problems = [Problem("there is no .yaml or .yml file here", file=str(path)) for path in paths]
    if problems:
        raise CaseError(sorted(problems, key=lambda problem: (problem.file or "", problem.line or 0)))
    checks = sum(len(plan(case, options)) for case in cases)
    return f"{len(cases)} case{'s' * (len(cases) != 1)} and {checks} checks: no problems"


def _library_names(case: Case) -> Iterator[Problem]:
    for path, target in validate.targets(case):
        if target.startswith(_LIBRARIES) and ".py:" not in target:
            try:
                resolve.target(target, folder(case))
            except ImportError as error:
                yield locate(case, Problem(str(error), path))
