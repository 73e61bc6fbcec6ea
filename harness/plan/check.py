"""What identifies a check and each of its outputs, and the terms on which they are judged."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Any

from ..errors import Problem
from ..spec import vocabulary
from ..spec.case import Case, Settings, locate, subject_key
from ..spec.parts import EVERY_DTYPE, Intermediates, Output, Tolerance, Variant
from ..spec.vocabulary import Comparison

_NO_OVERRIDES = Variant()
_DERIVED = Tolerance()
_PLAIN_OUTPUT = Output()


class Role(Enum):
    OUTPUT = auto()  # what an op returns, or an input that it may overwrite
    GRADIENT = auto()  # of an input, or of a module's parameter
    INPUT = auto()  # what the subject was given, and should have left alone
    PARAMETER = auto()  # of an optimizer
    STATE = auto()  # of an optimizer


# How gradients are shown, and what a case writes to mean all of them.
GRADIENTS = "grad"
_PREFIXES = {Role.GRADIENT: f"{GRADIENTS}.", Role.STATE: "state."}


@dataclass(frozen=True)
class OutputKey:
    """Which tensor a verdict is about. What a tensor is called never says what it is."""

    role: Role
    path: str  # such as `out.0`, or `x` for the gradient of x
    # For a gradient: the op has an output called `grad`, so a case that writes `grad` means that one.
    has_namesake: bool = field(default=False, compare=False)

    def __hash__(self) -> int:
        """A check looks its keys up hundreds of times, and an enum is slow to hash."""
        return hash(self.path)

    def __str__(self) -> str:
        """As results, recordings and case files have it."""
        return _PREFIXES.get(self.role, "") + self.path

    @property
    def is_gradient(self) -> bool:
        return self.role is Role.GRADIENT

    def is_named_by(self, scope: str) -> bool:
        """Whether a case that writes `scope` means this tensor."""
        return is_within(str(self), scope) and not (self.has_namesake and scope == GRADIENTS)


@lru_cache(maxsize=1024)
def output_key(name: str) -> OutputKey:
    return OutputKey(Role.OUTPUT, name)


def gradient_key(name: str, outputs: Iterable[OutputKey] = ()) -> OutputKey:
    """Of the input `name`, beside these outputs."""
    return OutputKey(Role.GRADIENT, name, any(is_within(key.path, GRADIENTS) for key in outputs))


def is_within(name: str, scope: str) -> bool:
    """Whether a dotted name is `scope` or a part of it, as `x.0` is of `x`."""
    return name == scope or name.startswith(f"{scope}.")


def result_names(settings: Settings) -> list[str]:
    """The names that `outputs` gives to what an op returns, in order. Its other entries only hold settings."""
    names = []
    for name, entry in settings.outputs.items():
        is_for_gradients = name == GRADIENTS and bool(entry.model_fields_set)
        if "." not in name and name not in settings.mutates and not is_for_gradients:
            names.append(name)
    return names


@dataclass(frozen=True)
class Check:
    """One subject in one dtype, on one device, under one comparison."""

    settings: Settings
    dtype: str
    device: str
    backend: str
    comparison: Comparison = Comparison.PRECISION
    seed: int = 0
    variant: str | None = None

    @property
    def id(self) -> str:
        backend = None if self.backend == "eager" else self.backend
        parts = [self.variant, backend, self.dtype, vocabulary.device_type(self.device)]
        suffix = "-vs-cpu" if self.compares_devices else ""
        return f"{self.settings.name}[{'-'.join(filter(None, parts))}{suffix}]"

    @property
    def labels(self) -> dict[str, Any]:
        """The fields by which a result names its check."""
        own = {name: getattr(self, name) for name in ("id", "variant", "backend", "dtype", "device")}
        return {"case": self.settings.name, "comparison": self.comparison.value, **own}

    @property
    def compares_devices(self) -> bool:
        return self.comparison is Comparison.DEVICE

    @property
    def is_integer(self) -> bool:
        return self.dtype in vocabulary.INTEGER_DTYPES

    @property
    def float_dtype(self) -> str:
        """That in which the subject computes with floats."""
        return "fp32" if self.is_integer else self.dtype

    @cached_property
    def traits(self) -> vocabulary.BackendTraits:
        return vocabulary.traits(self.backend)

    @property
    def overrides(self) -> Variant:
        return _NO_OVERRIDES

    @property
    def is_optimizer(self) -> bool:
        return False

    @property
    def requires(self) -> tuple[str, ...]:
        return (*self.settings.requires, *self.overrides.requires)

    @cached_property
    def intermediates(self) -> Intermediates:
        stated = self.overrides.intermediates or self.settings.intermediates
        if not self.traits.mixes_precision:
            return stated
        # To round between ops is what autocast is for, and every gradient passes through the 16-bit dtype.
        return Intermediates(forward=stated.forward if "forward" in stated.model_fields_set else "low", backward="low")

    @property
    def tf32(self) -> bool:
        return "tf32" in (self.intermediates.forward, self.intermediates.backward)

    @property
    def stochastic(self) -> bool:
        return (self.overrides.rounding or self.settings.rounding) == "stochastic"

    def promise(self, key: OutputKey) -> str:
        """A gradient cannot be more exact than the forward values that it reads."""
        promises = self.intermediates
        if not key.is_gradient:
            return promises.forward
        return max(promises.forward, promises.backward, key=vocabulary.PROMISES.index)

    def shortcuts(self, *, backward: bool = False) -> dict[str, bool]:
        """Which of a GPU's shortcuts the promise admits."""
        forward = self.intermediates.forward
        return {"tf32": self.tf32 if backward else forward == "tf32", "low": forward == "low"}

    def output(self, key: OutputKey) -> Output:
        """The narrowest entry in `outputs` that covers it."""
        scopes = [scope for scope in self.settings.outputs if key.is_named_by(scope)]
        return self.settings.outputs[max(scopes, key=len)] if scopes else _PLAIN_OUTPUT

    def tolerance(self, key: OutputKey) -> Tolerance:
        for tolerances in (self.output(key).tolerance, self.overrides.tolerance or {}, self.settings.tolerance):
            if found := tolerances.get(self.dtype) or tolerances.get(EVERY_DTYPE):
                return found
        return _DERIVED

    def sample_seed(self, *coordinates: object) -> list[int]:
        """A seed from the case's name, the run's seed and `coordinates`; variant, dtype and device play no part."""
        text = json.dumps([self.settings.name, self.seed, coordinates], sort_keys=True, default=_without_address)
        digest = hashlib.sha256(text.encode()).digest()
        return [int.from_bytes(digest[start : start + 4], "little") for start in range(0, 16, 4)]

    def locate(self, problem: Problem) -> Problem:
        """A mistake in the settings, with where the user wrote them."""
        return problem.under(self.settings.name)


@dataclass(frozen=True)
class CaseCheck(Check):
    """A check whose subject, reference and samples a case names. It is one pytest item."""

    settings: Case
    depth: str = "standard"

    @property
    def case(self) -> Case:
        return self.settings

    @property
    def labels(self) -> dict[str, Any]:
        code = {"subject": self.subject, "reference": self.reference}
        return super().labels | {role: name for role, name in code.items() if isinstance(name, str)}

    @property
    def family(self) -> tuple[str, str]:
        """Checks of one family have the same samples, and mostly the same reference."""
        return self.case.name, self.dtype

    @property
    def overrides(self) -> Variant:
        return _NO_OVERRIDES if self.variant is None else self.case.variants[self.variant]

    @property
    def stated_backend(self) -> str:
        """The one that it has unless the run asks for another."""
        return self.overrides.backend or self.case.backend

    @property
    def kind(self) -> str:
        """`op`, `module` or `optimizer`."""
        return subject_key(self.case) or "op"

    @property
    def is_optimizer(self) -> bool:
        return self.kind == "optimizer"

    @property
    def subject(self) -> Any:
        own = getattr(self.overrides, self.kind)
        return getattr(self.case, self.kind) if own is None else own

    @property
    def reference(self) -> Any:
        """The case's reference; else the case's own subject, so that all its variants meet the same one."""
        if self.case.reference is not None:
            return self.case.reference.rule
        shared = getattr(self.case, self.kind)
        return self.subject if shared is None else shared

    @property
    def reference_backend(self) -> str:
        """References are torch code, except for another framework's subject that is its own."""
        backend = self.backend if self.reference == self.subject else self.case.backend
        return backend if self.case.reference is None and vocabulary.traits(backend).framework else "eager"

    def locate(self, problem: Problem) -> Problem:
        return locate(self.case, problem)


def _without_address(value: object) -> str:
    return getattr(value, "__qualname__", None) or repr(value).partition(" at 0x")[0]
