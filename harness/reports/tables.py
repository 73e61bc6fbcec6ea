"""The rows that the views show, as plain text."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..results.figures import coarsest_resolution, multiple_of, number, percent, some, worst_grade, worst_output
from ..results.opening import weaknesses
from ..results.records import STATUSES, ULP_EDGES, Failure, OutputSummary
from ..results.result import Result
from ..results.run import Environment, Run
from ..spec.vocabulary import DEFAULT_DTYPES, Comparison

Row = list[str]

# An output's grade, as what explains its errors.
EXPLAINED_BY = {
    "exact": "perfect rounding",
    "fp32": "full-precision steps",
    "tf32": "TF32 matmuls",
    "low": "16-bit steps",
    "outside": "no allowed rounding",
}


def counts(results: Iterable[Result]) -> str:
    found = Counter(result.status for result in results)
    return ", ".join(f"{found[status]} {status}" for status in STATUSES if found[status]) or "no checks"


def lacks_device(result: Result) -> bool:
    return result.status == "skipped" and result.kind == "device"


def left_out(run: Run) -> list[str]:
    """One line for each missing device, in place of a row for each of its checks, and for each deferred case."""
    found = Counter(result.reason for result in run.results if lacks_device(result))
    lines = [f"{reason}: {count} checks skipped" for reason, count in found.items()]
    if run.unrecorded:
        lines.append(f"not in the recording, and so not checked: {', '.join(run.unrecorded)}")
    return lines + [f"{case} runs only at --depth {depth}" for case, depth in run.deferred.items()]


def extent(run: Run) -> str:
    """What keeps the run from being the whole story, if anything does."""
    if missing := run.missing_shards:
        names = some(missing, 64)
        return f"partial: shard {names} is missing" if len(missing) == 1 else f"partial: shards {names} are missing"
    parts = [f"shard {run.shard.index}/{run.shard.count}"] if run.shard else []
    if not run.complete:
        parts.append("partial: the run stopped before every check had run")
    return ", ".join(parts)


def origin(run: Run) -> str:
    if run.recorded is None:
        return ""
    devices = ", ".join(f"{name} ({label})" for name, label in run.recorded.devices.items())
    return f"from a recording made with torch {run.recorded.torch} on {devices}"


def failures_first(results: Iterable[Result]) -> list[Result]:
    return sorted((r for r in results if not lacks_device(r)), key=lambda result: STATUSES.index(result.status))


def device_label(result: Result) -> str:
    return f"{result.device} vs cpu" if result.comparison == Comparison.DEVICE else result.device


def subject_label(result: Result) -> str:
    parts = ", ".join(filter(None, (result.variant, None if result.backend == "eager" else result.backend)))
    return f"{result.case} ({parts})" if parts else result.case


def failures_of(result: Result, output: OutputSummary) -> list[Failure]:
    """The later tensors of a long list share one entry, such as `out.16+`, and each has its own failures."""
    names = {other.name for other in result.outputs}
    found = []
    for failure in result.failures:
        parent, _, last = (failure.output or "").rpartition(".")
        is_later = last.isdecimal() and failure.output not in names and output.name.endswith("+")
        if failure.output == output.name or (is_later and output.name.rpartition(".")[0] == parent):
            found.append(failure)
    return found


def output_status(result: Result, output: OutputSummary) -> str:
    if failures := failures_of(result, output):
        return "known" if all(failure.known for failure in failures) else "failed"
    return "passed" if output.conclusive else "inconclusive"


def extent_of(failure: Failure) -> str:
    """In a word: how many times it is over its limit, or else its kind."""
    times = multiple_of(failure)
    return failure.kind if times is None or failure.kind != "accuracy" else f"{number(times)}\N{MULTIPLICATION SIGN}"


def _against_tolerance(failures: Sequence[Failure], output: OutputSummary | None) -> str:
    if failures:
        return extent_of(failures[0])
    return "" if output is None else percent(output.ratio) if output.ratio >= 0.001 else "0%"


def _most(values: Iterable[float]) -> str:
    return number(max(values, default=None))


CHECK_COLUMNS = [
    *("check", "status", "explained by", "error / tolerance", "worst output", "max ulps", "max abs", "max rel"),
    *("max abs to the fp32 run", "max abs of the fp32 run", "too loose", "samples"),
]


def check_row(result: Result) -> Row:
    outputs, worst = result.outputs, worst_output(result)
    controls = [output.control for output in outputs if output.control is not None]
    return [
        result.id,
        result.status,
        EXPLAINED_BY.get(worst_grade(result), ""),
        _against_tolerance(result.failures, worst),
        (result.failures[0].output or "") if result.failures else worst.name if worst and worst.ratio else "",
        _most(output.max_ulp for output in outputs),
        _most(output.max_abs for output in outputs),
        _most(output.max_rel for output in outputs),
        _most(control.distance for control in controls),
        _most(control.max_abs for control in controls),
        f"{max(output.unverified for output in outputs):.1%}" if outputs else "",
        str(result.samples),
    ]


OUTPUT_COLUMNS = [
    *("output", "status", "error / tolerance", "catches", "explained by"),
    *("largest error", "correctly rounded", "99% within", "too loose"),
]


def output_row(result: Result, output: OutputSummary) -> Row:
    """The largest error in ulps is left out: it is that of a value that cancels, and says nothing of the rest."""
    rounded = within = ""
    if total := sum(output.ulps):
        rounded = f"{math.floor(10**4 * output.ulps[0] / total) / 100:g}%"
        edges = zip(ULP_EDGES, itertools.accumulate(output.ulps), strict=False)
        within = next((f"{edge:g} ulp" for edge, count in edges if count >= 0.99 * total), f"over {ULP_EDGES[-1]} ulp")
    return [
        output.name,
        output_status(result, output),
        _against_tolerance(failures_of(result, output), output),
        "" if output.resolution is None else percent(output.resolution),
        EXPLAINED_BY[output.grade],
        "" if output.error is None else percent(output.error),
        rounded,
        within,
        f"{output.unverified:.1%}",
    ]


SIDE_COLUMNS = ["check", "output", "device to cpu", "device to reference", "cpu to reference", "nearer"]


def side_rows(results: Iterable[Result]) -> list[Row]:
    """The outputs in which a device and the CPU differ at all."""
    rows = []
    for result in results:
        for output in result.outputs:
            if (sides := output.sides) is not None and output.grade != "exact":
                nearer = result.device if sides.nearer == "device" else sides.nearer
                rows.append([result.id, output.name, *map(number, (output.max_abs, sides.device, sides.cpu)), nearer])
    return rows


SQNR_COLUMNS = ["check", "output", "elements", "SQNR (dB)", "best possible (dB)"]


def sqnr_rows(results: Iterable[Result]) -> list[Row]:
    rows = []
    for result in results:
        for output in result.outputs:
            if output.sqnr is not None:
                rows.append([result.id, output.name, output.dtype, f"{output.sqnr:.2f}", f"{output.best_sqnr:.2f}"])
    return rows


DRIFT_COLUMNS = [
    *("check", "steps", "error of the update", "lost updates"),
    *("first non-finite step", "error of the state", "reading"),
]
_USELESS_ABOVE = 0.1


def drift_rows(results: Iterable[Result]) -> list[Row]:
    rows = []
    for result in results:
        if (drift := result.drift) is None:
            continue
        state, error = max(drift.state_error.items(), key=lambda item: item[1], default=("", 0.0))
        reading = ""
        if max(drift.update_error, error) > _USELESS_ABOVE or drift.first_nonfinite_step is not None:
            reading = "the dtype's limit" if result.status == "passed" else "see its failures"
        shares = [
            f"{drift.update_error:.1%}".replace("inf%", "inf"),
            f"{drift.lost_updates:.1%}",
            str(drift.first_nonfinite_step or ""),
        ]
        rows.append([result.id, str(drift.steps), *shares, state and f"{error:.1%} ({state})", reading])
    return rows


@dataclass(frozen=True)
class Grid:
    """One device's checks: a row for each subject, and a column for each dtype."""

    device: str
    dtypes: list[str]
    rows: dict[str, dict[str, Result]]

    @property
    def lacks_device(self) -> bool:
        return all(lacks_device(result) for cells in self.rows.values() for result in cells.values())


def grids(results: Iterable[Result]) -> list[Grid]:
    devices: dict[str, dict[str, dict[str, Result]]] = {}
    for result in results:
        devices.setdefault(device_label(result), {}).setdefault(subject_label(result), {})[result.dtype] = result
    found = []
    for device, rows in devices.items():
        present = dict.fromkeys(dtype for cells in rows.values() for dtype in cells)
        dtypes = [dtype for dtype in dict.fromkeys([*DEFAULT_DTYPES, *present]) if dtype in present]
        found.append(Grid(device, dtypes, rows))
    return found


def grid_rows(grid: Grid) -> list[Row]:
    return [[label, *(_cell(cells.get(dtype)) for dtype in grid.dtypes)] for label, cells in grid.rows.items()]


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    if result.status != "passed":
        return result.status.upper() if result.status in ("failed", "error") else result.status
    labels = ", ".join(weakness.label for weakness in weaknesses(result))
    return " ".join(filter(None, ["passed", strength(result), labels and f"(weak: {labels})"]))


def strength(result: Result) -> str:
    """To follow the word for a pass."""
    if worst_grade(result) == "exact":
        return "exactly"
    return f"to {percent(coarsest)}" if (coarsest := coarsest_resolution(result)) else ""


CELL_LEGEND = "'passed to 1%' means that a systematic error of 1% would have failed"


def grouped(pairs: Iterable[tuple[str, Result]]) -> dict[str, list[str]]:
    """Each remark, with the ids of the checks that it applies to."""
    checks: dict[str, dict[str, None]] = {}
    for remark, result in pairs:
        checks.setdefault(remark, {})[result.id] = None
    return {remark: list(ids) for remark, ids in checks.items()}


def unjudged(results: Iterable[Result]) -> dict[str, list[str]]:
    chosen = (r for r in failures_first(results) if r.status in ("inconclusive", "skipped"))
    return grouped((f"{result.status}: {result.reason}", result) for result in chosen)


def accepted(results: Iterable[Result]) -> dict[str, list[str]]:
    return grouped((" ".join(filter(None, (f.known, f.link))), r) for r in results for f in r.failures if f.known)


def environment_rows(environment: Environment) -> list[Row]:
    rows = [[name, str(value)] for name, value in environment.model_dump().items() if not isinstance(value, dict)]
    rows += [[f"device {name}", label] for name, label in environment.devices.items()]
    return rows + [[f"torch.backends.{name}", str(value)] for name, value in environment.flags.items()]
