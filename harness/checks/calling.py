"""How a case's subject and reference are called with a sample's tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import resolve
from ..backends.outputs import named_outputs
from ..backends.ways.eager import Eager
from ..inputs.sample import Sample
from ..oracle.formats import torch_dtype
from ..plan import Check
from ..spec.case import folder
from ..spec.expressions import substitute
from ..spec.fields import listed


@dataclass(frozen=True)
class Verbatim:
    """An argument from Python, which is passed on as it is."""

    value: Any


def arguments(value: Any, names: Mapping[str, Any], inputs: Mapping[str, Any] | None = None) -> Any:
    """Arguments from a case as code wants them: `$name` filled in, and `torch.float32` as a dtype."""
    if isinstance(value, Verbatim):
        return value.value
    if isinstance(value, dict):
        return {key: arguments(item, names, inputs) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(arguments(item, names, inputs) for item in value)
    if inputs is not None and isinstance(value, str) and value in inputs:
        return inputs[value]
    if (filled := substitute(value, names)) is not value:
        return arguments(filled, {})
    if isinstance(value, str) and re.fullmatch(r"torch\.\w+", value):
        constant = getattr(torch, value.removeprefix("torch."), None)
        return constant if isinstance(constant, torch.dtype | torch.memory_format | float) else value
    return value


class Caller:
    """The subject, or with `is_reference` the reference, as a function from named tensors to named outputs."""

    def __init__(self, check: Check, *, is_reference: bool) -> None:
        self._check, self._case = check, check.case
        self._target = resolve.target(check.reference if is_reference else check.subject, folder(check.case))
        self._args = dict(check.case.args if is_reference else {**check.case.args, **check.overrides.args})
        self._is_reference = is_reference
        is_own = check.case.reference is None
        is_class = isinstance(self._target, type) and issubclass(self._target, torch.nn.Module)
        self._builds = check.kind == "module" and (is_class or is_own or not is_reference)
        if is_class and not self._builds:
            raise TypeError(f"{self._target.__name__} is a module class; name it with 'module', not 'op'")
        # In the op itself, or in one of torch's, a `dtype` parameter has quite another meaning.
        is_torchs = str(getattr(self._target, "__module__", "")).partition(".")[0] == "torch"
        is_formula = is_reference and not (self._builds or is_own or is_torchs)
        self._takes_dtype = is_formula and "dtype" in resolve.parameters(self._target)
        self.is_module = self._builds or isinstance(self._target, torch.nn.Module)
        self._built: tuple[Mapping[str, Any], torch.nn.Module] | None = None

    def module(self, names: Mapping[str, Any]) -> torch.nn.Module | None:
        if isinstance(self._target, torch.nn.Module):
            return self._target
        if not self._builds:
            return None
        if self._built is None or self._built[0] != names:
            init = arguments({} if self._case.init is None else self._case.init, names)
            # The same seed gives the subject and its reference the same random buffers.
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                module = self._target(**init) if isinstance(init, dict) else self._target(*listed(init))
            if not isinstance(module, torch.nn.Module):
                raise TypeError(f"module must build a torch.nn.Module, not a {type(module).__name__}")
            self._built = names, module.train(self._case.train)
        return self._built[1]

    def __call__(self, sample: Sample, tensors: Mapping[str, Tensor], backend: Eager) -> dict[str, Tensor]:
        inputs = {
            name: tensors[slot] if isinstance(slot, str) else [tensors[key] for key in slot]
            for name, slot in sample.slots.items()
        }
        order = self._case.call or [name for name in inputs if name not in sample.keywords]
        args = arguments(list(order), sample.names, inputs)
        kwargs = arguments({**self._args, **sample.args}, sample.names)
        kwargs |= {name: inputs[name] for name in inputs if name in sample.keywords}
        if self._takes_dtype:
            kwargs.setdefault("dtype", torch_dtype(self._check.dtype))
        state = {name: tensors[name] for name in sample.state}
        if (module := self.module(sample.names)) is not None:
            self._require_same_state(module, state)
            returned = backend.call(torch.func.functional_call, (module, state, tuple(args), kwargs), {})
        else:
            returned = backend.call(self._target, args, {**self._state_arguments(sample, state), **kwargs})
        declared = [name for name in self._case.outputs if name not in self._case.mutates]
        return named_outputs(
            returned, declared, torch.float64 if self._is_reference else torch_dtype(self._check.dtype)
        )

    def _require_same_state(self, module: torch.nn.Module, state: dict[str, Tensor]) -> None:
        """A reference module gets the subject's parameters by name, and only the buffers that it also has."""
        own = dict(module.named_parameters())
        if missing := [name for name in own if name not in state]:
            raise ValueError(f"its parameters {missing} are not among the subject's: {list(state)}")
        for name in state.keys() - own.keys() - dict(module.named_buffers()).keys():
            del state[name]

    def _state_arguments(self, sample: Sample, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """A module's reference function gets, by keyword, the parameters and `init` arguments that it asks for."""
        if not state and self._check.kind != "module":
            return {}
        init = arguments(self._case.init, sample.names) if isinstance(self._case.init, dict) else {}
        named = resolve.parameters(self._target)
        offered = {name.replace(".", "_"): tensor for name, tensor in state.items()}
        taken = {name: tensor for name, tensor in offered.items() if not named or resolve.takes(self._target, name)}
        return {**{name: value for name, value in init.items() if name in named and name != "bias"}, **taken}
