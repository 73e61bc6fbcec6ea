"""One of OpInfo's samples as a call of its op, and as the samples of a check."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from ...inputs.given import given_samples
from ...inputs.nesting import named_tensors
from ...inputs.sample import Given, Sample
from ...numerics.formats import dtype_name
from ...plan.check import Check
from ...spec.case import Settings
from ...subjects.backends.base import Backend
from ..op.calling import Caller
from ..op.encodings import Encodings
from .private import OpInfo, SampleInput

# A sample's place among those that the database has for its op, from 0.
INDEX = "sample"
# torch promises no order of their eigenvalues, and the samples do not say so.
_UNORDERED = ("linalg.eig", "linalg.eigvals")
_SLANT = 0.618


@dataclass(frozen=True)
class OpInfoCall:
    index: int
    given: SampleInput
    # A survey finds the rest.
    mutates: tuple[str, ...] = ()  # the arguments that the op writes to
    on_cpu: tuple[str, ...] = ()  # those that are no inputs, and stay where they are, as the places of a split do
    is_random: bool = False
    results: int = 0  # their elements

    @cached_property
    def positional(self) -> dict[str, Any]:
        return {"input": self.given.input} | {f"arg{position}": arg for position, arg in enumerate(self.given.args)}

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return {**self.positional, **self.given.kwargs}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, value in self.arguments.items():
            found |= named_tensors(name, value)
        return found

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    @property
    def described(self) -> str:
        """Such as `(bf16[5, 5], 0, keepdim=True)`."""
        words = [_shown(value) for value in self.positional.values()]
        words += [f"{name}={_shown(value)}" for name, value in self.given.kwargs.items()]
        return f"({', '.join(words)})"

    def bound(self, inputs: Mapping[str, Any], device: str) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of `invoker`, with `inputs` in their places."""
        args = [inputs.get(name, value) for name, value in self.positional.items()]
        kwargs = {name: inputs.get(name, value) for name, value in self.given.kwargs.items()}
        if "device" in kwargs:
            kwargs["device"] = device
        return [self.given.output_process_fn_grad, *args], kwargs

    def samples(self, settings: Settings, device: str) -> Iterator[Sample]:
        inputs = {}
        for name, value in self.arguments.items():
            if name in self.on_cpu:
                continue
            if isinstance(value, Tensor):
                inputs[name] = Given(value)
            elif inside := named_tensors(name, value):
                inputs[name] = Given(list(inside.values()), container=value)
        differentiable = [name for name, tensor in self.tensors.items() if tensor.requires_grad]
        settings, names = settings.model_copy(update={"mutates": self.mutates}), {INDEX: self.index}
        for sample in given_samples(settings, inputs, None, device, differentiable, None):
            where, identity = replace(sample.where, sizes=names), (self.index, *sample.identity)
            yield replace(sample, where=where, names=names, identity=identity)


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return f"[{', '.join(map(_shown, value))}]" if isinstance(value, list | tuple) else repr(value)


def invoker(op: OpInfo) -> Callable[..., Any]:
    def invoke(well_defined: Callable[[Any], Any], /, *args: Any, **kwargs: Any) -> Any:
        """A sample may say what is well defined in its result: of an eigenvector, that is only the magnitudes."""
        result = op(*args, **kwargs)
        return well_defined(_in_order(result) if op.name in _UNORDERED else result)

    return invoke


def _in_order(result: Tensor | tuple[Tensor, Tensor]) -> Tensor | tuple[Tensor, Tensor]:
    """Eigenvalues, perhaps with their vectors. They are sorted along a slant, so that no conjugate pair ties."""
    values = result if isinstance(result, Tensor) else result[0]
    order = (values.real + _SLANT * values.imag).detach().argsort(-1)
    if isinstance(result, Tensor):
        return values.gather(-1, order)
    vectors = result[1]
    return values.gather(-1, order), vectors.gather(-1, order.unsqueeze(-2).expand(vectors.shape))


class OpInfoCaller(Caller):
    def __init__(self, check: Check, op: OpInfo, calls: list[OpInfoCall], *, is_reference: bool) -> None:
        encodings = Encodings(check, {}, ())
        super().__init__(check, invoker(op), is_reference=is_reference, is_formula=False, encodings=encodings)
        self._calls = {call.index: call for call in calls}

    def __call__(
        self, sample: Sample, tensors: Mapping[str, Tensor], backend: Backend, module_of: Sample | None = None
    ) -> dict[str, Tensor]:
        return super().__call__(replace(sample, args={"device": backend.device}), tensors, backend, module_of)

    def arguments(self, sample: Sample, inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return self._calls[sample.names[INDEX]].bound(inputs, sample.args.get("device", "cpu"))
