"""`harness diff`."""

from pathlib import Path

import typer

from .. import outcome
from ..reports import changes
from ..reports.files import read_results
from ..spec.load import absolute
from .report import chosen_format

_FORMATS = {"text": changes.as_text, "markdown": changes.as_markdown}


def diff(old: Path, new: Path, form: str) -> int:
    render = _FORMATS[chosen_format(form, _FORMATS)]
    found = changes.changes(read_results(absolute(old)), read_results(absolute(new)))
    typer.echo(render(found), nl=False)
    return outcome.FAILED if found.regressed else outcome.OK
