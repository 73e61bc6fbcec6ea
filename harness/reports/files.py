"""Writes a run's results and reports into a folder."""

import tempfile
from pathlib import Path

from ..errors import CaseError, Problem
from ..results.run import RESULTS, Run, replace_file, results_text
from ..spec.case import display_path
from . import markdown, page

DEFAULT_OUT = Path("reports/latest")
REPORT, PAGE = "report.md", "report.html"


def prepare_folder(out: Path) -> None:
    """Fails before the run, and not after it, if the reports could not be written."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise CaseError([Problem(f"cannot write to {out}: {cause}", ("--out",))]) from None
    if folders := [name for name in (RESULTS, REPORT, PAGE) if (out / name).is_dir()]:
        raise CaseError([Problem(f"cannot write {out / folders[0]}: it is a folder", ("--out",))])


def write_reports(run: Run, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    replace_file(out / RESULTS, text := results_text(run))
    stored = Run.model_validate_json(text)
    replace_file(out / REPORT, markdown.render(stored))
    replace_file(out / PAGE, page.render(stored))


def wrote(out: Path) -> str:
    return f"wrote {display_path(out / PAGE)}, {REPORT} and {RESULTS}"
