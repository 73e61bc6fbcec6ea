"""A backend from another package. Its entry point is a function that wraps a subject, as `torch.compile` does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...spec import vocabulary
from .base import Backend


class Plugin(Backend):
    def __init__(self, name: str, dtype: str, device: str) -> None:
        super().__init__(name, dtype, device)
        self._wrap = vocabulary.plugin_backends()[name].load()
        self._wrapped: dict[int, tuple[object, Callable[..., Any]]] = {}

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if id(function) not in self._wrapped:
            self._wrapped[id(function)] = function, self._wrap(function)
        return self._wrapped[id(function)][1](*args, **kwargs)
