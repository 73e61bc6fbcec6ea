"""Which tensor a verdict is about. What a tensor is called never says what it is."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from ..spec.settings import Settings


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
    role: Role
    path: str  # such as `out.0`, or `x` for the gradient of x
    # For a gradient: the op has an output called `grad`, so a case that writes `grad` means that one.
    has_namesake: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        """As results, recordings and case files have it."""
        return _PREFIXES.get(self.role, "") + self.path

    @property
    def is_gradient(self) -> bool:
        return self.role is Role.GRADIENT

    def is_named_by(self, scope: str) -> bool:
        """Whether a case that writes `scope` means this tensor."""
        return is_within(str(self), scope) and not (self.has_namesake and scope == GRADIENTS)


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
