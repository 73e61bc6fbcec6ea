"""The summary that `harness run` prints."""

import re

from tabulate import tabulate

from ..results import Result, Run
from . import tables

# Of these notes the report has the details, and the terminal only the gist.
_ROUTINE = ("the fp32 control did not run", "the optimizer refuses")
_ESCAPES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Without the control characters by which a user's text could steer the terminal."""
    return _ESCAPES.sub(" ", text)


def _cell(result: Result) -> str:
    worst = tables.worst_output(result)
    if result.status != "passed" or worst is None:
        return result.status.upper() if result.status in ("failed", "error") else result.status
    grade = tables.worst_grade(result)
    return "passed exact" if grade == "exact" else f"passed {grade} {worst.ratio:.2f}"


def _grid(results: list[Result]) -> str:
    dtypes = [dtype for dtype in tables.ASSERT_CLOSE if any(result.dtype == dtype for result in results)]
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for result in results:
        rows.setdefault((tables.subject_label(result), tables.device_label(result)), {})[result.dtype] = _cell(result)
    body = [[*labels, *(cells.get(dtype, "") for dtype in dtypes)] for labels, cells in rows.items()]
    table = tabulate(body, ["case", "device", *dtypes], disable_numparse=True)
    return f"{table}\n(after 'passed': the grade, and the worst error as a share of its bound)" if body else ""


def remarks(run: Run) -> list[str]:
    """What a green run would otherwise hide: skips, inconclusive checks and notes."""
    found: dict[str, list[str]] = {}
    for result in tables.failures_first(run.results):
        if result.status in ("inconclusive", "skipped"):
            found.setdefault(f"{result.status}: {result.reason}", []).append(result.id)
        for note in result.notes if result.status not in ("failed", "error") else ():
            found.setdefault(f"note: {note.partition(': ')[0] if note.startswith(_ROUTINE) else note}", []).append(
                result.id
            )
    lines = [
        f"{ids[0]}{f' and {len(ids) - 1} more' if len(ids) > 1 else ''}: {remark}" for remark, ids in found.items()
    ]
    return [printable(line) for line in (*lines, *tables.left_out(run), tables.origin(run)) if line]


def render(run: Run) -> str:
    shown = [result for result in run.results if not tables.lacks_device(result)]
    messages = [printable(str(result)) for result in shown if result.status in ("failed", "error")]
    total = tables.counts(run.results) + (f" ({extent})" if (extent := tables.extent(run)) else "")
    return printable("\n\n".join(filter(None, [_grid(shown), *messages, "\n".join(remarks(run)), total])))
