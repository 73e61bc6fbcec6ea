"""The samples of a case's op: which sizes it can afford, with which values and layouts."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.random import RandomState
from torch import Tensor

from ..numerics.formats import torch_dtype
from ..plan.check import GRADIENTS, CaseCheck, gradient_key, result_names
from ..spec import covering, grid
from ..spec.case import folder
from ..spec.expressions import substitute
from ..spec.fields import listed
from ..spec.layouts import CONTIGUOUS, LAYOUTS, fitted, layout_of
from ..spec.parts import Input
from ..spec.suites import SUITES
from ..spec.validate import example_input
from . import draw
from .draw import stream
from .protocol import CheckProtocol
from .quantised import decoded
from .sample import GIVEN, UPSTREAM, Given, Sample, Upstream, Value, Where, assemble, upstream_name
from .work import Shrinking, Work, WorkAt, affordable

# Long enough for a vector body, so that a layout meets more than a kernel's scalar tail.
_LAYOUT_LENGTH = 67
# More than one tile of 128, with a remainder.
_TILES_LENGTH = 130
# A covering point is never halved to fit, so it gets less room than the others, which mostly end up well below theirs.
_COVERING_SHARE = 0.25
# The sizes around one power of two. Between them they meet every layout.
_TURNS = 3
# The module that is built for these names, or None for a function.
ModuleAt = Callable[[Mapping[str, Any]], torch.nn.Module | None]
# The values that an earlier check drew under that key, or else those of the function.
Recall = Callable[[object, Callable[[], Value]], Value]


class _Edge(NamedTuple):
    """One edge case of an input that holds a structure."""

    name: str
    label: str
    values: Tensor


class Schedule:
    def __init__(
        self, check: CaseCheck, protocol: CheckProtocol, module_at: ModuleAt, work: WorkAt, recall: Recall | None = None
    ) -> None:
        self._check, self._case, self._protocol = check, check.case, protocol
        self._module_at, self._work_at, self._recall = module_at, work, recall
        self._dtype = torch_dtype(check.dtype)
        self._works: dict[str, Work] = {}

    def _work(self, point: grid.Point) -> Work:
        if (key := repr(dict(point.names))) not in self._works:
            self._works[key] = self._work_at(point)
        return self._works[key]

    def samples(self) -> Iterator[Sample]:
        """Samples that share their values are neighbours, so that one run of the reference serves them all."""
        if not self._case.inputs:
            return
        suites = self._suites()
        named = {
            *(self._case.values or ()),
            *(name for spec in self._case.inputs.values() for name in spec.values or ()),
        }
        seen = []
        for point, is_for_layouts, is_for_tiles in self._points():
            seen.append(point.names)
            is_long_loop = not is_for_tiles and self._is_long_loop(point)
            for suite in suites:
                is_left_out = SUITES[suite].for_tiles or (is_long_loop and not SUITES[suite].typical)
                if is_left_out and not is_for_tiles and suite not in named:
                    continue
                for part in range(SUITES[suite].parts):
                    drawn = self._draw(point, suite, part)
                    yield self._laid_out(drawn)
                    if point.focus is None or (is_for_layouts and suite == suites[0]):
                        yield from self._other_layouts(drawn)
            if point.focus is None or is_for_tiles:
                yield from self._edge_cases(point, suites[0])
        for turn, point in enumerate(self._covering_points(seen)):
            yield from self._covering_samples(point, suites, turn)

    def _is_long_loop(self, point: grid.Point) -> bool:
        is_long = point.focus is not None and point.names[point.focus] > _TILES_LENGTH
        return is_long and self._work(point).steps > self._protocol.max_steps

    def _edge_cases(self, point: grid.Point, suite: str) -> Iterator[Sample]:
        for name, spec in self._case.inputs.items():
            if spec.holds is None:
                continue
            rng = stream(self._check.sample_seed(dict(point.names), "edges", name))
            for words, values in draw.structured(spec, point.names, self._dtype, rng):
                if words:
                    yield self._laid_out(self._draw(point, suite, 0, _Edge(name, f"{name} with {words}", values)))

    def _covering_points(self, earlier: Sequence[Mapping[str, Any]]) -> Iterator[grid.Point]:
        case, protocol = self._case, self._protocol
        for row in grid.rows(case):
            if (short := grid.short_point(case, row)) is None or not short.free:
                continue
            seen = [names for names in earlier if row.items() <= names.items()]
            singles = covering.single_points(case, short, protocol.dispatch_sizes, self._unhalved)
            pairs = (covering.paired_points(case, short, size, self._unhalved) for size in protocol.paired_sizes)
            for point in itertools.chain(singles, *pairs):
                if point.names not in seen:
                    seen.append(point.names)
                    yield point

    def _unhalved(self, point: grid.Point, long: Sequence[str]) -> grid.Point | None:
        limit = int(self._protocol.max_elements * _COVERING_SHARE)
        shrinking = Shrinking(self._case, point, self._work)
        shrinking.drop_others(long, limit)
        return shrinking.point if shrinking.elements <= limit else None

    def _covering_samples(self, point: grid.Point, suites: Sequence[str], turn: int) -> Iterator[Sample]:
        drawn = self._draw(point, suites[0], 0)
        yield self._laid_out(drawn)
        if not self._protocol.takes_turns:
            return
        yield from itertools.islice(self._other_layouts(drawn), turn % _TURNS, None, _TURNS)
        if others := [suite for suite in suites[1:] if not SUITES[suite].special]:
            yield self._laid_out(self._draw(point, others[turn % len(others)], 0))

    def another(self, point: grid.Point, suite: str) -> Sample:
        """With values that none of the samples has."""
        return self._laid_out(self._draw(point, suite, SUITES[suite].parts))

    def example(self, index: int, dtype: torch.dtype) -> Sample:
        case, example = self._case, self._case.examples[index]
        specs = case.inputs | {name: example_input(case, name, data) for name, data in example.inputs.items()}
        names = dict(next(grid.points(case, ())).names)
        values = {name: draw.drawn(spec, names, folder(case), dtype, RandomState(0)) for name, spec in specs.items()}
        for name, spec in case.inputs.items():
            how = spec.quantisation
            tensors = listed(values[name] if how is None else decoded(values[name], how))
            for size, actual in zip(spec.shape or (), tensors[0].shape if tensors else (), strict=False):
                if str(size).lstrip("$") in names:
                    names[str(size).lstrip("$")] = actual
        sample = self._assemble(Where(example=index + 1), names, specs, values, dtype, ("example", index))
        literal = example.upstream
        if literal is None and isinstance(example.expect, dict) and self._expects_gradient(example.expect, sample):
            literal = 1.0
        return replace(sample, args=example.args, upstream=Upstream(literal=literal))

    def _expects_gradient(self, expect: Collection[str], sample: Sample) -> bool:
        gradients = [gradient_key(name) for name in sample.tensors]
        is_output = GRADIENTS in (*result_names(self._case), *self._case.mutates)
        scopes = [scope for scope in expect if not (is_output and scope == GRADIENTS)]
        return any(key.is_named_by(scope) for key in gradients for scope in scopes)

    def pinned(
        self, names: Mapping[str, Any], values: Mapping[str, Value], layouts: Mapping[str, str], suite: str
    ) -> Sample:
        """The sample of a case whose inputs have these values and layouts, and whose `values` is `suite`."""
        where = Where(sizes=dict(names), values=GIVEN, layout=_first_unusual(layouts))
        sample = self._assemble(where, names, self._case.inputs, values, self._dtype, (dict(names), suite, 0))
        return _with_layouts(_with_suite(sample, suite), layouts)

    def _points(self) -> Iterator[tuple[grid.Point, bool, bool]]:
        """Each point that the budget allows, and whether layouts, and the suites for tiles, are tried there."""
        for row in grid.rows(self._case):
            points = list(grid.row_points(self._case, row, self._protocol.sizes))
            if not points:
                continue
            short, for_layouts, for_tiles = points[0], _layout_point(points), _tile_points(points)
            seen = []
            for wanted in points:
                point = affordable(self._case, wanted, short, self._work, self._protocol.max_elements)
                if point is None:
                    continue
                if self._protocol.number == 1:
                    # Only the last free size, and only at exactly that length.
                    is_for_layouts = point.focus in point.free[-1:] and point.names[point.free[-1]] == _LAYOUT_LENGTH
                    is_for_layouts = is_for_layouts and point.names not in seen
                else:
                    is_for_layouts = wanted is for_layouts
                if point.names not in seen or is_for_layouts:
                    seen.append(point.names)
                    yield point, is_for_layouts, wanted in for_tiles

    def _suites(self) -> list[str]:
        specs = self._case.inputs.values()
        if all(spec.fixed for spec in specs):
            # The suites then decide only the upstream gradients, and whether there are any.
            return list(self._case.values or ["normal"])
        own = [suite for spec in specs for suite in spec.values or ()]
        needs_shared = any(spec.values is None and draw.takes_suite(spec) for spec in specs) or not own
        shared = self._case.values or (self._protocol.suites if needs_shared else ())
        return list(dict.fromkeys([*shared, *own]))

    def _draw(self, point: grid.Point, suite: str, part: int, edge: _Edge | None = None) -> Sample:
        case = self._case
        identity = (dict(point.names), suite, part, *(() if edge is None else (edge.label,)))
        first = next((name for name, spec in case.inputs.items() if draw.takes_suite(spec)), None)
        values = {}
        for name, spec in case.inputs.items():
            allowed = spec.values or case.values or self._protocol.suites
            own = suite if suite in allowed else allowed[0]
            key = (name, identity, own, part % SUITES[own].parts, name == first)
            draw_anew = partial(self._input, point, *key)
            values[name] = draw_anew() if self._recall is None else self._recall(key, draw_anew)
        if edge is not None:
            values[edge.name] = edge.values
        is_typical = SUITES[suite].typical and edge is None
        where = Where(
            sizes=dict(point.names),
            values=GIVEN if all(spec.fixed for spec in case.inputs.values()) else suite,
            part=part if SUITES[suite].special else None,
            edge=None if edge is None else edge.label,
            free=point.free,
            focus=point.focus,
            typical=is_typical,
            ordinary=is_typical and all(point.names[name] >= grid.SHORT for name in point.free),
        )
        sample = self._assemble(where, point.names, case.inputs, values, self._dtype, identity)
        scalable = []
        for name, spec in case.inputs.items():
            low, high = (0, 0) if spec.range is None else substitute(spec.range, point.names)
            if draw.takes_suite(spec) and low <= 0 <= high:
                scalable += sample.signature.tensors_of(name)
        return _with_suite(replace(sample, scalable=tuple(scalable)), suite)

    def _input(
        self, point: grid.Point, name: str, identity: tuple[Any, ...], suite: str, part: int, is_first: bool
    ) -> Value:
        spec, rng = self._case.inputs[name], stream(self._check.sample_seed(*identity, name))
        return draw.drawn(spec, point.names, folder(self._case), self._dtype, rng, suite, part, is_first)

    def _assemble(
        self,
        where: Where,
        names: Mapping[str, Any],
        specs: Mapping[str, Input],
        values: Mapping[str, Value],
        dtype: torch.dtype,
        identity: tuple[Any, ...],
    ) -> Sample:
        def state(name: str, tensor: Tensor, is_parameter: bool) -> Tensor:
            floats = dtype if dtype.is_floating_point else torch.float32
            if not is_parameter or not tensor.is_floating_point():
                return draw.converted(tensor, None, floats)
            return draw.parameter(tuple(tensor.shape), floats, stream(self._check.sample_seed(*identity, name)))

        sample = assemble(self._case, where, names, as_given(specs, values), self._module_at(names), state)
        return replace(sample, identity=identity)

    def _layouts_of(self, name: str | None) -> list[str]:
        """Those that an input may take, or with None the upstream gradient. The first is its usual one."""
        if not self._check.traits.strides:
            return [CONTIGUOUS]
        choices = self._case.layouts or self._protocol.layouts
        if name is not None:
            choices = self._case.inputs[name].layouts or choices
        if not self._may_repeat(name):
            choices = tuple(choice for choice in choices if not LAYOUTS[choice].repeats)
        return sorted(choices, key=lambda choice: choice != CONTIGUOUS) or [CONTIGUOUS]

    def _may_repeat(self, name: str | None) -> bool:
        """Whether the elements of an input, or with None of the upstream gradient, may share their memory."""
        case = self._case
        if name is None:
            has_gaps = any(entry.undefined is not None for entry in case.outputs.values())
            return not has_gaps and upstream_name(case.inputs) not in case.scratch
        spec = case.inputs[name]
        is_made = spec.make is not None or spec.holds is not None
        return not (spec.fixed or is_made or name in (*case.mutates, *case.scratch))

    def _other_layouts(self, drawn: Sample) -> Iterator[Sample]:
        signature = drawn.signature
        changes: list[tuple[str | None, str]] = []
        for name in signature.slots:
            shapes = [drawn.tensors[key].shape for key in signature.tensors_of(name)]
            for choice in self._layouts_of(name)[1:]:
                if any(layout_of(choice, shape) for shape in shapes):
                    changes.append((name, choice))
        # Protocol 1 took an input called `upstream` for the upstream gradient.
        is_left_out = self._protocol.number == 1 and UPSTREAM in signature.slots
        if signature.gradients and not drawn.special and not is_left_out:
            changes += [
                (None, choice) for choice in self._layouts_of(None) if choice in self._protocol.upstream_layouts
            ]
        # Those that change the values come last, so that the others share one run of the reference.
        for change in sorted(changes, key=lambda change: LAYOUTS[change[1]].repeats):
            yield self._laid_out(drawn, change)

    def _laid_out(self, drawn: Sample, change: tuple[str | None, str] | None = None) -> Sample:
        """With every input in its usual layout, but for `change`: an input, or None for the upstream gradient."""
        layouts = {name: self._layouts_of(name)[0] for name in drawn.signature.slots}
        where, upstream = replace(drawn.where, layout=_first_unusual(layouts)), drawn.upstream
        label = upstream_name(drawn.signature.slots)
        if change is not None:
            name, layout = change
            where = replace(where, layout=layout, input=name or label)
            if name is None:
                upstream = replace(upstream, layout=layout)
            else:
                layouts[name] = layout
        repeated = [name for name, layout in (layouts | {label: upstream.layout}).items() if LAYOUTS[layout].repeats]
        sample = replace(drawn, where=where, upstream=upstream, identity=(*drawn.identity, *repeated))
        return _with_layouts(sample, layouts)


def as_given(specs: Mapping[str, Input], values: Mapping[str, Value]) -> dict[str, Given]:
    given = {}
    for name, value in values.items():
        spec = specs[name]
        is_stated = "grad" in spec.model_fields_set or not spec.grad
        grad = spec.grad if is_stated else None
        given[name] = Given(value, spec.keyword, False if spec.quantisation else grad)
    return given


def _layout_point(points: Sequence[grid.Point]) -> grid.Point:
    """The shortest with a long size, in the last free size that can be long. If none can, the longest."""
    short = points[0]
    for name in reversed(short.free):
        long = [point for point in points if point.focus in (name, None) and point.names[name] >= _LAYOUT_LENGTH]
        if long:
            return min(long, key=lambda point: point.names[name])
    longer = [point for point in points[1:] if point.names[str(point.focus)] > short.names[str(point.focus)]]
    return max(reversed(longer), key=lambda point: point.names[str(point.focus)], default=short)


def _tile_points(points: Sequence[grid.Point]) -> list[grid.Point]:
    """For each free size, the one that is nearest to a few tiles. With none that is longer, the short point."""
    short, found = points[0], []
    for name in short.free:
        longer = [point for point in points if point.focus == name and point.names[name] > short.names[name]]
        if longer:
            found.append(min(longer, key=lambda point: abs(point.names[name] - _TILES_LENGTH)))
    return found or [short]


def _first_unusual(layouts: Mapping[str, str]) -> str:
    return next((layout for layout in layouts.values() if layout != CONTIGUOUS), CONTIGUOUS)


def _with_suite(sample: Sample, suite: str) -> Sample:
    return replace(sample, upstream=Upstream(SUITES[suite].upstream), special=SUITES[suite].special)


def _with_layouts(sample: Sample, layouts: Mapping[str, str]) -> Sample:
    tensors, arranged = dict(sample.tensors), {}
    for name, layout in layouts.items():
        for key in sample.signature.tensors_of(name):
            tensors[key] = fitted(tensors[key], layout)
            arranged[key] = layout_of(layout, tensors[key].shape)
    return replace(sample, tensors=tensors, layouts=arranged)
