"""How an op's subject and reference are called with a sample's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...inputs.sample import Sample
from ...numerics.formats import torch_dtype
from ...oracle import private
from ...plan.check import Check, gradient_key, result_names
from ...spec import resolve
from ...subjects.backends.base import Backend
from ...subjects.op_run import named_outputs
from ...subjects.rewinding import advanced, reseeded, seed_arguments
from .encodings import Encodings
from .extras import Extras
from .pairing import Paired, paired
from .subclasses import Encoded, QuantisedActivations, dressed


class Caller(ABC):
    """A subject or a reference, as a function from named tensors to named outputs."""

    def __init__(
        self, check: Check, target: Any, *, is_reference: bool, is_formula: bool, encodings: Encodings
    ) -> None:
        """A formula is a reference that is not the subject's own code."""
        self._target, self._dtype = target, torch_dtype(check.dtype)
        self._float_dtype = torch.float64 if is_reference else torch_dtype(check.float_dtype)
        self._is_reference, self.encodings = is_reference, encodings
        self.names = result_names(check.settings)
        # In the op itself, or in one of torch's, a `dtype` parameter has quite another meaning.
        is_torchs = str(getattr(target, "__module__", "")).partition(".")[0] == "torch"
        self._takes_dtype = is_formula and not is_torchs and "dtype" in resolve.parameters(target)
        self._is_formula = is_formula
        # A user's function says itself what a kernel may quantise.
        self._marks_activations = is_reference and (not is_formula or is_torchs or isinstance(target, torch.nn.Module))
        self._encoded = Encoded(is_reference=is_reference)
        self._paired: Paired | None = None

    @property
    def is_module(self) -> bool:
        return isinstance(self._target, torch.nn.Module)

    @property
    def target(self) -> Any:
        """The function, the module, or what builds the module."""
        return self._target

    @cached_property
    def _positional_names(self) -> list[str]:
        return [one.name for one in resolve.positional(self._target)]

    @cached_property
    def _has_parameters(self) -> bool:
        return bool(resolve.parameters(self._target))

    def module(self, names: Mapping[str, Any]) -> torch.nn.Module | None:
        return self._target if isinstance(self._target, torch.nn.Module) else None

    @abstractmethod
    def arguments(self, sample: Sample, inputs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """With `inputs` in their places."""

    def __call__(
        self, sample: Sample, tensors: Mapping[str, Tensor], backend: Backend, module_of: Sample | None = None
    ) -> dict[str, Tensor]:
        """The module that was built for another sample may serve this one."""
        signature = sample.signature
        tensors = dressed(tensors, sample.subclasses, keep_class=not self._is_formula)
        encode = self.encodings.for_reference if self._is_reference else self.encodings.for_subject
        args, kwargs = self.arguments(sample, encode(signature.inputs(tensors)))
        if self._takes_dtype and "dtype" not in self._positional_names[: len(args)]:
            kwargs.setdefault("dtype", self._dtype)
        state = {name: tensors[name] for name in signature.state}
        if sample.chance is not None and (number := sample.chance.reseed):
            args, kwargs = reseeded(self._code(sample), args, kwargs, number)
            state = advanced(state, number)
        if sample.encoded:
            state |= sample.encoded_state
            args, kwargs, state = self._encoded.replaced([args, kwargs, state], beside=tensors)
        with QuantisedActivations() if sample.encoded and self._marks_activations else nullcontext():
            if (module := self.module((module_of or sample).names)) is not None:
                call = (module, self._state_for(module, sample, state, tensors), tuple(args), kwargs)
                returned = backend.call(torch.func.functional_call, call, {})
            else:
                returned = backend.call(self._target, args, {**self._state_arguments(sample, state), **kwargs})
        taken = {*signature.mutable, *(str(gradient_key(name)) for name in tensors)}
        if self._is_reference:
            results = named_outputs(returned, self.names, taken, self._float_dtype, may_be_fewer=True)
            return self.encodings.of_reference(results)
        returned = self.encodings.regrouped(returned)
        return self.encodings.of_subject(named_outputs(returned, self.names, taken, self._float_dtype))

    def _state_for(
        self, module: torch.nn.Module, sample: Sample, state: Mapping[str, Tensor], tensors: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """A reference module gets the subject's parameters, and only the buffers that it also has.

        Its other buffers are copied to the device of the sample's `tensors`.
        """
        found = {name: state[other] for name, other in self.paired(module, sample).names.items()}
        device = next((tensor.device for tensor in tensors.values()), None)
        for name, buffer in module.named_buffers():
            if name not in found:
                found[name] = buffer.to(device, copy=True)
        return found

    def paired(self, module: torch.nn.Module, sample: Sample) -> Paired:
        if self._paired is None or self._paired.module is not module:
            originals = {name: sample.tensors[name] for name in sample.signature.state}
            with private.outside_modes():
                self._paired = Paired(module, paired(module, {**originals, **sample.encoded_state}))
        return self._paired

    def holders(self, sample: Sample) -> list[Any]:
        """The code and its arguments."""
        return [self._code(sample), *self.arguments(sample, sample.signature.inputs(sample.tensors))]

    def _code(self, sample: Sample) -> Any:
        module = self.module(sample.names)
        return self._target if module is None else module

    def dtype_argument(self, sample: Sample) -> torch.dtype | None:
        """The dtype that the call asks its result to have. torch's own ops have no signature, and take no other."""
        args, keywords = self.arguments(sample, dict.fromkeys(sample.signature.slots))
        named = dict(zip(self._positional_names, args, strict=False)) | keywords
        candidates = [named.get(name) for name in ("out_dtype", "output_dtype", "dtype")]
        if not self._has_parameters:
            candidates += args
        return next((value for value in candidates if isinstance(value, torch.dtype)), None)

    def seeds(self, sample: Sample) -> dict[int | str, Any]:
        args, kwargs = self.arguments(sample, sample.signature.inputs(sample.tensors))
        return seed_arguments(self._code(sample), args, kwargs)

    def _state_arguments(self, sample: Sample, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """A module's reference function gets, by keyword, the parameters that it asks for."""
        if not state:
            return {}
        takes_any = not resolve.parameters(self._target)
        offered = {name.replace(".", "_"): tensor for name, tensor in state.items()}
        return {name: tensor for name, tensor in offered.items() if takes_any or resolve.takes(self._target, name)}


def is_module_class(target: Any) -> bool:
    return isinstance(target, type) and issubclass(target, torch.nn.Module)


@dataclass(frozen=True)
class Op:
    """A subject and its reference. Each is loaded when it is needed, since a recorded subject's code may be missing."""

    subject: Callable[[], Caller]
    reference: Callable[[], Caller]
    reference_backend: str
    has_reference: bool  # the user has given one
    is_own_reference: bool  # the two are the same code
    fixed_dtypes: Collection[str] = ()  # the inputs whose dtype does not follow the tested one
    may_return_more: bool = True  # the subject, than its reference
    has_chosen_gradients: bool = False  # the user has named the inputs that get one
    extras: Extras = field(default_factory=Extras)

    def in_tested_dtype(self, sample: Sample, dtype: torch.dtype) -> list[str]:
        """The tensors that have that dtype because it is the tested one."""
        fixed = {key for name in self.fixed_dtypes for key in sample.signature.tensors_of(name)}
        return [name for name, values in sample.tensors.items() if values.dtype == dtype and name not in fixed]
