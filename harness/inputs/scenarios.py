"""The short training runs that an optimizer's check consists of."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..numerics.formats import rounded_tensor, torch_dtype
from ..plan.check import CaseCheck
from ..spec import grid
from ..spec.layouts import LAYOUTS, Shape, layout_of
from ..spec.suites import SUITES
from ..spec.validate import example_input
from . import draw
from .draw import stream
from .sample import MAIN_SCENARIO, Where

# Each has a vector body and a tail. The scenario `ranks` has those that are shorter than any vector.
_MAIN_SHAPES = ((16, 67), (130,))
_SMALL_SHAPES = ((5, 17), (33,))
_RANKS = ((), (7,), (3, 5), (2, 3, 5), (2, 3, 2, 5))
_LAYOUT_SHAPES = ((5, 17), (2, 3, 2, 5))
# The powers of ten that `wide` spans here: those that training meets, and that fp16 cannot hold.
_WIDE = {"param": (-5, 0), "grad": (-9, 2)}
# As high as leaves the square of a normal value times it within fp16.
_SPIKE = 30
_SHORT_RUN = 5
RESUME, RESUME_AFTER = "resume", 5
RESUME_LR_CHANGE = "resume_lr_change"
FULL_DRIFT_STEPS = 1000

Gradients = Callable[[int], Sequence[Tensor | None]]


@dataclass(frozen=True)
class Parameter:
    values: Tensor
    group: int = 0
    layout: str = "contiguous"
    grad_layout: str = "contiguous"


@dataclass(frozen=True)
class Scenario:
    where: Where
    names: Mapping[str, Any]
    parameters: tuple[Parameter, ...]
    gradients: Gradients  # of each parameter, at a step counted from 1
    steps: int
    amplified: bool = True
    groups: tuple[Mapping[str, Any], ...] = ({},)  # each group's own hyper-parameters
    decays: bool = True  # False sets weight decay to zero
    varied_group: int | None = None  # this group gets other hyper-parameters than the rest
    lr_change: int | None = None  # before this step, the learning rate changes
    closure: bool = False
    refusable: bool = False  # an optimizer may be unfit for this by design, and say so when it is built
    args: Mapping[str, Any] = field(default_factory=dict)  # an example's own hyper-parameters

    @property
    def name(self) -> str:
        return self.where.scenario or "example"


class Scenarios:
    """The scenarios at one point of the case's sweep."""

    def __init__(self, check: CaseCheck, point: grid.Point, default_layouts: Sequence[str]) -> None:
        self._check, self._point = check, point
        self._dtype = torch_dtype(check.dtype)
        case = check.case
        own = [(at, tuple(grid.shape_of(s, point.names))) for at, group in enumerate(case.params) for s in group.params]
        self._main = own or [(0, shape) for shape in _MAIN_SHAPES]
        self._groups = tuple(group.args for group in case.params) or ({},)
        # An optimizer may be meant only for shapes like the case's own, as Muon is for matrices.
        self._small = [shape for _, shape in own] or list(_SMALL_SHAPES)
        writable = [name for name in case.layouts or default_layouts if not LAYOUTS[name].repeats]
        self._layouts = sorted(writable, key=lambda name: name != "contiguous")

    def main(self) -> Iterator[Scenario]:
        case = self._check.case
        for amplified, suite in itertools.product((False, True), case.values or ("normal", "wide")):
            steps = case.steps if SUITES[suite].typical or case.values else min(case.steps, _SHORT_RUN)
            for part in range(SUITES[suite].parts):
                yield self._grouped(self._drawn(MAIN_SCENARIO, self._shapes, steps, suite, part, amplified))

    def special(self, names: Sequence[str]) -> Iterator[Scenario]:
        """Those of these entries of `SCENARIOS` that the check's comparison has."""
        for name in names:
            yield from SCENARIOS[name](self)

    def _no_decay(self) -> Iterator[Scenario]:
        yield replace(self._drawn("no_decay", self._shapes, 3), decays=False)

    def _gradient_spike(self) -> Iterator[Scenario]:
        yield self._spike(self._drawn("spike", self._some(1), 5), (1, _SPIKE, 1e-3, 1e-3, 0))

    def _zeros(self) -> Iterator[Scenario]:
        yield self._with_zeros(amplified=False)
        yield self._with_zeros(amplified=True)

    def _two_groups(self) -> Iterator[Scenario]:
        two = self._drawn("groups", self._some(2), 3)
        parameters = tuple(replace(parameter, group=at) for at, parameter in enumerate(two.parameters))
        yield replace(two, parameters=parameters, groups=({}, {}), varied_group=1, refusable=True)

    def _mixed_dtypes(self) -> Iterator[Scenario]:
        other = torch.bfloat16 if self._dtype == torch.float32 else torch.float32
        yield replace(self._drawn("mixed_dtypes", self._some(2), 3, dtypes=(self._dtype, other)), refusable=True)

    def _lr_change(self) -> Iterator[Scenario]:
        yield replace(self._drawn("lr_change", self._some(1), 4), lr_change=3)

    def _ranks(self) -> Iterator[Scenario]:
        yield replace(self._drawn("ranks", _RANKS, 2), refusable=True)

    def _closure(self) -> Iterator[Scenario]:
        yield replace(self._drawn("closure", self._some(1), 2), closure=True)

    def _resume(self) -> Iterator[Scenario]:
        """Wide gradients fill the state with values that no narrower dtype can hold."""
        if self._check.compares_devices:
            return
        normal, wide = (self._drawn(RESUME, self._some(2), 2 * RESUME_AFTER, suite) for suite in ("normal", "wide"))
        yield replace(normal, gradients=lambda step: [normal.gradients(step)[0], wide.gradients(step)[1]], lr_change=3)

    def _resume_lr_change(self) -> Iterator[Scenario]:
        if not self._check.compares_devices:
            plain = self._drawn(RESUME_LR_CHANGE, self._some(1), RESUME_AFTER + 2)
            yield replace(plain, lr_change=RESUME_AFTER + 1)

    def drift(self) -> tuple[Scenario, Scenario]:
        """With the case's own hyper-parameters: steady gradients, and a spike followed by zeros."""
        steps = self._check.case.steps
        steps = max(steps, FULL_DRIFT_STEPS) if self._check.depth == "full" else steps
        spike = self._spike(self._drawn("drift", self._some(1), steps + 1, amplified=False), (_SPIKE, 0))
        return self._grouped(self._drawn("drift", self._shapes, steps, amplified=False)), spike

    @property
    def _shapes(self) -> list[Shape]:
        return [shape for _, shape in self._main]

    def _some(self, count: int) -> list[Shape]:
        return list(itertools.islice(itertools.cycle(self._small), count))

    def _grouped(self, scenario: Scenario) -> Scenario:
        parameters = (replace(p, group=at) for p, (at, _) in zip(scenario.parameters, self._main, strict=True))
        return replace(scenario, parameters=tuple(parameters), groups=self._groups)

    def _drawn(
        self,
        name: str,
        shapes: Sequence[Shape],
        steps: int,
        suite: str = "normal",
        part: int = 0,
        amplified: bool = True,
        dtypes: Sequence[torch.dtype] = (),
    ) -> Scenario:
        point = self._point

        def tensors(role: str, step: int) -> list[Tensor]:
            rng = stream(self._check.sample_seed(dict(point.names), name, suite, part, role, step))
            drawn = []
            for shape, dtype in zip(shapes, dtypes or itertools.repeat(self._dtype), strict=False):
                request = draw.request_for(rng, shape, dtype, part, role == "param")
                values = request.powers(*_WIDE[role]) if suite == "wide" else SUITES[suite].floats(request)
                drawn.append(rounded_tensor(np.asarray(values), dtype))
            return drawn

        layout = (self._layouts or ["contiguous"])[0]
        typical = SUITES[suite].typical and name in (MAIN_SCENARIO, "no_decay")
        where = Where(sizes=dict(point.names), scenario=name, values=suite, layout=layout, amplified=amplified)
        where = replace(where, free=point.free, focus=point.focus, typical=typical, ordinary=typical)
        parameters = tuple(Parameter(values, 0, layout, layout) for values in tensors("param", 0))
        return Scenario(where, point.names, parameters, lambda step: tensors("grad", step), steps, amplified)

    def _spike(self, plain: Scenario, factors: Sequence[float]) -> Scenario:
        """Each step's gradients are scaled by its factor. The last factor stays."""

        def gradients(step: int) -> list[Tensor | None]:
            factor = factors[min(step, len(factors)) - 1]
            return [None if grad is None else grad * factor for grad in plain.gradients(step)]

        return replace(plain, gradients=gradients)

    def _with_zeros(self, amplified: bool) -> Scenario:
        """A parameter of zeros, a gradient of zeros, and a parameter and its gradient with some zero elements."""
        plain = self._drawn("zeros", self._some(1) * 3, 2, amplified=amplified)

        def zeroed(tensors: Sequence[Any], periods: Sequence[int | None]) -> list[Tensor]:
            copies = [tensor.clone() for tensor in tensors]
            for copy, period in zip(copies, periods, strict=True):
                if period is not None:
                    copy.view(-1)[::period] = 0
            return copies

        values = zeroed([parameter.values for parameter in plain.parameters], (1, None, 2))
        parameters = tuple(replace(p, values=zeros) for p, zeros in zip(plain.parameters, values, strict=True))
        return replace(plain, parameters=parameters, gradients=lambda step: zeroed(plain.gradients(step), (None, 1, 3)))

    def _missing_gradients(self) -> Iterator[Scenario]:
        """The two parameters' step counts part, meet and part again. At step 3 neither has a gradient."""
        plain, present = self._drawn("missing_gradients", self._some(2), 5), ((2, 4, 5), (1, 2, 5))

        def gradients(step: int) -> list[Tensor | None]:
            return [grad if step in steps else None for grad, steps in zip(plain.gradients(step), present, strict=True)]

        yield replace(plain, gradients=gradients)

    def _other_layouts(self) -> Iterator[Scenario]:
        for layout, role in itertools.product(self._layouts[1:], ("param", "grad")):
            candidates = self._small if self._check.case.params else _LAYOUT_SHAPES
            if (shape := next((shape for shape in candidates if layout_of(layout, shape)), None)) is None:
                continue
            plain = self._drawn("layouts", [shape], 2)
            usual = plain.parameters[0]
            parameter = replace(usual, layout=layout) if role == "param" else replace(usual, grad_layout=layout)
            where = replace(plain.where, layout=layout, input=role)
            yield replace(plain, where=where, parameters=(parameter,), refusable=True)


# To add a scenario, add its entry here.
SCENARIOS: dict[str, Callable[[Scenarios], Iterator[Scenario]]] = {
    "no_decay": Scenarios._no_decay,
    "spike": Scenarios._gradient_spike,
    "zeros": Scenarios._zeros,
    "missing_gradients": Scenarios._missing_gradients,
    "groups": Scenarios._two_groups,
    "mixed_dtypes": Scenarios._mixed_dtypes,
    "lr_change": Scenarios._lr_change,
    "ranks": Scenarios._ranks,
    "closure": Scenarios._closure,
    "layouts": Scenarios._other_layouts,
    RESUME: Scenarios._resume,
    RESUME_LR_CHANGE: Scenarios._resume_lr_change,
}


def example_scenario(check: CaseCheck, index: int, dtype: torch.dtype) -> Scenario:
    """One parameter, and the same gradient at every step."""
    case, example = check.case, check.case.examples[index]
    names = next(grid.points(case, ())).names
    literals = (example_input(case, key, example.inputs[key]).data for key in ("param", "grad"))
    param, grad = (draw.literal(data, None, dtype) for data in literals)
    gradients = [grad.expand(param.shape).contiguous()]
    where = Where(example=index + 1, amplified=False)
    return Scenario(where, names, (Parameter(param),), lambda step: gradients, example.steps, False, args=example.args)
