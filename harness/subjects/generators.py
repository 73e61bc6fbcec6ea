"""The random generators that a subject's code holds, in its globals, its closures or its modules' attributes."""

import functools
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_DEPTH, _MOST_ITEMS = 5, 256
_LIBRARIES = ("torch", "numpy", "builtins", "harness", "triton")

Restore = Callable[[], object]


def states_held_by(*holders: Any) -> list[Restore]:
    """For each generator, a function that puts it back into its present state."""
    found, seen, level = [], set(), list(holders)
    for _ in range(_DEPTH):
        following: list[Any] = []
        for holder in level:
            if id(holder) not in seen:
                seen.add(id(holder))
                if (restore := _state_of(holder)) is not None:
                    found.append(restore)
                else:
                    following += _parts(holder)
        level = following
    return found


def _state_of(value: Any) -> Restore | None:
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    return None


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        if len(value) <= _MOST_ITEMS:
            yield from value.values() if isinstance(value, dict) else value
    elif isinstance(value, torch.nn.Module):
        for module in value.modules():
            yield from (*vars(module).values(), module.forward)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, types.FunctionType):
        if not _is_library(value):
            yield from (*value.__globals__.values(), value.__defaults__, value.__kwdefaults__)
            yield from _closed_over(value)
    elif not isinstance(value, types.ModuleType) and not _is_library(value if isinstance(value, type) else type(value)):
        yield from getattr(value, "__dict__", {}).values()


def _closed_over(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue


def _is_library(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in _LIBRARIES
