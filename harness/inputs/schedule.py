"""Which samples an op's check runs, and their tensors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from numpy.random import RandomState
from torch import Tensor

from ..oracle.formats import torch_dtype
from ..plan import Check, is_within
from ..spec import grid, vocabulary
from ..spec.case import folder
from ..spec.parts import Input
from ..spec.validate import example_input
from . import budget, draw, layouts
from .sample import UPSTREAM, Sample, Where
from .streams import stream
from .suites import SUITES

TYPICAL_SUITES = ("normal", "positive")
# Long enough for a vector body, so that a layout meets more than a kernel's scalar tail.
_LAYOUT_LENGTH = 67
# The module that is built for these names, or None for a function.
ModuleAt = Callable[[Mapping[str, Any]], torch.nn.Module | None]


class Schedule:
    def __init__(self, check: Check, module_at: ModuleAt, work: budget.Work) -> None:
        self._check, self._case = check, check.case
        self._module_at, self._work = module_at, work
        self._depth = vocabulary.DEPTHS[check.depth]
        self._dtype = torch_dtype(check.dtype)

    def samples(self) -> Iterator[Sample]:
        """Samples that share their values are neighbours, so that one run of the reference serves them all."""
        suites = self._suites()
        for point, short in self._points() if self._case.inputs else ():
            is_layout_length = point.focus in point.free[-1:] and point.names[point.free[-1]] == _LAYOUT_LENGTH
            for suite in suites:
                for part in range(SUITES[suite].parts):
                    plain = self._draw(point, suite, part)
                    yield self._laid_out(plain, None, "")
                    if point is short or (is_layout_length and suite == suites[0]):
                        yield from self._other_layouts(plain)

    def example(self, index: int, dtype: torch.dtype) -> Sample:
        case, example = self._case, self._case.examples[index]
        specs = {**case.inputs, **{name: example_input(case, name, data) for name, data in example.inputs.items()}}
        short = next(filter(None, (grid.short_point(case, row) for row in grid.rows(case))))
        names = dict(short.names)
        values = {name: draw.drawn(spec, names, folder(case), dtype, RandomState(0)) for name, spec in specs.items()}
        for name, spec in case.inputs.items():
            value = values[name]
            shape = (value[0].shape if value else ()) if isinstance(value, list) else value.shape
            pairs = zip(spec.shape or (), shape, strict=False)
            names |= {str(size): actual for size, actual in pairs if str(size).lstrip("$") in names}
        names = {name.lstrip("$"): value for name, value in names.items()}
        sample = self._assemble(Where({"example": index + 1}), names, specs, values, dtype, ("example", index))
        expects_gradient = isinstance(example.expect, dict) and any(is_within(key, "grad") for key in example.expect)
        upstream = example.upstream if example.upstream is not None else 1.0 if expects_gradient else "normal"
        return replace(sample, args=example.args, upstream=upstream)

    def pinned(
        self,
        names: Mapping[str, Any],
        values: Mapping[str, Tensor | list[Tensor]],
        chosen: Mapping[str, str],
        suite: str,
    ) -> Sample:
        """The sample of a case whose inputs have these values and layouts, and whose `values` is `suite`."""
        unusual = next((layout for layout in chosen.values() if layout != "contiguous"), "contiguous")
        where = Where({"sizes": dict(names), "values": "given", "layout": unusual})
        sample = self._assemble(where, names, self._case.inputs, values, self._dtype, (dict(names), suite, 0))
        fitted = {
            key: layouts.fitted(sample.tensors[key], layout)[1]
            for name, layout in chosen.items()
            for key in keys_of(sample.slots[name])
        }
        return replace(sample, layouts=fitted, upstream=SUITES[suite].upstream, special=SUITES[suite].special)

    def _points(self) -> Iterator[tuple[grid.Point, grid.Point]]:
        seen: list[Mapping[str, Any]] = []
        short = grid.Point({})
        for point in grid.points(self._case, self._depth.sizes):
            if point.focus is None:
                short, seen = point, []
                budget.require_memory(self._case, point, self._work, self._check.max_memory)
            fitted = budget.affordable(self._case, point, short, self._work, self._depth.max_elements)
            if fitted is not None and fitted.names not in seen:
                seen.append(fitted.names)
                yield fitted, short

    def _suites(self) -> list[str]:
        specs = self._case.inputs.values()
        if all(spec.fixed for spec in specs):
            # The suites then decide only the upstream gradients, and whether there are any.
            return list(self._case.values or ["normal"])
        own = [suite for spec in specs for suite in spec.values or ()]
        needs_shared = any(spec.values is None and draw.takes_suite(spec) for spec in specs) or not own
        return list(dict.fromkeys([*(self._case.values or (self._depth.suites if needs_shared else ())), *own]))

    def _draw(self, point: grid.Point, suite: str, part: int) -> Sample:
        case = self._case
        identity = (dict(point.names), suite, part)
        first = next((name for name, spec in case.inputs.items() if draw.takes_suite(spec)), None)
        values = {}
        for name, spec in case.inputs.items():
            allowed = spec.values or case.values or self._depth.suites
            own = suite if suite in allowed else allowed[0]
            rng = stream(self._check.sample_seed(*identity, name))
            values[name] = draw.drawn(
                spec, point.names, folder(case), self._dtype, rng, own, part % SUITES[own].parts, name == first
            )
        label = suite if first is not None or not all(spec.fixed for spec in case.inputs.values()) else "given"
        coordinates = {"sizes": dict(point.names), "values": label, **({"part": part} if SUITES[suite].special else {})}
        typical = suite in TYPICAL_SUITES
        ordinary = typical and all(point.names[name] >= grid.SHORT for name in point.free)
        where = Where(coordinates, point.free, typical, ordinary, point.focus)
        sample = self._assemble(where, point.names, case.inputs, values, self._dtype, identity)
        return replace(sample, upstream=SUITES[suite].upstream, special=SUITES[suite].special)

    def _assemble(
        self,
        where: Where,
        names: Mapping[str, Any],
        specs: Mapping[str, Input],
        values: Mapping[str, Tensor | list[Tensor]],
        dtype: torch.dtype,
        identity: tuple[Any, ...],
    ) -> Sample:
        def state(name: str, tensor: Tensor, is_parameter: bool) -> Tensor:
            if not is_parameter or not tensor.is_floating_point():
                return draw.converted(tensor, None, dtype)
            return draw.parameter(tuple(tensor.shape), dtype, stream(self._check.sample_seed(*identity, name)))

        sample = assemble(self._check, where, names, specs, values, self._module_at(names), state)
        return replace(sample, identity=identity)

    def _choices(self, name: str) -> list[str]:
        """The layouts that an input, or the upstream gradient, may take. The first is its usual one."""
        spec = self._case.inputs.get(name)
        if not self._check.traits.strides:
            return ["contiguous"]
        choices = (spec.layouts if spec else None) or self._case.layouts or self._depth.layouts
        is_drawn = spec is None or not (spec.fixed or spec.make is not None)
        can_repeat = is_drawn and name not in self._case.mutates
        allowed = [choice for choice in choices if can_repeat or choice != "expanded"]
        return sorted(allowed, key=lambda choice: choice != "contiguous") or ["contiguous"]

    def _other_layouts(self, plain: Sample) -> Iterator[Sample]:
        pairs = [
            (name, choice)
            for name in plain.slots
            for choice in self._choices(name)[1:]
            if any(layouts.LAYOUTS[choice](tuple(plain.tensors[key].shape)) for key in keys_of(plain.slots[name]))
        ]
        if plain.gradients and not plain.special and UPSTREAM not in plain.slots:
            pairs += [(UPSTREAM, choice) for choice in self._choices(UPSTREAM) if choice in _UPSTREAM_LAYOUTS]
        for name, choice in sorted(pairs, key=lambda pair: pair[1] == "expanded"):
            yield self._laid_out(plain, name, choice)

    def _laid_out(self, plain: Sample, varied: str | None, choice: str) -> Sample:
        """The sample with `varied` in the layout `choice`, and every other input in its usual one."""
        chosen = {name: choice if name == varied else self._choices(name)[0] for name in plain.slots}
        fitted = {
            key: layouts.fitted(plain.tensors[key], chosen[name])
            for name, slot in plain.slots.items()
            for key in keys_of(slot)
        }
        unusual = next((layout for layout in chosen.values() if layout != "contiguous"), "contiguous")
        place = {"layout": choice, "input": varied} if varied else {"layout": unusual}
        return replace(
            plain,
            where=plain.where.with_coordinates(**place),
            tensors={**plain.tensors, **{key: values for key, (values, _) in fitted.items()}},
            layouts={key: layout for key, (_, layout) in fitted.items()},
            upstream_layout=choice if varied == UPSTREAM and varied not in plain.slots else "contiguous",
            # Expanding changes the values.
            identity=(
                *plain.identity,
                *(name for name, one in (chosen | {varied: choice}).items() if one == "expanded"),
            ),
        )


# What autograd commonly hands to a backward: the gradient of a transpose, and that of a sum.
_UPSTREAM_LAYOUTS = ("transposed", "expanded")


def keys_of(slot: str | list[str]) -> list[str]:
    return [slot] if isinstance(slot, str) else slot


def _wants_grad(spec: Input, tensor: Tensor) -> bool:
    """torch cannot even add two fp8 gradients, so those are checked only on request."""
    return spec.grad and (tensor.element_size() > 1 or "grad" in spec.model_fields_set)


def assemble(
    check: Check,
    where: Where,
    names: Mapping[str, Any],
    specs: Mapping[str, Input],
    values: Mapping[str, Tensor | list[Tensor]],
    module: torch.nn.Module | None,
    state: Callable[[str, Tensor, bool], Tensor],
) -> Sample:
    """A sample from each input's values. `state` gives the values of a module's parameter (True) or buffer."""
    tensors: dict[str, Tensor] = {}
    slots: dict[str, str | list[str]] = {}
    for name, value in values.items():
        slots[name] = [f"{name}.{position}" for position in range(len(value))] if isinstance(value, list) else name
        tensors |= zip(keys_of(slots[name]), value if isinstance(value, list) else [value], strict=True)
    gradients = [key for name, slot in slots.items() for key in keys_of(slot) if _wants_grad(specs[name], tensors[key])]
    parameters = dict(module.named_parameters()) if module is not None else {}
    buffers = dict(module.named_buffers()) if module is not None else {}
    for name, tensor in {**parameters, **buffers}.items():
        if name in tensors:
            raise ValueError(f"the module has its own {name!r}; give the input another name")
        tensors[name] = state(name, tensor, name in parameters)
    gradients += [name for name, parameter in parameters.items() if parameter.requires_grad]
    return Sample(
        where,
        names=names,
        tensors=tensors,
        slots=slots,
        state=(*parameters, *buffers),
        keywords=frozenset(name for name, spec in specs.items() if spec.keyword),
        gradients=tuple(key for key in gradients if check.case.backward and tensors[key].is_floating_point()),
        mutable=tuple(key for name in check.case.mutates for key in keys_of(slots[name])),
        scratch=tuple(buffers),
    )
