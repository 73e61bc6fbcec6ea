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
import zlib
from collections import Counter
from importlib import resources
from typing import Any

from ..results.figures import coarsest_resolution, multiple_of, worst_grade, worst_output
from ..results.opening import opening, weaknesses
from ..results.records import HEAT_LEVELS, STATUSES, ULP_EDGES, OutputSummary, plain
from ..results.result import Line, Result, describe_sample, first_failure, further_failures, headline, remarks, summary
from ..results.run import Run
from ..spec.vocabulary import DTYPES
from . import tables, tolerances
from .glossary import GLOSSARY
from .terminal import printable

# Further failures get only their line, and open like any other check.
_WHOLE_MESSAGES = 10
# For the cells of all heat maps, compressed. With that, 5,000 checks stay under 10 MB.
_BYTES_FOR_MAPS = 1_800_000
_NEAR_THE_LIMIT = 0.5
_SIGNS = {"failed": "✗", "error": "!", "inconclusive": "?", "known": "◆", "passed": "✓", "skipped": "\N{EN DASH}"}
_OF_CHECK = {"id", "status", "comparison", "device", "dtype", "drift", "replay", "typical"}
_PLOTTED = {"name", "ulps", "by_length", "by_values"}


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items() if item not in (None, [], {})}
    if isinstance(value, list | tuple):
        return [_shortened(item) for item in value]
    return float(f"{value:.3g}") if isinstance(value, float) else value


def _heat_map(output: OutputSummary) -> dict[str, Any] | None:
    """With the three distances at its worst element, so that they are the sides of one triangle."""
    if (found := output.error_map) is None:
        return None
    shown = {**found.model_dump(include={"shape", "steps", "cells", "index"}), "sample": describe_sample(found.sample)}
    if found.beside is not None:
        pairs = (found.got, found.reference), (found.beside, found.reference), (found.got, found.beside)
        shown["distances"] = [_distance(*pair) for pair in pairs]
    return shown


def _distance(first: float, second: float) -> float:
    if first == second or (math.isnan(first) and math.isnan(second)):
        return 0.0
    return abs(first - second) if math.isfinite(first - second) else math.inf


def _output(result: Result, output: OutputSummary) -> dict[str, Any]:
    failures = []
    for failure in tables.failures_of(result, output):
        text = printable(headline(failure, result.samples))
        failures.append({"text": text, "name": failure.pooled or failure.kind, "times": multiple_of(failure)})
    return {
        **output.model_dump(include=_PLOTTED),
        "status": tables.output_status(result, output),
        "row": tables.output_row(result, output),
        "failures": failures,
        "map": _heat_map(output),
    }


def _first_shown(result: Result) -> int:
    """The position of the output that the opening speaks of."""
    for position, output in enumerate(result.outputs):
        if result.failures and result.failures[0] in tables.failures_of(result, output):
            return position
    worst = worst_output(result)
    return 0 if worst is None else result.outputs.index(worst)


def _printable_lines(lines: list[Line]) -> list[Line]:
    return [(label, printable(text)) for label, text in lines if text]


def _check(result: Result) -> dict[str, Any]:
    """All that a check opens to."""
    return {
        **result.model_dump(include=_OF_CHECK),
        "summary": printable(summary(result)),
        "opening": list(map(printable, opening(result))),
        "details": _printable_lines([*first_failure(result), *remarks(result)]),
        "further": _printable_lines(further_failures(result)),
        "weak": bool(weaknesses(result)),
        "saved": result.saved and shlex.join(["harness", "replay", result.saved]),
        "outputs": [_output(result, output) for output in result.outputs],
        "worst": _first_shown(result),
        "tolerances": [[*row[3:-2], row[-1]] for row in tolerances.rows([result])],
    }


def _keep_maps_that_fit(checks: list[dict[str, Any]]) -> None:
    """Those of failed checks come first. A map without cells is one that was left out."""
    room = _BYTES_FOR_MAPS
    for check in sorted(checks, key=lambda check: STATUSES.index(check["status"])):
        for found in filter(None, (output["map"] for output in check["outputs"])):
            room -= len(zlib.compress(found["cells"].encode()))
            if room < 0:
                found["cells"] = None


def _packed(run: Run) -> str:
    checks = list(map(_check, run.results))
    _keep_maps_that_fit(checks)
    shared = {"edges": ULP_EDGES, "levels": HEAT_LEVELS, "signs": _SIGNS, "columns": tables.OUTPUT_COLUMNS}
    text = json.dumps(plain({**shared, "results": _shortened(checks)}), separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _cell(result: Result) -> dict[str, Any]:
    """`rank` sorts the worst first: by status, and then by what the cell says."""
    label, caveats, badness = str(result.status), [weakness.label for weakness in weaknesses(result)], 0.0
    shade = "weak" if caveats else result.status
    if result.status == "passed":
        label, worst = tables.strength(result) or label, worst_output(result)
        badness = 0.0 if worst_grade(result) == "exact" else coarsest_resolution(result)
        if worst is not None and worst.ratio > _NEAR_THE_LIMIT:
            caveats, badness = [*caveats, "near the limit"], 1 + worst.ratio
    elif result.failures and result.kind == result.failures[0].kind:
        badness = multiple_of(result.failures[0]) or 1e30
        label = tables.extent_of(result.failures[0]) if result.status == "failed" else label
    rank = len(STATUSES) - STATUSES.index(result.status) + 0.5 + math.log10(min(max(badness, 1e-40), 1e40)) / 100
    text = f"{_SIGNS[result.status]} {label}"
    return {"shade": shade, "label": text, "remark": ", ".join(caveats), "rank": round(rank, 5)}


def filled(name: str, *scripts: str, **values: Any) -> str:
    """The template of that name, with its script, and these others before that."""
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
    script = "".join(_asset(f"{part}.js") for part in ("plots", *scripts, name))
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    shared = {"tables": tables, "style": _asset("page.css"), "script": script, "script_hash": script_hash}
    return environment.get_template(f"{name}.html").render(**shared, **values)


def render(run: Run) -> str:
    counts = Counter(result.status for result in run.results)
    return filled(
        "page",
        "heat",
        "check",
        run=run,
        cell=_cell,
        summary=summary,
        signs=_SIGNS,
        glossary=GLOSSARY,
        long_names=DTYPES,
        weak=sum(bool(weaknesses(result)) for result in run.results),
        counts={status: counts[status] for status in STATUSES if counts[status]},
        broken=[result for result in tables.failures_first(run.results) if result.status in ("failed", "error")],
        whole_messages=_WHOLE_MESSAGES,
        grids=tables.grids(run.results),
        data=_packed(run),
    )
