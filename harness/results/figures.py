"""Figures that follow from a result's fields, and how they are written."""

import math
from collections.abc import Sequence

from .records import GRADES, Failure, OutputSummary, ResultFields


def percent(share: float) -> str:
    """To two digits, however small."""
    if 0 < share < 1e-6 or share >= 1000:
        return f"{share:.1e}"
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"


def number(value: float | None) -> str:
    """To three digits. Thousands are written out."""
    return "" if value is None else f"{float(f'{value:.3g}'):g}"


def some(names: Sequence[str], most: int | None) -> str:
    """The first `most` of them, or all, and how many are left out."""
    shown = names[:most]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(shown) < len(names) else "")


def multiple(got: float | None, want: float | None, allowed: float | None) -> float | None:
    """An element's error over its tolerance. None where there is no such element."""
    if got is None or want is None:
        return None
    return abs(got - want) / allowed if allowed and math.isfinite(got - want) else math.inf


def multiple_of(failure: Failure) -> float | None:
    """How many times it is over its limit, by the numbers that its message gives. None if that is no matter of size."""
    if failure.probe or failure.kind == "nonfinite":
        return None
    of_element = multiple(failure.got, failure.want, failure.allowed)
    times = failure.ratio if of_element is None else of_element
    return times if times is not None and 1 < times < math.inf else None


def coarsest_resolution(result: ResultFields) -> float:
    """Zero if no output has one."""
    return max((output.resolution or 0.0 for output in result.outputs), default=0.0)


def worst_grade(result: ResultFields) -> str:
    return max((output.grade for output in result.outputs), key=GRADES.index, default="")


def worst_output(result: ResultFields) -> OutputSummary | None:
    return max(result.outputs, key=lambda output: output.ratio, default=None)
