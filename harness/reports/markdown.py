"""`report.md`."""

import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from ..results import Environment, Result, Run
from . import tables

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
# An underscore between letters, and brackets that no link target follows, mean nothing in Markdown.
_MARKUP = re.compile(r"[\\`*|~$!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|(?<=\])[(\[:]|:(?=//)|(?<=www)\.|^[#+=-]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def text(value: str) -> str:
    """`value` on one line, so that it shows as it is and is never markup, HTML or a link."""
    line = " ".join(_CONTROL_CHARACTERS.sub(" ", value).split())
    return _MARKUP.sub(lambda match: "\\" + match[0], line).translate(_ENTITIES)


def _block(value: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", value))])
    return f"{fence}text\n{_CONTROL_CHARACTERS.sub(' ', value)}\n{fence}"


def _table(columns: Sequence[str], rows: Iterable[tables.Row]) -> str:
    cells = [[text(cell) for cell in row] for row in rows]
    return tabulate(cells, columns, tablefmt="github", disable_numparse=True) if cells else ""


def _section(title: str, *parts: str, intro: str = "") -> list[str]:
    present = [part for part in parts if part]
    return [f"## {title}", *([intro] if intro else []), *present] if present else []


def _grouped(pairs: Iterable[tuple[str, Result]]) -> str:
    """A list of remarks, each with the checks that it applies to."""
    checks: dict[str, list[str]] = {}
    for remark, result in pairs:
        checks.setdefault(remark, []).append(result.id)
    return "\n".join(f"- {text(', '.join(dict.fromkeys(ids)))} - {text(remark)}" for remark, ids in checks.items())


def _environment(environment: Environment) -> str:
    fields = environment.model_dump()
    rows = [[name, str(value)] for name, value in fields.items() if not isinstance(value, dict)]
    rows += [[f"device {name}", label] for name, label in environment.devices.items()]
    rows += [[f"torch.backends.{name}", str(value)] for name, value in environment.flags.items()]
    return _table(["setting", "value"], rows)


def _flags(results: Iterable[Result]) -> list[tuple[str, Result]]:
    settings = ((", ".join(f"{name} = {value}" for name, value in r.flags.items()), r) for r in results)
    return [(f"as their promise allows, ran with {flags}", result) for flags, result in settings if flags]


def render(run: Run) -> str:
    results = tables.failures_first(run.results)
    broken = [result for result in results if result.status in ("failed", "error")]
    unjudged = [(f"{r.status}: {r.reason}", r) for r in results if r.status in ("inconclusive", "skipped")]
    known = [(" ".join(filter(None, (f.known, f.link))), r) for r in results for f in r.failures if f.known]
    parts = [
        "# Precision report",
        f"**{tables.counts(run.results)}.**"
        + (f" **This report is {text(extent)}.**" if (extent := tables.extent(run)) else "")
        + (f" The outputs are {text(tables.origin(run))}." if run.recorded else ""),
        *_section("Failures", *(_block(str(result)) for result in broken)),
        *_section(
            "Not checked",
            "\n".join(f"- {text(line)}" for line in tables.left_out(run)),
            _grouped(unjudged),
        ),
        *_section("Known failures", _grouped(known)),
        *_section(
            "Checks",
            _table(tables.CHECK_COLUMNS, map(tables.check_row, results)),
            intro="Each figure is the worst over all outputs and samples. The ratio is the error over its bound, and "
            "fails above 1. The grade is the best promise that every output met. Errors are against the float64 "
            "reference, or against the CPU in a device comparison. The control is the subject run in fp32 on the "
            "same inputs.",
        ),
        *_section("Where a device differs from the CPU", _table(tables.SIDE_COLUMNS, tables.side_rows(results))),
        *_section(
            "Optimizers' drift",
            _table(tables.DRIFT_COLUMNS, tables.drift_rows(run.results)),
            intro="A whole run with the case's own hyper-parameters, against the float64 trajectory; the state's error "
            "is that after a spike and as many zero gradients. This is apart from the verdict: where every step "
            "passes and the run still strays by over 10%, the code is right and the dtype cannot do it.",
        ),
        *_section("Notes", _grouped((note, result) for result in results for note in result.notes)),
        *_section("Environment", _environment(run.environment), _grouped(_flags(results))),
        *_section("Environment of the recording", _environment(run.recorded) if run.recorded else ""),
        *_section(
            "Tolerances",
            _table(tables.TOLERANCE_COLUMNS, tables.tolerance_rows(run.results)),
            intro="The `rtol` and `atol` with which `assert_close` against float64 would have accepted this run's "
            "`normal` and `positive` samples, beside its defaults. They are measured, not bounds: other values and "
            "sizes need others, and a row that did not pass includes its fault.",
        ),
    ]
    return "\n\n".join(parts) + "\n"
