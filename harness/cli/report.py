"""`harness report`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import typer

from .. import failures, outcome, shards
from ..reports import terminal
from ..reports.files import DEFAULT_OUT, REPORT, RESULTS, prepare_folder, read_results, write_reports
from ..results import Run
from ..spec.case import display_path
from ..spec.errors import CaseError, Problem
from ..spec.load import absolute


def report(given: Sequence[Path], out: Path | None) -> int:
    paths = [absolute(path) for path in given or [Path(DEFAULT_OUT)]]
    files = list(dict.fromkeys(path / RESULTS if path.is_dir() else path for path in paths))
    parts, problems = {}, []
    for file in files:
        try:
            parts[display_path(file)] = read_results(file)
        except CaseError as error:
            problems += error.problems
    if problems:
        raise CaseError(problems)
    run = shards.merged(parts)
    is_written = out is not None or len(files) > 1
    folder = absolute(out or DEFAULT_OUT) if is_written else files[0].parent
    if is_written:
        _write(run, dict(zip(files, parts.values(), strict=True)), folder)
    shown = [failures.located(result, folder) for result in run.results]
    typer.echo(terminal.render(run.model_copy(update={"results": shown})))
    if is_written:
        typer.echo(f"wrote {display_path(folder / REPORT)} and {RESULTS}")
    # Each part has had its own exit code. This one is about what only the whole can tell.
    if any(part.shard for part in parts.values()) and any(result.kind == "stale" for result in run.results):
        return outcome.FAILED
    return outcome.OK if run.complete else outcome.NOT_JUDGED


def _write(run: Run, parts: Mapping[Path, Run], folder: Path) -> None:
    if (folder / RESULTS).resolve() in [file.resolve() for file in parts] and run not in parts.values():
        raise CaseError([Problem(f"this would replace the part in {display_path(folder)}; give another", ("--out",))])
    prepare_folder(folder)
    for file, part in parts.items():
        for result in (result for result in part.results if result.saved):
            failures.write(folder, result.id, failures.files_of(file.parent, result.id))
    write_reports(run, folder)
    failures.keep_only(folder, run.results)
