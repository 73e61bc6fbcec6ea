"""`report.html`: one file that works offline.

The overview is plain HTML. What a check opens to is drawn by a script, from compressed data: that keeps the file small,
and users' text out of the script's reach as markup.
"""

import base64
import gzip
import hashlib
import json
import math
import shlex
from collections import Counter
from importlib import resources
from typing import Any

from ..results.records import STATUSES, ULP_EDGES, plain
from ..results.result import Result
from ..results.run import Run
from . import tables, tolerances
from .terminal import printable

# Further failures get one line each, and open like any other check.
_WHOLE_MESSAGES = 10
_SIGNS = {"failed": "✗", "error": "!", "inconclusive": "?", "known": "◆", "passed": "✓", "skipped": "\N{EN DASH}"}
_DETAILS = {"id", "status", "reason", "comparison", "device", "dtype", "samples", "outputs", "drift", "replay"}


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items() if item not in (None, [], {})}
    if isinstance(value, list | tuple):
        return [_shortened(item) for item in value]
    return float(f"{value:.3g}") if isinstance(value, float) else value


def _details(result: Result) -> dict[str, Any]:
    is_plain = (
        result.status == "passed" and not result.notes and not tables.sqnr_rows([result]) and result.batch is None
    )
    return {
        **_shortened(result.model_dump(include=_DETAILS)),
        "message": "" if is_plain else printable(str(result.model_copy(update={"replay": "", "saved": ""}))),
        "saved": result.saved and shlex.join(["harness", "replay", result.saved]),
        "figures": [tables.output_row(output) for output in result.outputs],
        "typical": result.typical,
        "tolerances": [[*row[3:-2], row[-1]] for row in tolerances.rows([result])],
    }


def _packed(run: Run) -> str:
    results = [_details(result) for result in run.results if not tables.lacks_device(result)]
    data = {"edges": ULP_EDGES, "columns": tables.OUTPUT_COLUMNS, "results": results}
    return base64.b64encode(gzip.compress(json.dumps(plain(data), separators=(",", ":")).encode(), mtime=0)).decode()


def _cell(result: Result) -> dict[str, Any]:
    """`rank` sorts the worst first: by status, then by ratio."""
    worst, grade = tables.worst_output(result), tables.worst_grade(result)
    ratio = worst.ratio if worst and not math.isnan(worst.ratio) else 0.0
    shade = label = str(result.status)
    if result.status == "passed" and worst:
        shade = "roomy" if ratio < 0.1 else "fair" if ratio < 0.5 else "tight"
        label = ("exact" if grade == "exact" else f"{ratio:.2f} {grade}") + tables.sees(result)
    elif result.status == "failed" and 1 < ratio < math.inf:
        label = f"{ratio:.3g}\N{MULTIPLICATION SIGN}"
    rank = len(STATUSES) - STATUSES.index(result.status) + 0.99 * (1 - 1 / (1 + max(ratio, 0.0)))
    return {"shade": shade, "label": f"{_SIGNS[result.status]} {label}", "rank": round(rank, 4)}


def filled(name: str, **values: Any) -> str:
    """The template of that name, with its script."""
    # It is slow to import, and most commands and all workers do without it.
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["printable"] = lambda value: printable(str(value))
    script = _asset("plots.js") + _asset(f"{name}.js")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    shared = {"tables": tables, "style": _asset("page.css"), "script": script, "script_hash": script_hash}
    return environment.get_template(f"{name}.html").render(**shared, **values)


def render(run: Run) -> str:
    counts = Counter(result.status for result in run.results)
    return filled(
        "page",
        run=run,
        cell=_cell,
        signs=_SIGNS,
        counts={status: counts[status] for status in STATUSES if counts[status]},
        broken=[result for result in tables.failures_first(run.results) if result.status in ("failed", "error")],
        whole_messages=_WHOLE_MESSAGES,
        grids=tables.grids(run.results),
        data=_packed(run),
    )
