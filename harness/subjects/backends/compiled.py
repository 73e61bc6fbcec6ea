"""Inductor. Dynamo falls back to eager in many ways, mostly in silence, so every call must show that it ran a graph."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch

from ...spec.vocabulary import device_type
from .. import private
from .base import Backend, plain_step

_SERIAL = itertools.count()
_FELL_BACK = "torch.compile fell back to eager: it is turned off, or found no operation to compile"


def _subject(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(*args, **kwargs)


class Compiled(Backend):
    def __init__(self, name: str, dtype: str, device: str) -> None:
        super().__init__(name, dtype, device)
        self._graphs_run = 0
        self._has_stepper = False
        # Dynamo reuses a graph only for the same compiler, and each access to a method gives a new object.
        self._compiler = self._inductor
        # Dynamo keeps its graphs, and which sizes have varied, by function. No check may inherit another's.
        name = f"subject_{next(_SERIAL)}"
        fresh = FunctionType(_subject.__code__.replace(co_name=name), globals(), name)
        self._compiled = torch.compile(fresh, backend=self._compiler, fullgraph=True)

    def obstacle(self) -> str | None:
        return "Inductor has no code for lazy tensors" if device_type(self.device) == "lazy" else None

    def warm_up(self) -> None:
        _first_compilation(self.device)

    def session(self) -> AbstractContextManager[object]:
        return private.compiling_in_one_thread()

    def _inductor(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = private.inductor(graph, inputs)

        def counted(*args: Any) -> Any:
            self._graphs_run += 1
            return compiled(*args)

        return counted

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        before = self._graphs_run
        returned = self._compiled(function, args, kwargs)
        if self._graphs_run == before:
            raise RuntimeError(_FELL_BACK)
        return returned

    def stepper(self, optimizer: Any) -> Callable[..., Any]:
        """torch's own optimizers break the graph around their step, so one graph cannot be asked for."""
        if not self._has_stepper:
            # Dynamo keeps an optimizer's graphs with the code of its class, where the last check left its own.
            torch.compiler.reset()
            self._has_stepper = True
        compiled = torch.compile(plain_step(optimizer), backend=self._compiler)

        def step(*closure: Callable[[], Any]) -> Any:
            returned = compiled(*map(torch.compiler.disable, closure))
            if not self._graphs_run:
                raise RuntimeError(_FELL_BACK)
            return returned

        return step


@functools.cache
def _first_compilation(device: str) -> None:
    """Inductor then probes the compiler and builds its headers, which can take a minute."""
    backend = Compiled("compile", "fp32", device)
    with backend.session():
        backend.call(torch.neg, [torch.zeros(64, device=device)], {})
