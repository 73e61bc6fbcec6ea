"""`harness replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument

from ..errors import CaseError, Problem, unknown
from ..plan.planning import check_of
from ..reports.terminal import printable
from ..results import failures, outcome
from ..runner.tasks import ReplayTask, RunTask
from ..spec import load
from ..spec.case import display_path
from ..spec.option_text import parse_options
from ..spec.options import RUNNING
from .arguments import command
from .driving import project_driver


@command(*RUNNING, opposites=True)
def replay(
    folder: Annotated[Path, Argument(metavar="DIR", help="A saved failure, such as reports/latest/failures/NAME.")],
    case_file: Annotated[Path | None, Argument(metavar="[PATH]", help="Its case file, if that has moved.")] = None,
    **flags: Any,
) -> int:
    """Judge a saved failure's inputs again, with the code as it is now.

    An option that is not given is as it was in the run that failed. The exit codes are those of harness run: 1 while
    it still fails, and 0 once it is mended.
    """
    folder = load.absolute(folder)
    saved = failures.read(folder)
    options = parse_options(**{name: flags.get(name, saved.options.get(name)) for name in RUNNING})
    path, before = load.absolute(case_file or _case_file(folder, saved.files)), saved.result
    cases = {case.name: case for case in load.load([path], options.max_memory)}
    if before.case not in cases:
        raise CaseError([Problem(unknown("case", before.case, cases), file=display_path(path))])
    if before.variant not in (cases[before.case].variants or [None]):
        raise CaseError([Problem(f"it no longer has the check {before.id}", (before.case,), display_path(path))])
    check = check_of(before, cases[before.case], saved.seed, saved.depth)
    with project_driver(options) as driver:
        (answer,) = driver.run([RunTask(check) if saved.inputs is None else ReplayTask(check, folder)])
    typer.echo(printable(str(answer.result)))
    return outcome.exit_code([answer.result], ())


def _case_file(folder: Path, files: list[str]) -> Path:
    """The first of `files` is relative to the saved failure, and the others to the folder of the run."""
    for position, file in enumerate(files):
        path = load.absolute(folder / file if position == 0 else file)
        if path.exists():
            return path
    message = f"its case file was {''.join(files[-1:])}, which is not here; give its path after the folder"
    raise CaseError([Problem(message, file=display_path(folder))])
