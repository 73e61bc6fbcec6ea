"""One set of inputs for an op."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..plan.outputs import OutputKey
from ..spec.layouts import CONTIGUOUS, Layout
from ..spec.settings import Settings
from .where import Where

Value = Tensor | list[Tensor]


@dataclass(frozen=True)
class Signature:
    """What each of a sample's tensors is to the op. The tensors of a list `x` are named `x.0`, `x.1` and so on."""

    slots: Mapping[str, str | list[str]]  # each input's tensors
    keywords: frozenset[str] = frozenset()  # the inputs that are passed by name
    state: tuple[str, ...] = ()  # a module's parameters and buffers
    gradients: tuple[str, ...] = ()
    mutable: tuple[str, ...] = ()  # may be overwritten, and are then checked as outputs
    scratch: tuple[str, ...] = ()  # a module's buffers: may be overwritten, and are not checked

    def tensors_of(self, name: str) -> list[str]:
        slot = self.slots[name]
        return [slot] if isinstance(slot, str) else slot

    def inputs(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Each input: one of `tensors`, or a list of them."""
        found = {}
        for name, slot in self.slots.items():
            found[name] = tensors[slot] if isinstance(slot, str) else [tensors[key] for key in slot]
        return found


@dataclass(frozen=True)
class Upstream:
    """How to make the gradients that flow into the outputs, whose shapes are known only once the op has run."""

    suite: str = "normal"
    literal: Any = None  # an example's values, in place of the suite
    given: Mapping[OutputKey, Tensor] = field(default_factory=dict)  # a saved failure's, in place of drawn ones
    layout: str = CONTIGUOUS


@dataclass(frozen=True)
class Sample:
    """CPU tensors, already rounded."""

    where: Where
    names: Mapping[str, Any]  # what `$name` stands for
    tensors: Mapping[str, Tensor]
    signature: Signature
    layouts: Mapping[str, Layout | None] = field(default_factory=dict)
    upstream: Upstream = field(default_factory=Upstream)
    args: Mapping[str, Any] = field(default_factory=dict)  # an example's own arguments
    special: bool = False  # it has extreme or non-finite values, so only its forward is judged
    identity: tuple[Any, ...] = ()  # equal for samples that differ only in how their values lie in memory
    repeats_forward: bool = False  # it differs from the sample before it only in its upstream gradients

    def forward_only(self) -> "Sample":
        return replace(self, signature=replace(self.signature, gradients=()))


class Given(NamedTuple):
    """One input's values, and how the op takes them."""

    value: Value
    keyword: bool = False
    grad: bool | None = None  # None if the user has not said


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
            own = {f"{name}.{position}": tensor for position, tensor in enumerate(given.value)}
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
    parameters = {} if module is None else dict(module.named_parameters())
    buffers = {} if module is None else dict(module.named_buffers())
    for name, tensor in (parameters | buffers).items():
        if name in tensors:
            raise ValueError(f"the module has its own {name!r}; give the input another name")
        tensors[name] = state(name, tensor, name in parameters)
    gradients += [name for name, parameter in parameters.items() if parameter.requires_grad]
    signature = Signature(
        slots,
        keywords=frozenset(name for name, given in inputs.items() if given.keyword),
        state=(*parameters, *buffers),
        gradients=tuple(key for key in gradients if settings.backward and tensors[key].is_floating_point()),
        mutable=tuple(key for name in settings.mutates for key in keys[name]),
        scratch=tuple(buffers),
    )
    return Sample(where, names, tensors, signature)
