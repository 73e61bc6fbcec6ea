"""Hypothesis's part: it draws trials, is steered towards the worst ratio, and shrinks a failure."""

import contextlib
import itertools
import math
import tempfile
import time
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from numpy.random import RandomState
from safetensors.torch import save
from torch import Tensor, stack

from ...inputs import draw, search
from ...inputs.layouts import LAYOUTS
from ...oracle.formats import torch_dtype
from ...plan import Check
from ...results import Find, Result
from ...spec import grid, vocabulary
from ...spec.case import folder
from ...spec.expressions import substitute
from ...spec.fields import listed
from ...spec.parts import Input
from ..context import Context
from ..stages import Stop
from .exhaustive import try_every_value
from .trial import Trial, Trials, fails

# Rounds of many short trials take turns with rounds of a few long ones.
_SHORT_INPUT, _LONG_INPUT, _MOST_WORK = 2**10, 2**18, 2**20
_SHORT_TRIALS, _LONG_TRIALS = 100, 25
_MOST_LITERALS = 64
_SETTINGS = hypothesis.settings(
    database=None,
    deadline=None,
    derandomize=False,
    phases=[hypothesis.Phase.generate, hypothesis.Phase.target, hypothesis.Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
)


class _Fails(Exception):
    pass


def hunt(context: Context, seconds: float) -> tuple[Result, Find]:
    trials = Trials(context)
    deadline = time.monotonic() + seconds
    values, smallest = try_every_value(trials)
    if smallest is None:
        with tempfile.TemporaryDirectory() as home:
            # Or it leaves a folder in the user's project.
            set_hypothesis_home_dir(home)
            smallest = _search(trials, deadline, seconds)
    find = Find(trials=trials.count, values=values, worst=trials.worst)
    result = None if smallest is None else trials.run(smallest)
    if smallest is None or result is None or not fails(result):
        reason = "a failure did not repeat" if smallest else "" if trials.count else "no input could be judged"
        return Result(**context.check.labels, status="inconclusive" if reason else "passed", reason=reason), find
    return result, find.model_copy(update=_pin(context.check, smallest))


def _search(trials: Trials, deadline: float, seconds: float) -> Trial | None:
    found: list[Trial] = []
    limit = deadline

    def attempt(trial: Trial) -> None:
        nonlocal limit
        # A first trial always runs.
        if time.monotonic() > limit and trials.count:
            raise Stop
        result = trials.run(trial)
        hypothesis.assume(result is not None and result.status != "skipped")
        assert result is not None
        if fails(result):
            # Shrinking gets time of its own.
            limit = limit if found else time.monotonic() + max(10.0, seconds / 2)
            found.append(trial)
            raise _Fails
        if result.status != "known":
            hypothesis.target(max((output.ratio for output in result.outputs), default=0.0))

    for round in itertools.count():
        is_long = round % 2 == 1
        settings = hypothesis.settings(_SETTINGS, max_examples=_LONG_TRIALS if is_long else _SHORT_TRIALS)
        test = hypothesis.given(_trials(trials, is_long))(attempt)
        test = hypothesis.seed(trials.check.seed * 10**6 + round)(settings(test))
        with contextlib.suppress(_Fails, Stop, hypothesis.errors.Flaky, hypothesis.errors.Unsatisfiable):
            test()
        if found or time.monotonic() > deadline:
            break
    return min(reversed(found), key=lambda trial: trial.elements, default=None)


@st.composite
def _trials(pick: st.DrawFn, trials: Trials, is_long: bool) -> Trial:
    check, case = trials.check, trials.check.case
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
        hypothesis.assume(trials.work(point)[0] <= _MOST_WORK)
    allows_extremes = case.values is None or {"extreme", "nonfinite"} & set(case.values)
    suite = pick(st.sampled_from(("positive", "normal", *["extreme"] * bool(allows_extremes))))
    values = {name: _input(pick, check, spec, names, suite) for name, spec in case.inputs.items()}
    layouts = {}
    for name, spec in case.inputs.items():
        # An expanded input cannot be pinned with its values, and every run has it anyway.
        allowed = [one for one in spec.layouts or case.layouts or vocabulary.LAYOUTS if one != "expanded"]
        layout = pick(st.sampled_from(allowed)) if allowed and check.traits.strides else "contiguous"
        applies = any(LAYOUTS[layout](tuple(tensor.shape)) for tensor in listed(values[name]))
        layouts[name] = layout if applies else "contiguous"
    return Trial(names, values, layouts, suite)


def _input(pick: st.DrawFn, check: Check, spec: Input, names: dict[str, Any], suite: str) -> Tensor | list[Tensor]:
    dtype = torch_dtype(check.dtype)
    # An input that is held to some suites is not meant for other values.
    if (held := spec.values or check.case.values) or not draw.takes_suite(spec):
        rng, own = (
            RandomState(pick(st.integers(0, 2**16))),
            pick(st.sampled_from(held or ("constant", "normal", "offset"))),
        )
        return draw.drawn(spec, names, folder(check.case), dtype, rng, own)
    shape = tuple(grid.shape_of(spec.shape or (), names))
    within = None if spec.range is None else tuple(substitute(spec.range, names))
    one = search.floats(shape, torch_dtype(spec.dtype or check.dtype), extreme=suite == "extreme", within=within)
    return pick(one) if spec.count is None else [pick(one) for _ in range(grid.size_of(spec.count, names))]


def _pin(check: Check, trial: Trial) -> dict[str, Any]:
    """What a case needs in order to have just this sample."""
    inputs: dict[str, dict[str, Any]] = {}
    stored: dict[str, Tensor] = {}
    for name, value in trial.values.items():
        spec = check.case.inputs[name]
        tensor = value if isinstance(value, Tensor) else stack(value) if value else None
        keys: dict[str, Any] = spec.model_dump(include={"keyword", "grad", "count", "dtype"}, exclude_unset=True)
        if tensor is not None and not tensor.is_floating_point():
            keys["dtype"] = str(tensor.dtype).removeprefix("torch.")
        if tensor is None or 0 < tensor.numel() <= _MOST_LITERALS:
            keys["data"] = [] if tensor is None else _shortest(tensor.tolist(), tensor)
        else:
            stored[name] = tensor.contiguous()
        layout = trial.layouts.get(name, "contiguous")
        inputs[name] = keys if layout == "contiguous" else {**keys, "layouts": layout}
    pinned = {"inputs": inputs, "sweep": [dict(trial.names)] if trial.names else None, "values": trial.suite}
    return {"keys": pinned, "stored": list(stored), "tensors": save(stored) if stored else b""}


def _shortest(data: Any, like: Tensor) -> Any:
    """Each number with as few digits as round to it."""
    if isinstance(data, list):
        return [_shortest(item, like) for item in data]
    if not isinstance(data, float) or not math.isfinite(data):
        return data
    shorter = (float(f"{data:.{digits}g}") for digits in range(1, 18))
    return next(number for number in shorter if draw.literal(number, None, like.dtype).item() == data)
