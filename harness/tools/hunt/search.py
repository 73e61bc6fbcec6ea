"""An op's hunt: what it draws, and the case that pins its find."""

import math
from typing import Any

import hypothesis
from hypothesis import strategies as st
from numpy.random import RandomState
from safetensors.torch import save
from torch import Tensor, stack

from ...inputs import draw, search
from ...inputs.quantised import decoded
from ...numerics.formats import torch_dtype
from ...plan.check import CaseCheck
from ...spec import grid
from ...spec.case import folder
from ...spec.expressions import substitute
from ...spec.fields import listed
from ...spec.layouts import LAYOUTS, layout_of
from ...spec.parts import Input
from ..records import Find
from .candidate import Candidate, OpHunt

_SHORT_INPUT, _LONG_INPUT, _MOST_WORK = 2**10, 2**18, 2**20
_MOST_LITERALS = 64


@st.composite
def candidates(pick: st.DrawFn, hunt: OpHunt, is_long: bool) -> Candidate:
    check, case = hunt.check, hunt.check.case
    row = pick(st.sampled_from(list(grid.rows(case))))
    free = grid.free_names(case, row)
    names, room = {**row, **dict.fromkeys(free, 1)}, _LONG_INPUT if is_long else _SHORT_INPUT
    for position, name in enumerate(pick(st.permutations(free))):
        limits = grid.limits(case, name)
        most = max(limits.min, min(limits.max or 70001, 70001, max(room, 4)))
        # Drawn as a share, since Hypothesis prefers small integers.
        long = st.integers(0, 100).map(lambda percent, most=most: most * percent // 100)  # type: ignore[misc]
        names[name] = limits.fit(pick(long if is_long and not position else search.sizes(limits.min, most)))
        room //= max(names[name], 1)
    point = grid.Point(names, free)
    hypothesis.assume(not grid.violations(case, point))
    if any(names[name] > 64 for name in free):
        hypothesis.assume(hunt.work(point).elements <= _MOST_WORK)
    allows_extremes = case.values is None or {"extreme", "nonfinite"} & set(case.values)
    suite = pick(st.sampled_from(("positive", "normal", "extreme") if allows_extremes else ("positive", "normal")))
    values = {name: _input(pick, check, spec, names, suite) for name, spec in case.inputs.items()}
    layouts = {}
    for name, spec in case.inputs.items():
        # An expanded input cannot be pinned with its values, and every run has it anyway.
        allowed = [one for one in spec.layouts or case.layouts or LAYOUTS if one != "expanded"]
        layout = pick(st.sampled_from(allowed)) if allowed and check.traits.strides else "contiguous"
        applies = any(layout_of(layout, tensor.shape) for tensor in listed(values[name]))
        layouts[name] = layout if applies else "contiguous"
    return Candidate(names, values, layouts, suite)


def _input(pick: st.DrawFn, check: CaseCheck, spec: Input, names: dict[str, Any], suite: str) -> Tensor | list[Tensor]:
    dtype = torch_dtype(check.dtype)
    if spec.holds is not None:
        every = list(draw.structured(spec, names, dtype, RandomState(pick(st.integers(0, 2**16)))))
        return every[pick(st.integers(0, len(every) - 1))][1]
    # An input that is held to some suites is not meant for other values.
    if (held := spec.values or check.case.values) or not draw.takes_suite(spec) or check.is_integer:
        rng = RandomState(pick(st.integers(0, 2**16)))
        own = pick(st.sampled_from(held or ("constant", "normal", "offset")))
        return draw.drawn(spec, names, folder(check.case), dtype, rng, own)
    shape = tuple(grid.shape_of(spec.shape or (), names))
    within = None if spec.range is None else tuple(substitute(spec.range, names))
    one = search.floats(shape, torch_dtype(spec.dtype or check.dtype), extreme=suite == "extreme", within=within)
    return pick(one) if spec.count is None else [pick(one) for _ in range(grid.size_of(spec.count, names))]


def pin(check: CaseCheck, candidate: Candidate) -> Find:
    """What a case needs in order to have just this sample."""
    inputs: dict[str, dict[str, Any]] = {}
    stored: dict[str, Tensor] = {}
    for name, value in candidate.values.items():
        spec = check.case.inputs[name]
        if spec.quantisation is not None:
            value = decoded(value, spec.quantisation)
        tensor = value if isinstance(value, Tensor) else stack(value) if value else None
        kept = {"keyword", "grad", "count", "dtype", "block", "scale"}
        keys: dict[str, Any] = spec.model_dump(include=kept, exclude_unset=True)
        if not spec.grad:
            keys["grad"] = False
        if tensor is not None and not tensor.is_floating_point():
            keys["dtype"] = str(tensor.dtype).removeprefix("torch.")
        if tensor is None or (0 < tensor.numel() <= _MOST_LITERALS and not tensor.is_complex()):
            keys["data"] = [] if tensor is None else _shortest(tensor.tolist(), tensor)
        else:
            stored[name] = tensor.contiguous()
        layout = candidate.layouts.get(name, "contiguous")
        inputs[name] = keys if layout == "contiguous" else {**keys, "layouts": layout}
    pinned = {
        "inputs": inputs,
        "sweep": [dict(candidate.names)] if candidate.names else None,
        "values": candidate.suite,
    }
    return Find(keys=pinned, stored=list(stored), tensors=save(stored) if stored else b"")


def _shortest(data: Any, like: Tensor) -> Any:
    """Each number with as few digits as round to it."""
    if isinstance(data, list):
        return [_shortest(item, like) for item in data]
    if not isinstance(data, float) or not math.isfinite(data):
        return data
    shorter = (float(f"{data:.{digits}g}") for digits in range(1, 18))
    return next(number for number in shorter if draw.literal(number, None, like.dtype).item() == data)
