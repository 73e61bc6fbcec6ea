"""`harness replay`."""

from pathlib import Path

import typer

from .. import failures, outcome
from ..options import Options
from ..plan import Check
from ..reports.terminal import printable
from ..runner import Runner
from ..spec import load
from ..spec.case import display_path
from ..spec.errors import CaseError, Problem, unknown


def replay(folder: Path, case_file: Path | None, options: Options) -> int:
    folder = load.absolute(folder)
    saved = failures.read(folder)
    before = saved.result
    places = [case_file] if case_file else [*(folder / file for file in saved.files[:1]), *map(Path, saved.files[1:])]
    if (path := next((place for place in map(load.absolute, places) if place.exists()), case_file)) is None:
        message = (
            f"its case file was {' or '.join(saved.files[-1:])}, which is not here; give its path after the folder"
        )
        raise CaseError([Problem(message, file=display_path(folder))])
    cases = {case.name: case for case in load.load([path], options.max_memory)}
    if before.case not in cases:
        raise CaseError([Problem(unknown("case", before.case, cases), file=display_path(path))])
    if before.variant not in (cases[before.case].variants or [None]):
        raise CaseError([Problem(f"it no longer has the check {before.id}", (before.case,), display_path(path))])
    check = Check(
        *(cases[before.case], before.variant, before.dtype, before.device, before.comparison),
        *(saved.depth, saved.seed, options.max_memory, before.backend),
        replays=None if saved.inputs is None else folder,
    )
    with Runner(options) as runner:
        result = runner.run(check)
    typer.echo(printable(str(result)))
    return outcome.exit_code([result], ())
