"""One set of inputs for an op, and where it lies among a check's samples."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..numerics.formats import has_fractions
from ..numerics.subclasses import is_encoded
from ..plan.check import OutputKey
from ..results.records import plain
from ..spec.case import Settings
from ..spec.layouts import CONTIGUOUS, LAYOUTS, Layout, layout_of
from .nesting import named_tensors, with_tensors
from .rows import Rows

UPSTREAM = "upstream"
GIVEN = "given"
# In place of an output's name: the first that takes an upstream gradient.
FIRST_OUTPUT = ""
MAIN_SCENARIO = "main"

Value = Tensor | list[Tensor]


@dataclass(frozen=True)
class ParameterPlace:
    """One parameter of an optimizer."""

    position: int
    shape: tuple[int, ...]
    other_dtype: str | None = None  # in a mixed group, if it is not the tested one


@dataclass(frozen=True)
class Where:
    """What is None does not apply to the sample."""

    sizes: Mapping[str, Any] | None = None
    values: str | None = None  # a suite, or `GIVEN`
    part: int | None = None  # which of a special suite's samples
    edge: str | None = None  # an input that holds a structure, and its edge case
    layout: str | None = None
    input: str | None = None  # the one that has that layout
    upstream: str | None = None  # the suite of the upstream gradients, where that is all that varies
    within: float | None = None  # its large inputs were scaled down to this size, so that fp16 does not overflow
    alone: str | None = None  # only this input kept its large values, for the same reason
    example: int | None = None  # from 1
    scenario: str | None = None
    amplified: bool | None = None
    step: int | None = None
    parameter: ParameterPlace | None = None

    free: tuple[str, ...] = ()  # which of the sizes the harness chose
    focus: str | None = None  # the free size that is being varied, while the others stay short
    typical: bool = False  # values near 1, such as a hand-written test would use
    ordinary: bool = False  # typical, and no free size is very short

    @cached_property
    def coordinates(self) -> dict[str, Any]:
        """As results, recordings and saved failures store it."""
        stored = {name: getattr(self, name) for name in _COORDINATES if getattr(self, name) is not None}
        if (parameter := self.parameter) is not None:
            shape = parameter.shape
            stored |= {"shape": shape, "numel": math.prod(shape), "rank": len(shape), "parameter": parameter.position}
            if parameter.other_dtype is not None:
                stored["dtype"] = parameter.other_dtype
        return dict(plain(stored))

    @classmethod
    def from_coordinates(cls, coordinates: Mapping[str, Any]) -> "Where":
        """Of the whole sample, and not of one of its parameters."""
        return cls(**{name: coordinates[name] for name in _COORDINATES if name in coordinates})

    def size(self, name: str) -> Any:
        """As it is stored. None if this sample has no such name."""
        return self.coordinates.get("sizes", {}).get(name)

    @property
    def is_rescaled(self) -> bool:
        """Whether it was made from a sample that overflowed."""
        return self.within is not None or self.alone is not None

    @property
    def is_contiguous(self) -> bool:
        return self.layout in (None, CONTIGUOUS)

    @property
    def other_dtype(self) -> str | None:
        """Such a parameter can fail, and stays out of the figures."""
        return None if self.parameter is None else self.parameter.other_dtype


_COORDINATES = (
    "example",
    "sizes",
    "scenario",
    "values",
    "part",
    "edge",
    "layout",
    "amplified",
    "input",
    "upstream",
    "within",
    "alone",
    "step",
)


def upstream_name(inputs: Collection[str]) -> str:
    """What messages and `known` entries call the gradients that flow into an op's outputs."""
    return f"{UPSTREAM} gradient" if UPSTREAM in inputs else UPSTREAM


@dataclass(frozen=True)
class Signature:
    """What each of a sample's tensors is to the op. The tensors of a list `x` are named `x.0`, `x.1` and so on."""

    slots: Mapping[str, str | list[str]]  # each input's tensors
    keywords: frozenset[str] = frozenset()  # the inputs that are passed by name
    state: tuple[str, ...] = ()  # a module's parameters and buffers
    gradients: tuple[str, ...] = ()
    unjudged: tuple[str, ...] = ()  # the subject is told that these need gradients too, which another call judges
    mutable: tuple[str, ...] = ()  # may be overwritten, and are then checked as outputs
    scratch: tuple[str, ...] = ()  # may be overwritten, and are not checked. A module's buffers are among them
    scratch_upstream: bool = False  # the backward may overwrite the upstream gradients
    containers: Mapping[str, Any] = field(default_factory=dict, compare=False)  # for inputs that are no plain list

    @property
    def writable(self) -> tuple[str, ...]:
        return (*self.mutable, *self.scratch)

    @property
    def with_unjudged(self) -> tuple[str, ...]:
        """All that need a gradient, as far as the subject knows."""
        return (*self.gradients, *self.unjudged)

    def tensors_of(self, name: str) -> list[str]:
        slot = self.slots[name]
        return [slot] if isinstance(slot, str) else slot

    def inputs(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Each input: one of `tensors`, or a list or another container of them."""
        found = {}
        for name, slot in self.slots.items():
            found[name] = tensors[slot] if isinstance(slot, str) else [tensors[key] for key in slot]
            if name in self.containers:
                found[name] = with_tensors(self.containers[name], found[name])
        return found


@dataclass(frozen=True)
class Upstream:
    """How to make the gradients that flow into the outputs, whose shapes are known only once the op has run."""

    suite: str = "normal"
    literal: Any = None  # an example's values, in place of the suite
    given: Mapping[OutputKey, Tensor] = field(default_factory=dict)  # a saved failure's, in place of drawn ones
    layout: str = CONTIGUOUS
    is_tabulated: bool = False  # drawn in a quicker way, since no recording or saved failure depends on the values
    own: Mapping[str, Tensor] | None = None  # a caller's, by output, in place of the suite
    own_layouts: Mapping[str, Layout | None] = field(default_factory=dict)

    def layout_for(self, output: str, shape: Sequence[int]) -> Layout | None:
        if self.own is None:
            return layout_of(self.layout, shape)
        name = output if output in self.own else FIRST_OUTPUT
        # A probe may have cut the sample.
        return self.own_layouts.get(name) if name in self.own and self.own[name].shape == shape else None


@dataclass(frozen=True)
class Chance:
    """What decides the random numbers of an op that draws masks."""

    seed: int | None = None  # for the generators that the subject may use. With None they go on from where they are
    reseed: int = 0  # unless it is 0, the subject's seed arguments get other values
    high: tuple[Tensor, ...] = ()  # what the reference gets in place of each of its draws
    unscaled: tuple[float, ...] = ()  # the reference leaves out its division by these
    replays: bool = False  # whether another run of the subject draws the same

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(mask.numpy().tobytes() for mask in self.high)).hexdigest()


@dataclass(frozen=True)
class Sample:
    """Its tensors are already rounded. They are drawn on the CPU, and judged on the reference's device."""

    where: Where
    names: Mapping[str, Any]  # what `$name` stands for
    tensors: Mapping[str, Tensor]
    signature: Signature
    layouts: Mapping[str, Layout | None] = field(default_factory=dict)
    upstream: Upstream = field(default_factory=Upstream)
    args: Mapping[str, Any] = field(default_factory=dict)  # an example's own arguments
    special: bool = False  # it has extreme or non-finite values, so only its forward is judged
    identity: tuple[Any, ...] = ()  # equal for samples that differ only in how their values lie in memory
    scalable: tuple[str, ...] = ()  # the tensors whose size the harness chose, and so may reduce
    shares_forward: bool = False  # the sample after it differs from it only in its upstream gradients
    repeats_forward: bool = False  # it differs from the sample before it only in its upstream gradients
    rows: Rows | None = None  # if it is a part of a sample that is too large for the reference
    cut_inputs: Collection[str] = ()  # if it is a smaller call in place of such a sample, for the subject too
    is_size_cleared: bool = False  # if it is a smaller call, the subject is known to err alike at full size
    affords_ensemble: bool = True  # whether the emulated kernels would fit in memory too
    chance: Chance | None = None
    # Constants that are not among its tensors, since their memory does not simply hold their values.
    encoded_state: Mapping[str, Tensor] = field(default_factory=dict)  # a module's
    encoded_inputs: Mapping[str, Tensor] = field(default_factory=dict)  # they stay where they are among the arguments
    subclasses: Mapping[str, Tensor] = field(default_factory=dict)  # the caller's own, for some of its tensors
    kept_on_cpu: Collection[str] = ()  # the tensors that the subject gets there, whatever its device

    @property
    def encoded(self) -> dict[str, Tensor]:
        return {**self.encoded_inputs, **self.encoded_state}

    @property
    def is_drawn_once(self) -> bool:
        """Whether it has masks that another run of the subject would not draw."""
        return self.chance is not None and not self.chance.replays

    @property
    def repeats_slices(self) -> bool:
        """Whether the harness has expanded one of its tensors, or the upstream gradient."""
        layouts = self.layouts if self.rows is None else self.rows.layouts
        names = [self.upstream.layout, *(layout.name for layout in layouts.values() if layout is not None)]
        return any(LAYOUTS[name].repeats for name in names if name in LAYOUTS)

    def on(self, device: str) -> "Sample":
        moved = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        is_there = all(moved[name] is tensor for name, tensor in self.tensors.items())
        return self if is_there else replace(self, tensors=moved)

    def forward_only(self) -> "Sample":
        return self.with_gradients(())

    def with_gradients(self, names: Iterable[str]) -> "Sample":
        return replace(self, signature=replace(self.signature, gradients=tuple(names), unjudged=()))

    def judging_only(self, names: Collection[str]) -> "Sample":
        """Of its gradients. A kernel may take another path if fewer inputs need one, so the subject is not told."""
        unjudged = tuple(name for name in self.signature.with_unjudged if name not in names)
        return replace(self, signature=replace(self.signature, gradients=tuple(names), unjudged=unjudged))


class Given(NamedTuple):
    """One input's values, and how the op takes them."""

    value: Value
    keyword: bool = False
    grad: bool | None = None  # None if the user has not said
    container: Any = None  # the caller's own argument, if the list holds the tensors inside that


# The values of a module's parameter (True) or buffer (False), from its name and the module's own tensor.
State = Callable[[str, Tensor, bool], Tensor]


def assemble(
    settings: Settings,
    where: Where,
    names: Mapping[str, Any],
    inputs: Mapping[str, Given],
    module: torch.nn.Module | None,
    state: State,
) -> Sample:
    tensors: dict[str, Tensor] = {}
    slots: dict[str, str | list[str]] = {}
    gradients: list[str] = []
    keys: dict[str, list[str]] = {}
    for name, given in inputs.items():
        if isinstance(given.value, list):
            own = named_tensors(name, given.value if given.container is None else given.container)
            slots[name] = list(own)
        else:
            own = {name: given.value}
            slots[name] = name
        tensors |= own
        keys[name] = list(own)
        for key, tensor in own.items():
            # torch cannot even add two fp8 gradients, so those are checked only on request.
            if given.grad or (given.grad is None and tensor.element_size() > 1):
                gradients.append(key)
    encoded = encoded_state(module)
    parameters = {
        name: one for name, one in (module.named_parameters() if module is not None else ()) if name not in encoded
    }
    buffers = {name: one for name, one in (module.named_buffers() if module is not None else ()) if name not in encoded}
    for name, tensor in (parameters | buffers).items():
        if name in tensors:
            raise ValueError(f"the module has its own {name!r}; give the input another name")
        tensors[name] = state(name, tensor, name in parameters)
    gradients += [name for name, parameter in parameters.items() if parameter.requires_grad]
    signature = Signature(
        slots,
        containers={name: given.container for name, given in inputs.items() if given.container is not None},
        keywords=frozenset(name for name, given in inputs.items() if given.keyword),
        state=(*parameters, *buffers),
        gradients=tuple(key for key in gradients if settings.backward and has_fractions(tensors[key])),
        mutable=tuple(key for name in settings.mutates for key in keys[name]),
        scratch=(*(key for name in settings.scratch for key in keys.get(name, ())), *buffers),
        scratch_upstream=upstream_name(inputs) in settings.scratch,
    )
    return Sample(where, names, tensors, signature, encoded_state=encoded)


def encoded_state(module: torch.nn.Module | None) -> dict[str, Tensor]:
    state = [] if module is None else [*module.named_parameters(), *module.named_buffers()]
    return {name: tensor for name, tensor in state if is_encoded(tensor)}
