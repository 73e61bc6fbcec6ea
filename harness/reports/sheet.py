"""CSV, for spreadsheets and data frames."""

import csv
import io
from collections.abc import Iterable, Sequence

from ..results.records import OutputSummary
from ..results.result import Result
from ..results.run import Run
from .terminal import printable

_OF_CHECK = ("id", "case", "variant", "backend", "dtype", "device", "comparison", "status", "kind", "reason", "samples")
_OF_OUTPUT = ("grade", "ratio", "error", "max_ulp", "max_abs", "max_rel", "bias_ulp", "unverified", "rtol", "atol")
_COLUMNS = [*_OF_CHECK, "output", *_OF_OUTPUT, "allowed_rtol", "allowed_atol", "inputs", "resolution"]


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", *"\uff1d\uff0b\uff0d\uff20")) else text


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows([columns, *(map(_cell, row) for row in rows)])
    return buffer.getvalue()


def _row(result: Result, output: OutputSummary | None) -> list[object]:
    figures = [getattr(output, name, None) for name in ("name", *_OF_OUTPUT)]
    allowed = [getattr(output and output.allowed, name, None) for name in ("rtol", "atol")]
    return [
        *(getattr(result, name) for name in _OF_CHECK),
        *figures,
        *allowed,
        result.typical,
        output and output.resolution,
    ]


def render(run: Run) -> str:
    """A row for each output, and one for a check that has none."""
    rows = []
    for result in run.results:
        rows += [_row(result, output) for output in result.outputs] or [_row(result, None)]
    return table(_COLUMNS, rows)
