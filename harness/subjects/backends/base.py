"""What a backend may change about a call, with the plain call and that of another package."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ...numerics.formats import torch_dtype
from ...spec import vocabulary


def plain_step(optimizer: Any) -> Callable[..., Any]:
    """It looks `step` up at each call, since an optimizer may replace its own."""
    return lambda *closure: optimizer.step(*closure)


class Backend(ABC):
    def __init__(self, name: str, dtype: str, device: str) -> None:
        self.name, self.dtype, self.device = name, torch_dtype(dtype), device

    def obstacle(self) -> str | None:
        """Why it cannot run this dtype on this device."""
        return None

    def warm_up(self) -> None:  # noqa: B027
        """Slow first steps that are no fault of the subject, so that they do not count against its timeout."""

    def session(self) -> AbstractContextManager[object]:
        """Surrounds a whole check."""
        return nullcontext()

    def given(self, values: Tensor) -> Tensor:
        """An input in the tested dtype, as the subject gets it."""
        return values

    @abstractmethod
    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """torch tensors go in and come out, and autograd can differentiate them."""

    def stepper(self, optimizer: Any) -> Callable[..., Any]:
        """What is called in place of an optimizer's `step`."""
        return plain_step(optimizer)

    def control(self) -> "Backend":
        """The backend of the fp32 control."""
        return self


class Eager(Backend):
    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return function(*args, **kwargs)


class Plugin(Backend):
    """Its entry point is a function that wraps a subject, as `torch.compile` does."""

    def __init__(self, name: str, dtype: str, device: str) -> None:
        super().__init__(name, dtype, device)
        self._wrap = vocabulary.plugin_backends()[name].load()
        self._wrapped: dict[int, tuple[object, Callable[..., Any]]] = {}

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if id(function) not in self._wrapped:
            self._wrapped[id(function)] = function, self._wrap(function)
        return self._wrapped[id(function)][1](*args, **kwargs)
