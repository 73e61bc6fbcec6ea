"""The points at which a case is sampled: each row of its sweep, with a size for every name that is left free."""

import functools
import itertools
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import show
from .case import Case
from .expressions import ExpressionError, evaluate, is_template, names_in, substitute
from .fields import leaves
from .holds import Extent, Holds
from .parts import Input, Limits

SHORT = 7
_REPAIRS = (*range(SHORT, 257), *range(SHORT - 1, 0, -1), 512, 1024, 2048, 4096)
_UNLIMITED = Limits()


@dataclass(frozen=True)
class Point:
    """A value for every name. `focus` is the free size that is being varied, or None while all are short."""

    names: Mapping[str, Any]
    free: tuple[str, ...] = ()
    focus: str | None = None

    def resized(self, sizes: Mapping[str, int]) -> "Point":
        return replace(self, names={**self.names, **sizes})


def count_rows(case: Case) -> int:
    if isinstance(case.sweep, list):
        return len(case.sweep)
    return math.prod(len(values) for values in (case.sweep or {}).values() if isinstance(values, list))


def rows(case: Case) -> Iterator[dict[str, Any]]:
    """Each combination of the values that the sweep pins."""
    if isinstance(case.sweep, list):
        yield from case.sweep
        return
    axes = {name: values for name, values in (case.sweep or {}).items() if isinstance(values, list)}
    for values in itertools.product(*axes.values()):
        yield dict(zip(axes, values, strict=True))


def limits(case: Case, name: str) -> Limits:
    found = case.sweep.get(name) if isinstance(case.sweep, dict) else None
    return found if isinstance(found, Limits) else _UNLIMITED


def free_names(case: Case, row: Mapping[str, Any]) -> tuple[str, ...]:
    """The names that shapes use, or that have limits, and that `row` does not pin."""
    sizes: list[Any] = [(spec.shape, spec.integers, spec.holds and spec.holds.sizes) for spec in case.inputs.values()]
    sizes += [spec.count for spec in case.inputs.values()] + [group.params for group in case.params]
    if isinstance(case.sweep, dict):
        sizes += [name for name, values in case.sweep.items() if isinstance(values, Limits)]
    seen: dict[str, None] = {}

    def visit(value: Any) -> None:
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                visit(item)
        elif isinstance(value, str):
            for name in names_in(value):
                if name not in seen:
                    seen[name] = None
                    visit(row.get(name))

    visit(sizes)
    return tuple(name for name in seen if name not in row)


def unused_names(case: Case, row: Mapping[str, Any]) -> list[str]:
    """The names of the sweep that no other part of the case mentions. A `make` function may read any of them."""
    names = [*row, *(case.sweep if isinstance(case.sweep, dict) else ())]
    if not names or any(spec.make is not None for spec in case.inputs.values()):
        return []
    keys = case.model_dump(exclude={"name", "sweep", "description", "tags"}, exclude_defaults=True, warnings=False)
    words = {
        word for _, text in leaves([keys, dict(row)]) if isinstance(text, str) for word in re.findall(r"\w+", text)
    }
    return [name for name in dict.fromkeys(names) if name not in words]


def shape_of(sizes: Sequence[Any], names: Mapping[str, Any], *, signed: bool = False, _level: int = 0) -> list[int]:
    """Sizes as numbers. A name that stands for a list, as in `[B, $rest]`, is spliced in."""
    if _level > 8:
        raise ExpressionError("a size refers to itself")
    shape: list[int] = []
    for size in sizes:
        if isinstance(size, str):
            used = {
                name: shape_of([names[name]], names, signed=True, _level=_level + 1)[0]
                for name in names_in(size)
                if isinstance(names.get(name), str)
            }
            size = evaluate(size, {**names, **used})
            shape += shape_of([size], names, signed=signed, _level=_level + 1)
        elif isinstance(size, list | tuple):
            shape += shape_of(size, names, signed=signed, _level=_level + 1)
        elif isinstance(size, bool) or not isinstance(size, int | float) or size % 1 != 0:
            raise ExpressionError(f"a size must be a whole number, got {show(size)}")
        elif size < 0 and not signed:
            raise NegativeSize(f"a size cannot be negative, got {size}")
        else:
            shape.append(int(size))
    return shape


class NegativeSize(ExpressionError):
    """A size such as `N - 2` at a point where it has no meaning."""


def size_of(size: Any, names: Mapping[str, Any], *, signed: bool = False) -> int:
    values = shape_of([size], names, signed=signed)
    if len(values) != 1:
        raise ExpressionError(f"expected one number, got {values}")
    return values[0]


def integer_range(bounds: Any, names: Mapping[str, Any]) -> tuple[int, int]:
    values = shape_of([bounds], names, signed=True)
    if len(values) != 2:
        raise ExpressionError(f"expected [low, high], got {values}")
    return values[0], values[1]


def extent_of(structure: Holds, names: Mapping[str, Any]) -> Extent:
    return Extent(*(size_of(size, names) for size in structure.sizes))


def holds(conditions: Sequence[str], names: Mapping[str, Any]) -> bool:
    return all(evaluate(condition, _resolved(condition, names)) for condition in conditions)


def _resolved(condition: str, names: Mapping[str, Any]) -> Mapping[str, Any]:
    used = {name: substitute(names[name], names) for name in names_in(condition) if is_template(names.get(name))}
    return {**names, **used}


def input_elements(case: Case, names: Mapping[str, Any]) -> list[int]:
    """How many elements each drawn input, or each parameter, has."""
    sizes = [(spec.shape, spec.count) for spec in case.inputs.values() if spec.shape is not None]
    sizes += [(shape, None) for group in case.params for shape in group.params]
    counts = []
    for shape, count in sizes:
        elements: int = functools.reduce(operator.mul, shape_of(shape, names), 1)
        # Even an empty tensor of a list costs its bookkeeping.
        counts.append(elements if count is None else max(elements, 16) * size_of(count, names))
    return counts


def violations(case: Case, point: Point) -> int:
    """How many of the `where` conditions fail. Sizes that leave nothing to draw count as one more."""
    failed = sum(not holds([condition], point.names) for condition in case.where)
    try:
        input_elements(case, point.names)
        failed += sum(not _has_room(spec, point.names) for spec in case.inputs.values())
    except NegativeSize:
        return failed + 1
    drawn = [spec for spec in case.inputs.values() if spec.integers is not None]
    for spec in drawn:
        low, high = integer_range(spec.integers, point.names)
        if low >= high and 0 not in shape_of(spec.shape or (), point.names):
            return failed + 1
    return failed


def _has_room(spec: Input, names: Mapping[str, Any]) -> bool:
    return spec.holds is None or spec.holds.fits(shape_of(spec.shape or (), names), extent_of(spec.holds, names))


def repaired(case: Case, point: Point, movable: Sequence[str], among: Sequence[int] = _REPAIRS) -> Point | None:
    """The point with some of `movable` changed so that it meets `where`, or None if no small change does."""
    failing = violations(case, point)
    while failing:
        present = [value for value in point.names.values() if type(value) is int and value > 256]
        sizes = (*among, *present, *(size + 1 for size in present))
        candidates = (point.resized({name: limits(case, name).fit(size)}) for size in sizes for name in movable)
        better = next((candidate for candidate in candidates if violations(case, candidate) < failing), None)
        if better is None:
            return None
        point, failing = better, violations(case, better)
    return point


def short_point(case: Case, row: Mapping[str, Any]) -> Point | None:
    """The row with every free size at 7, or as near as its limits and `where` allow."""
    free = free_names(case, row)
    return repaired(case, Point({**row, **{name: limits(case, name).fit(SHORT) for name in free}}, free), free)


def with_size(case: Case, short: Point, name: str, size: int) -> Point | None:
    """The short point with `name` at `size`. Other sizes give way to `where` first, then this one a little."""
    others = [other for other in short.free if other != name]
    point = replace(short.resized({name: limits(case, name).fit(size)}), focus=name)
    if found := repaired(case, point, others):
        return found
    nearby = (
        point.resized({name: limits(case, name).fit(larger)}) for larger in range(size, size + min(size + 2, 129))
    )
    return next((candidate for candidate in nearby if not violations(case, candidate)), None)


def row_points(case: Case, row: Mapping[str, Any], sizes: Sequence[int]) -> Iterator[Point]:
    """The short point, then each free size at each of `sizes` while the others stay short."""
    if (short := short_point(case, row)) is None:
        return
    yield short
    seen = [short.names]
    for size, name in itertools.product(sizes, short.free):
        if (point := with_size(case, short, name, size)) and point.names not in seen:
            seen.append(point.names)
            yield point


def points(case: Case, sizes: Sequence[int]) -> Iterator[Point]:
    for row in rows(case):
        yield from row_points(case, row, sizes)
