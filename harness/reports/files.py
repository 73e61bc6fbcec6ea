"""Writes a run's results and reports into a folder, and keeps the results of the run before."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import CaseError, Problem
from ..results.journal import JOURNAL, read_run
from ..results.lock import locked
from ..results.run import RESULTS, Run, replace_file, replace_files, results_text
from ..spec.case import display_path
from . import markdown, page

DEFAULT_OUT = Path("reports/latest")
REPORT, PAGE = "report.md", "report.html"
PREVIOUS = "previous"


def prepare_folder(out: Path, option: str = "--out") -> None:
    """Fails before the run, and not after it, if the reports could not be written."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise CaseError([Problem(f"cannot write to {out}: {cause}", (option,))]) from None
    if folders := [name for name in (RESULTS, REPORT, PAGE, JOURNAL) if (out / name).is_dir()]:
        raise CaseError([Problem(f"cannot write {out / folders[0]}: it is a folder", (option,))])


@contextlib.contextmanager
def claimed(out: Path, option: str = "--out") -> Iterator[None]:
    """The folder can be written, and by no other run. Otherwise this raises CaseError."""
    prepare_folder(out, option)
    with locked(out, option):
        yield


def make_room(out: Path) -> None:
    """Takes the run that is in the folder away, to `previous` unless a better one to compare with is there."""
    kept = out / PREVIOUS / RESULTS
    try:
        if _worth(out) >= max(1, _worth(kept)):
            kept.parent.mkdir(exist_ok=True)
            if (out / JOURNAL).exists() and (run := _readable(out)):
                replace_file(kept, results_text(run))
            elif (out / RESULTS).exists():
                (out / RESULTS).replace(kept)
        (out / JOURNAL).unlink(missing_ok=True)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        message = f"cannot keep the run before in {display_path(kept.parent)}: {cause}"
        raise CaseError([Problem(message, ("--out",))]) from None
    remove_reports(out)


def read_baseline(path: Path, out: Path) -> Run:
    """If it names an unfinished run in `out`, the run before that one: a resumed run must not be its own baseline."""
    is_own = path.resolve() in (out.resolve(), (out / RESULTS).resolve())
    if is_own and (out / JOURNAL).exists() and (out / PREVIOUS / RESULTS).exists():
        return read_run(out / PREVIOUS)
    return read_run(path)


def _readable(path: Path) -> Run | None:
    try:
        return read_run(path)
    except CaseError:
        return None


def _worth(path: Path) -> int:
    """As a run to compare with: 2 if it is whole, 1 if it is partial, and 0 if it has no result."""
    run = _readable(path)
    if run is None or not run.results:
        return 0
    return 2 if run.complete else 1


def remove_reports(out: Path) -> None:
    for name in (RESULTS, REPORT, PAGE):
        with contextlib.suppress(OSError):
            (out / name).unlink()


def write_reports(run: Run, out: Path) -> None:
    """All three, or none."""
    out.mkdir(parents=True, exist_ok=True)
    stored = Run.model_validate_json(text := results_text(run))
    replace_files({out / REPORT: markdown.render(stored), out / PAGE: page.render(stored), out / RESULTS: text})


def wrote(out: Path) -> str:
    return f"wrote {display_path(out / PAGE)}, {REPORT} and {RESULTS}"


def unwritten(out: Path, error: OSError) -> str:
    return f"cannot write the reports to {display_path(out)}: {error.strerror or error}"
