"""`harness report` and `harness diff`: the commands that read stored results."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..errors import CaseError, Problem
from ..reports import changes, markdown, page, sheet, terminal, tolerances
from ..reports.files import DEFAULT_OUT, PREVIOUS, claimed, make_room, unwritten, write_reports, wrote
from ..results import failures, outcome
from ..results.journal import read_run
from ..results.outcome import merged
from ..results.run import RESULTS, Run, replace_file
from ..spec import vocabulary
from ..spec.case import display_path
from ..spec.load import absolute
from .arguments import command
from .selection import matching_results

_SUFFIXES = {".txt": "text", ".md": "markdown", ".csv": "csv", ".html": "html", ".py": "python"}
_VIEWS: dict[str, Callable[[Run], str]] = {
    "text": lambda run: terminal.render(run, failures_first=True) + "\n",
    "markdown": markdown.render,
    "csv": sheet.render,
    "html": page.render,
    "python": tolerances.python,
}
_TOLERANCE_VIEWS: dict[str, Callable[[Run], str]] = {
    "text": lambda run: f"{terminal.table(tolerances.COLUMNS, tolerances.rows(run.results))}\n\n{tolerances.LEGEND}\n",
    "markdown": lambda run: "\n".join([*markdown.table(tolerances.COLUMNS, tolerances.rows(run.results)), ""]),
    "csv": lambda run: sheet.table(tolerances.CSV_COLUMNS, tolerances.csv_rows(run.results)),
    "python": tolerances.python,
}
_DIFF_VIEWS = {"text": changes.as_text, "markdown": changes.as_markdown}


def _chosen_format(word: str, forms: Collection[str]) -> str:
    try:
        return vocabulary.one_of("format", {"md": "markdown", "terminal": "text"}.get(word.lower(), word), forms)
    except ValueError as error:
        raise CaseError([Problem(str(error), ("--format",))]) from None


@command()
def report(
    parts: Annotated[
        list[Path] | None, Argument(help="Results files, or their folders. Default: reports/latest.")
    ] = None,
    form: Annotated[
        str | None, Option("--format", metavar="FORMAT", help="text (the default), markdown, csv, html or python.")
    ] = None,
    keyword: Annotated[
        str | None, Option("-k", metavar="EXPRESSION", help="Only the checks whose ids match, each with its figures.")
    ] = None,
    only_tolerances: Annotated[bool, Option("--tolerances", help="Only the table of rtol and atol.")] = False,
    out: Annotated[
        Path | None, Option(metavar="PATH", help="A file such as x.csv for this view, or a folder for all the reports.")
    ] = None,
) -> int:
    """Show stored results, and merge the parts of a run into reports/latest.

    --format python prints the tolerances as a dict.

    Exit codes: 2 if the parts cannot be read or do not fit together; 1 if shards that ran with --strict have a stale
    known entry; 3 if a shard is missing or partial; else 0, even if checks failed.
    """
    file = absolute(out) if out is not None and out.suffix.lower() in _SUFFIXES and not out.is_dir() else None
    views = _TOLERANCE_VIEWS if only_tolerances else _VIEWS
    form = _chosen_format(form or (_SUFFIXES[file.suffix.lower()] if file else "text"), _VIEWS)
    if form not in views:
        raise CaseError([Problem("the table has no HTML form; each check there shows its own", ("--tolerances",))])
    if out is not None and file is None and (keyword or only_tolerances or out.suffix == ".json"):
        message = f"a folder gets all the reports of the whole run; for one view, name a file: {', '.join(_SUFFIXES)}"
        raise CaseError([Problem(message, ("--out",))])
    runs = _read(parts or [DEFAULT_OUT])
    run = merged({display_path(path): part for path, part in runs.items()})
    shown = matching_results(run.results, keyword)
    is_merged = file is None and (out is not None or len(runs) > 1)
    folder = absolute(out or DEFAULT_OUT) if is_merged else next(iter(runs)).parent
    if is_merged:
        run = _write(run, runs, folder)
        shown = matching_results(run.results, keyword)
    view = run.model_copy(update={"results": shown})
    if form == "text":
        view = view.model_copy(update={"results": [failures.located(result, folder) for result in shown]})
    is_close_look = form == "text" and keyword and not only_tolerances
    text = terminal.render(view, figures=True, failures_first=True) + "\n" if is_close_look else views[form](view)
    if file is not None:
        _write_view(text, file)
    else:
        typer.echo(text if form == "text" else text.encode(), nl=False)
    if is_merged:
        typer.echo(wrote(folder), err=form != "text")
    # Each part has had its own exit code. This one is about what only the whole can tell.
    if any(part.shard for part in runs.values()) and any(result.kind == "stale" for result in run.results):
        return outcome.FAILED
    return outcome.OK if run.complete else outcome.NOT_JUDGED


@command()
def diff(
    old: Annotated[
        Path | None, Argument(help="A results file, or its folder. Default: the run before the latest.")
    ] = None,
    new: Annotated[Path, Argument(help="Another.")] = DEFAULT_OUT,
    form: Annotated[str, Option("--format", metavar="FORMAT", help="text or markdown.")] = "text",
) -> int:
    """Show new and fixed failures, lost coverage, and errors that grew.

    Exit codes: 2 if a file cannot be read; 1 on a regression; else 0.
    """
    render = _DIFF_VIEWS[_chosen_format(form, _DIFF_VIEWS)]
    if old is None:
        old = new / PREVIOUS
        if not old.is_dir():
            raise CaseError([Problem(f"{new} has no run before its latest; name the one to compare with", ("OLD",))])
    found = changes.changes(read_run(absolute(old)), read_run(absolute(new)))
    typer.echo(render(found), nl=False)
    return outcome.FAILED if found.regressed else outcome.OK


def _read(given: Sequence[Path]) -> dict[Path, Run]:
    paths = [absolute(path) for path in given]
    parts, problems = {}, []
    for file in dict.fromkeys(path / RESULTS if path.is_dir() else path for path in paths):
        try:
            run = read_run(file)
        except CaseError as error:
            problems += error.problems
            continue
        results = [failures.if_present(result, file.parent) for result in run.results]
        parts[file] = run.model_copy(update={"results": results})
    if problems:
        raise CaseError(problems)
    return parts


def _write_view(text: str, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, text)
    except OSError as error:
        cause = "its folder is a file" if isinstance(error, FileExistsError) else error.strerror
        raise CaseError([Problem(f"cannot write {display_path(file)}: {cause}", ("--out",))]) from None
    typer.echo(f"wrote {display_path(file)}")


def _write(run: Run, parts: Mapping[Path, Run], folder: Path) -> Run:
    """The run as it was written."""
    is_in_place = (folder / RESULTS).resolve() in [file.resolve() for file in parts]
    if is_in_place and run not in parts.values():
        raise CaseError([Problem(f"this would replace the part in {display_path(folder)}; give another", ("--out",))])
    with claimed(folder):
        if not is_in_place:
            make_room(folder)
            homes = {result.id: file.parent for file, part in parts.items() for result in part.results if result.saved}
            results = []
            for result in run.results:
                files = failures.files_of(homes[result.id], result.id) if result.saved else {}
                results.append(failures.save(folder, result, files))
            run = run.model_copy(update={"results": results})
        failures.keep_only(folder, run.results)
        try:
            write_reports(run, folder)
        except OSError as error:
            raise CaseError([Problem(unwritten(folder, error), ("--out",))]) from None
    return run
