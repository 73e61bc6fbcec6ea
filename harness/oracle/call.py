"""One op that the reference has just run, as an error rule sees it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from .private import Op
from .roundoff import Roundoff
from .shadow import Shadow

# The error of each output in turn. None, or a missing entry, is exact.
Errors = list[Tensor | None]
# The parameters that say where values go, and do not hold values.
ADDRESSES = frozenset({"index", "indices", "mask", "condition", "repeats", "random_samples"})


def tensors_in(values: Any) -> list[Tensor]:
    """Of an op's arguments. With `numerics.trees` for this and the next, a small reference takes 40% longer."""
    if isinstance(values, Tensor):
        return [values]
    found: list[Tensor] = []
    if isinstance(values, (list, tuple)):
        for value in values:
            if isinstance(value, Tensor):
                found.append(value)
            elif isinstance(value, (list, tuple)):
                found += tensors_in(value)
    return found


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    return [map_tensors(change, item) for item in value] if type(value) in (list, tuple) else value


@dataclass
class Call:
    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor]
    shadow: Shadow
    roundoff: Roundoff
    scalar_slack: float = 0.0  # relative error that Python numbers may have picked up through `.item()`
    backward: bool = False
    within: str = ""  # the op whose decomposition this one is a part of

    @property
    def out(self) -> Tensor:
        return self.outputs[0]

    @cached_property
    def named(self) -> dict[str, Any]:
        return self.op.bind(self.args, self.kwargs)

    @cached_property
    def data(self) -> list[Tensor]:
        """The tensors that hold values."""
        return tensors_in([value for name, value in self.named.items() if name not in ADDRESSES])

    @cached_property
    def addresses(self) -> list[Tensor]:
        return tensors_in([value for name, value in self.named.items() if name in ADDRESSES])

    def exact(self, tensors: Iterable[Tensor]) -> bool:
        return all(self.shadow.get(tensor) is None for tensor in tensors)

    def rerun(self, change: Callable[[Tensor], Tensor] | None = None, /, **replace: Any) -> list[Tensor]:
        """The op's outputs with `change` applied to each tensor that holds values, and other arguments replaced."""

        def argument(name: str, value: Any) -> Any:
            if name in replace:
                return replace[name]
            return value if change is None or name in ADDRESSES else map_tensors(change, value)

        args = [argument(name, value) for name, value in zip(self.op.parameters, self.args, strict=False)]
        return tensors_in(self.op.run(*args, **{name: argument(name, value) for name, value in self.kwargs.items()}))
