"""The summary that `harness run` prints."""

import re
from collections.abc import Sequence

from tabulate import tabulate

from ..results.figures import some
from ..results.run import Run
from . import tables

# Of these notes the report has the details, and the terminal only the gist.
_ROUTINE = ("it could not be run in fp32 too", "the optimizer refuses")
_ESCAPES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without the control characters by which a user's text could steer the terminal."""
    return _ESCAPES.sub(" ", text)


def table(columns: Sequence[str], rows: Sequence[tables.Row]) -> str:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    return tabulate(cells, columns, disable_numparse=True) if rows else ""


def remarks(run: Run) -> list[str]:
    """What a green run would otherwise hide: skips, inconclusive checks and notes."""
    found: dict[str, list[str]] = {}
    for result in tables.failures_first(run.results):
        if result.status in ("failed", "error"):
            continue
        if result.status in ("inconclusive", "skipped"):
            found.setdefault(f"{result.status}: {result.reason}", []).append(result.id)
        for note in result.notes:
            gist = note.partition(": ")[0] if note.startswith(_ROUTINE) else note
            found.setdefault(f"note: {gist}", []).append(result.id)
    lines = [f"{some(ids, 1)}: {remark}" for remark, ids in found.items()]
    return [printable(line) for line in (*lines, *tables.left_out(run), tables.origin(run)) if line]


def render(run: Run, *, figures: bool = False, failures_first: bool = False) -> str:
    """With `figures`, each output's errors too. After a run the failures come last, where the terminal stops."""
    shown = [result for result in run.results if not tables.lacks_device(result)]
    overview = [table([grid.device, *grid.dtypes], tables.grid_rows(grid)) for grid in tables.grids(shown)]
    if overview:
        overview[-1] += f"\n({tables.CELL_LEGEND})"
    if figures:
        rows = [[result.id, *tables.output_row(result, output)] for result in shown for output in result.outputs]
        overview.append(table(["check", *tables.OUTPUT_COLUMNS], rows))
    trouble = [str(result) for result in shown if result.status in ("failed", "error")]
    trouble.append("\n".join(remarks(run)))
    total = tables.counts(run.results)
    if extent := tables.extent(run):
        total += f" ({extent})"
    parts = [*trouble, *overview, total] if failures_first else [*overview, *trouble, total]
    return printable("\n\n".join(filter(None, parts)))
