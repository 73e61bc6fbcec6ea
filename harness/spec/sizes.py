"""Mistakes in a case's sizes and expressions, and cases that are too large."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import KeyPath, Problem, nearest, show
from . import grid, vocabulary
from .case import Case
from .expressions import ExpressionError, is_template, substitute
from .fields import leaves
from .parts import Input

MAX_CHECKS = 10_000
# To draw an input element and run the subject on it. What the reference takes is found when the check runs.
BYTES_PER_ELEMENT = 32


def literal_shape(data: Any) -> tuple[int, ...] | None:
    """The shape of nested lists, or None if they are ragged."""
    if not isinstance(data, list | tuple):
        return ()
    inner = {literal_shape(item) for item in data} or {()}
    shape = inner.pop()
    return None if inner or shape is None else (len(data), *shape)


def size_problems(case: Case, max_memory: int) -> Iterator[Problem]:
    devices = case.devices or vocabulary.DEFAULT_DEVICES
    comparisons = 2 * len(devices) - ("cpu" in devices)
    checks = max(1, len(case.variants)) * len(case.dtypes or vocabulary.DEFAULT_DTYPES) * comparisons
    if checks > MAX_CHECKS:
        yield Problem(f"this makes {checks:,} checks, over the limit of {MAX_CHECKS:,}; split the case", ("variants",))
        return
    if (count := grid.count_rows(case)) > MAX_CHECKS:
        message = f"this sweep has {count:,} combinations, over the limit of {MAX_CHECKS:,} checks in a case"
        yield Problem(f"{message}; list the rows that matter", ("sweep",))
        return
    found: dict[KeyPath, Problem] = {}
    sampled = False
    for position, row in enumerate(grid.rows(case)):
        try:
            names = {**row, **{name: grid.limits(case, name).fit(grid.SHORT) for name in grid.free_names(case, row)}}
            for problem in _expressions(case, names):
                found.setdefault(problem.path, problem)
            if found or (point := grid.short_point(case, row)) is None:
                continue
            sampled = True
            if oversize := too_large(sum(grid.input_elements(case, point.names)), point, max_memory):
                found[()] = oversize.under("params" if case.params else "inputs")
            if point.free and position < 100:
                found |= {problem.path: problem for problem in _misspelled_sizes(case, row, point)}
        except ExpressionError as error:
            found.setdefault(("sweep",), Problem(str(error), ("sweep",)))
    yield from found.values()
    if not found and not sampled:
        cause = "no sizes meet these conditions" if case.where else "a size is negative, or an integer range is empty"
        if not case.where and (names_with_holds := [name for name, spec in case.inputs.items() if spec.holds]):
            cause = f"what {' or '.join(names_with_holds)} holds does not fit its shape"
        yield Problem(f"{cause}, so the case has no sample", ("where" if case.where else "inputs",))


def too_large(elements: int, point: grid.Point, max_memory: int) -> Problem | None:
    if (needed := elements * BYTES_PER_ELEMENT) <= max_memory:
        return None
    at = f" at {show(dict(point.names))}" if point.names else ""
    size = size_text(needed) if needed < 2**100 else "more than 1e20 GiB"
    return Problem(f"a sample{at} needs {size}, over the limit of {size_text(max_memory)}; --max-memory raises it")


def size_text(size: int) -> str:
    """Of so many bytes, rounded up."""
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB")
    return f"{math.ceil(10 * size / unit) / 10:,.1f}".removesuffix(".0") + f" {name}"


def _misspelled_sizes(case: Case, row: dict[str, Any], point: grid.Point) -> Iterator[Problem]:
    for name in grid.unused_names(case, row):
        if meant := nearest(name, (other for other in point.free if other != name), cutoff=0.8):
            yield Problem(f"nothing uses {name!r}; did you mean {meant!r}?", ("sweep", name))


def _expressions(case: Case, names: dict[str, Any]) -> Iterator[Problem]:
    """Computes every expression of the case once, to find the ones that cannot be computed."""

    def attempt(path: KeyPath, compute: Callable[..., object], *args: Any) -> Iterator[Problem]:
        try:
            compute(*args)
        except grid.NegativeSize:
            pass
        except ExpressionError as error:
            yield Problem(str(error), path)

    templates: dict[KeyPath, Any] = {("args",): case.args, ("init",): case.init, ("call",): case.call}
    templates[("wraps", "args")] = case.wraps and case.wraps.args
    templates[("reference",)] = case.reference and case.reference.options
    templates |= {("variants", name): variant.args for name, variant in case.variants.items()}
    for name, spec in case.inputs.items():
        yield from attempt(("inputs", name), grid.shape_of, spec.shape or (), names)
        if spec.count:
            yield from attempt(("inputs", name, "count"), grid.size_of, spec.count, names)
        if spec.integers:
            yield from attempt(("inputs", name, "integers"), grid.integer_range, spec.integers, names)
        if spec.holds:
            yield from attempt(("inputs", name, "holds"), grid.extent_of, spec.holds, names)
        if spec.range:
            yield from attempt(("inputs", name, "range"), _check_range, spec.range, names)
        if spec.data is not None:
            yield from attempt(("inputs", name, "data"), _check_data, spec, names)
    for index, group in enumerate(case.params):
        templates[("params", index)] = group.args
        yield from attempt(("params", index), grid.shape_of, group.params, names)
    for name, output in case.outputs.items():
        if isinstance(output.dim, str):
            templates[("outputs", name, "dim")] = output.dim
    for path, value in templates.items():
        for place, item in leaves(value, path):
            if is_template(item):
                yield from attempt(place, substitute, item, names)
    for index, condition in enumerate(case.where):
        yield from attempt(("where", index), grid.holds, [condition], names)


def _check_range(bounds: Any, names: dict[str, Any]) -> None:
    match substitute(bounds, names):
        case [int() | float() as low, int() | float() as high] if low <= high:
            return
        case other:
            raise ExpressionError(f"expected [low, high] with low <= high, got {show(other)}")


def _check_data(spec: Input, names: dict[str, Any]) -> None:
    shape = literal_shape(substitute(spec.data, names))
    if shape is None:
        raise ExpressionError("these lists differ in length")
    if spec.shape is not None and list(shape[spec.count is not None :]) != grid.shape_of(spec.shape, names):
        raise ExpressionError(f"the data has shape {list(shape)}, not {list(spec.shape)}")
