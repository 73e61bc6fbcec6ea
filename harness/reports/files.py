"""Writes a run's files, so that a reader never sees half of one."""

import os
import secrets
import tempfile
from pathlib import Path

from ..results import Run
from ..spec.errors import CaseError, Problem
from .markdown import render

RESULTS, REPORT = "results.json", "report.md"


def prepare_folder(out: Path) -> None:
    """Fails before the run, and not after it, if the reports could not be written."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise CaseError([Problem(f"cannot write reports to {out}: {cause}", ("--out",))]) from None
    if folders := [name for name in (RESULTS, REPORT) if (out / name).is_dir()]:
        raise CaseError([Problem(f"cannot write {out / folders[0]}: it is a folder", ("--out",))])


def write_reports(run: Run, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    text = run.to_json(indent=1) + "\n"
    _replace(out / RESULTS, text)
    _replace(out / REPORT, render(Run.model_validate_json(text)))


def _replace(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary.open("x", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
