"""The tolerance table: what `assert_close` needs, what the bound allows, and what it defaults to."""

import math
from collections.abc import Iterable, Iterator
from decimal import ROUND_CEILING, Context, Decimal

from ..results.figures import number
from ..results.records import OutputSummary, Pair
from ..results.result import Result
from ..results.run import Run
from ..spec.vocabulary import FP8_DTYPES, Comparison
from .tables import Row, failures_of, subject_label

# `torch.testing.assert_close`'s rtol and atol.
ASSERT_CLOSE = {
    **dict.fromkeys(FP8_DTYPES, (0.0, 0.0)),
    "fp16": (1e-3, 1e-5),
    "bf16": (1.6e-2, 1e-5),
    "fp32": (1.3e-6, 1e-5),
    "fp64": (1e-7, 1e-7),
}
COLUMNS = [
    *("op", "dtype", "device", "output", "rtol to use", "atol to use"),
    *("this run needed", "assert_close's default", "inputs", "remark"),
]
CSV_COLUMNS = [
    *("op", "dtype", "device", "output", "rtol needed", "atol needed", "rtol allowed", "atol allowed"),
    *("assert_close rtol", "assert_close atol", "rtol to use", "atol to use", "inputs", "remark"),
]
LEGEND = (
    "For assert_close against float64 on the same rounded inputs, and only for such inputs. The pair to use admits "
    "any correct kernel that rounds as this one does. A smaller pair may be enough for this run, and fail on the next."
)
_MARGIN = 4


def rounded_up(value: float) -> float:
    """To two digits, and never down: a tolerance that is printed must still be enough."""
    if not math.isfinite(value):
        return value
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(Decimal(repr(value))))


def _measured(results: Iterable[Result]) -> Iterator[tuple[Result, OutputSummary]]:
    for result in results:
        if result.comparison == Comparison.DEVICE:
            continue
        for output in result.outputs:
            if output.rtol is not None and output.dtype in ASSERT_CLOSE:
                yield result, output


def _printed(pair: Pair | None) -> list[str]:
    return ["", ""] if pair is None else [number(rounded_up(pair.rtol)), number(rounded_up(pair.atol))]


def _needed(output: OutputSummary) -> Pair:
    return Pair(rtol=output.rtol or 0.0, atol=output.atol or 0.0)


def _admits_zeros(pair: Pair, output: OutputSummary) -> bool:
    return output.least_peak is not None and pair.atol >= output.least_peak * (1 - pair.rtol)


def to_use(result: Result, output: OutputSummary) -> tuple[Pair | None, str]:
    """The pair to recommend, if there is one, and a remark on it."""
    allowed, needed = output.allowed, _needed(output)
    if allowed is None:
        return None, "these results do not hold what a correct kernel may show; run the check again"
    if result.status == "error" or not all(map(math.isfinite, (allowed.rtol, allowed.atol, needed.rtol, needed.atol))):
        return None, "it did not run, or is not finite, on such inputs"
    if output.typical_fails:
        return None, "it is outside its tolerance on such inputs"
    if any(not failure.known for failure in failures_of(result, output)):
        return None, "it fails; mend that first"
    if not output.conclusive or not any(output.ulps):
        return None, "nothing could tell a wrong answer from a right one"
    if not _admits_zeros(allowed, output):
        return allowed, ""
    # An error that hid under rtol this time may need atol the next.
    atol = _MARGIN * max(needed.atol, needed.rtol * (output.least_peak or 0.0))
    measured = Pair(rtol=min(allowed.rtol, _MARGIN * max(needed.rtol, ASSERT_CLOSE[output.dtype][0] / 2)), atol=atol)
    if atol and not _admits_zeros(measured, output):
        return (
            measured,
            f"{_MARGIN} times this run's error, since a pair for any correct kernel would admit zeros",
        )
    return None, "zeros would pass one pair for all these lengths; pin the case's sizes"


def _smaller_pair(output: OutputSummary, pair: Pair | None) -> str:
    """That which just covers the run. It may trade a smaller `rtol` for a larger `atol`, and is then no smaller."""
    needed = _needed(output)
    if output.typical_fails or (pair is not None and (needed.rtol > pair.rtol or needed.atol > pair.atol)):
        return ""
    return ", ".join(_printed(needed))


def rows(results: Iterable[Result]) -> list[Row]:
    found = []
    for result, output in _measured(results):
        pair, remark = to_use(result, output)
        row = [subject_label(result), result.dtype, result.device, output.name, *_printed(pair)]
        default = ", ".join(map(number, ASSERT_CLOSE[output.dtype]))
        found.append([*row, _smaller_pair(output, pair), default, result.typical, remark])
    return found


def csv_rows(results: Iterable[Result]) -> list[Row]:
    """With every pair, each number in a column of its own."""
    found = []
    for result, output in _measured(results):
        pair, remark = to_use(result, output)
        row = [subject_label(result), result.dtype, result.device, output.name]
        row += _printed(_needed(output)) + _printed(output.allowed)
        row += map(number, ASSERT_CLOSE[output.dtype])
        found.append([*row, *_printed(pair), result.typical, remark])
    return found


def python(run: Run) -> str:
    """A dict to paste. Users' text appears only as a `repr`, or in a comment as one line of printable characters."""

    def comment(text: str) -> str:
        return "# " + "".join(character if character.isprintable() else " " for character in text)

    lines = [
        comment(f"From precision-harness, with torch {run.environment.torch}."),
        "# Use: torch.testing.assert_close(got.double(), float64_reference, **TOLERANCES[op, dtype, device, output])",
        "TOLERANCES = {",
    ]
    latest = None
    for result, output in _measured(run.results):
        if result is not latest:
            lines.append(f"    {comment(f'{result.id} holds for {result.typical}')}")
        latest, key = result, (subject_label(result), result.dtype, result.device, output.name)
        pair, remark = to_use(result, output)
        if pair is None:
            lines.append(f"    {comment(f'{key!r} is left out: {remark}')}")
        else:
            rtol, atol = map(float, _printed(pair))
            smaller = _smaller_pair(output, pair)
            remarks = "; ".join(filter(None, [smaller and f"this run needed {smaller}", remark]))
            entry = f"    {key!r}: {{'rtol': {rtol!r}, 'atol': {atol!r}}},"
            lines.append(f"{entry}  # {remarks}" if remarks else entry)
    return "\n".join([*lines, "}"]) + "\n"
