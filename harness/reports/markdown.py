"""`report.md`."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..results.figures import some
from ..results.result import Result
from ..results.run import Run
from . import tables, tolerances
from .glossary import GLOSSARY

# GitHub drops a job summary of over 1 MiB.
_MOST_BYTES = 1_000_000
_FOLDED_ABOVE = 30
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


def table(columns: Sequence[str], rows: Iterable[tables.Row]) -> list[str]:
    """Its header, and each row. Cells are not padded, since that would double the size."""
    lines = [f"| {' | '.join(map(text, row))} |" for row in rows]
    return [f"| {' | '.join(map(text, columns))} |\n|{'---|' * len(columns)}", *lines] if lines else []


def _remarks(grouped: Mapping[str, Sequence[str]], most: int | None = None) -> list[str]:
    return [f"- {text(some(ids, most))} - {text(remark)}" for remark, ids in grouped.items()]


def _flags(results: Iterable[Result]) -> dict[str, list[str]]:
    remarks = []
    for result in results:
        if flags := ", ".join(f"{name} = {value}" for name, value in result.flags.items()):
            remarks.append((f"ran with {flags}", result))
    return tables.grouped(remarks)


@dataclass(frozen=True)
class _Section:
    title: str
    entries: list[str]
    intro: str = ""
    folded: bool = False

    def within(self, room: int) -> str:
        """With as many entries as fit in `room` bytes."""
        sizes = itertools.accumulate(len(entry.encode()) + 1 for entry in self.entries)
        kept = self.entries[: sum(size <= room for size in sizes)]
        body = ["\n".join(kept)]
        if cut := len(self.entries) - len(kept):
            body.append(f"*{cut} more are left out for size; report.html has every check.*")
        if self.folded and len(kept) > _FOLDED_ABOVE:
            body = ["<details><summary>Show</summary>", *body, "</details>"]
        return "\n\n".join(filter(None, [f"## {text(self.title)}", self.intro, *body]))


def _sections(run: Run) -> list[_Section]:
    results = tables.failures_first(run.results)
    settings = ["setting", "value"]
    return [
        _Section("Failures", [f"{_block(str(r))}\n" for r in results if r.status in ("failed", "error")]),
        _Section("Not checked", [f"- {text(x)}" for x in tables.left_out(run)] + _remarks(tables.unjudged(results))),
        _Section("Known failures", _remarks(tables.accepted(results)), folded=True),
        *(
            _Section(
                f"On {grid.device}",
                table(["op", *grid.dtypes], tables.grid_rows(grid)),
                f"Here {tables.CELL_LEGEND}.",
            )
            for grid in tables.grids(result for result in run.results if not tables.lacks_device(result))
        ),
        _Section(
            "Checks",
            table(tables.CHECK_COLUMNS, map(tables.check_row, results)),
            "Each figure is the worst over all outputs and samples. Errors are against the float64 reference, or "
            "against the CPU in a device comparison. A 16-bit check also runs in fp32 on the same inputs. "
            "The section Words explains the other columns.",
            folded=True,
        ),
        _Section(
            "Where a device differs from the CPU", table(tables.SIDE_COLUMNS, tables.side_rows(results)), folded=True
        ),
        _Section(
            "Quantised outputs",
            table(tables.SQNR_COLUMNS, tables.sqnr_rows(run.results)),
            "The power of the reference over that of the error, on values of ordinary size. The best is that of "
            "rounding to nearest, under the best scale that a search finds for each block.",
            folded=True,
        ),
        _Section(
            "Optimizers' drift",
            table(tables.DRIFT_COLUMNS, tables.drift_rows(run.results)),
            "A whole run with the case's own hyper-parameters, against the float64 trajectory; the state's error "
            "is that after a spike and as many zero gradients. This is apart from the verdict: where every step "
            "passes and the run still strays by over 10%, the code is right and the dtype cannot do it.",
            folded=True,
        ),
        _Section(
            "Batch invariance",
            _remarks(tables.grouped((r.batch.detail, r) for r in results if r.batch is not None), most=12),
            "Whether a row's outputs keep their bits when the batch around it changes. This is apart from the "
            "verdict, unless the case promises it.",
            folded=True,
        ),
        _Section(
            "Notes", _remarks(tables.grouped((note, r) for r in results for note in r.notes), most=12), folded=True
        ),
        _Section("Shortcuts and settings", _remarks(_flags(results), most=12), folded=True),
        _Section("Environment", table(settings, tables.environment_rows(run.environment))),
        _Section(
            "Environment of the recording",
            table(settings, tables.environment_rows(run.recorded) if run.recorded else []),
        ),
        _Section("Words", [f"- **{text(word)}:** {text(meaning)}" for word, meaning in GLOSSARY.items()]),
        _Section("Tolerances", table(tolerances.COLUMNS, tolerances.rows(run.results)), tolerances.LEGEND, folded=True),
    ]


def render(run: Run) -> str:
    """Small sections stay whole, and the large ones share what room is left."""
    headline = f"**{tables.counts(run.results)}.**"
    if extent := tables.extent(run):
        headline += f" **This report is {text(extent)}.**"
    if run.recorded:
        headline += f" The outputs are {text(tables.origin(run))}."
    sections = [section for section in _sections(run) if section.entries]
    room, rendered = _MOST_BYTES, {}
    by_size = sorted(range(len(sections)), key=lambda at: sum(map(len, sections[at].entries)))
    for done, at in enumerate(by_size):
        rendered[at] = sections[at].within(room // (len(sections) - done))
        room -= len(rendered[at].encode())
    return "\n\n".join(["# Precision report", headline, *(rendered[at] for at in sorted(rendered))]) + "\n"
