"""Makes a random subject draw the same numbers again, or other ones, as far as that can be done from outside."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..inputs.sample import Chance
from ..oracle.draws import DrawWatch
from ..spec import resolve
from . import private
from .generators import Restore, states_held_by
from .op_run import Forward
from .settings import seed_global_generators

_SEED_NAME = re.compile(r"seed|philox|(^|_)p?rng(_|$)|(^|_)key$")
# Far from any multiple of a power of two, since a simple hash of seed + index only shifts its mask for a near seed.
_SEED_STEP, _SEED_LIMIT = 0x3C6EF35F, 2**31 - 1


class Rewinder:
    """`watches` says that torch's dispatcher sees the subject's ops, and may."""

    def __init__(self, device: str, *, watches: bool) -> None:
        self._device, self._watches = device, watches
        self._seed: int | None = None
        self._restores: list[Restore] = []
        self.drawn: list[Tensor] = []  # the masks that the latest forward took from torch

    def before_any(self, forward: Forward) -> Forward:
        """For a run that is not rewound. A subject that compiles itself is not watched, or Dynamo would trace that."""

        def plain(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            with private.on_compiled_call(self._stop_watching):
                return forward(tensors)

        return plain if self._watches else forward

    def _stop_watching(self) -> None:
        self._watches = False

    def around(self, forward: Forward, chance: Chance, holders: Sequence[Any]) -> Forward:
        """`holders` are the code and the arguments, among which the subject may keep a generator."""

        def rewound(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            is_new = chance.seed is not None and chance.seed != self._seed
            held = states_held_by(*holders) if is_new else []
            self._rewind(chance.seed)
            watch = DrawWatch()
            with watch if self._watches else nullcontext():
                outputs = forward(tensors)
            if is_new:
                watched = [partial(generator.set_state, state) for generator, state in reversed(watch.generators)]
                self._seed, self._restores = chance.seed, [*watched, *held]
            self.drawn = [draw.high.cpu() for draw in watch.draws if draw.high is not None]
            return outputs

        return rewound

    def _rewind(self, seed: int | None) -> None:
        if seed is None:
            return
        seed_global_generators(seed, self._device)
        if seed == self._seed:
            for restore in self._restores:
                restore()


def seed_arguments(target: Callable[..., Any], args: list[Any], kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
    """The whole numbers that are named as seeds are, by position or by keyword. A default counts too."""
    parameters = resolve.parameters(target.forward if isinstance(target, torch.nn.Module) else target)
    named: dict[int | str, tuple[str, Any]] = {name: (name, value) for name, value in kwargs.items()}
    for position, (name, parameter) in enumerate(parameters.items()):
        if position < len(args) and parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            named[position] = name, args[position]
        else:
            named.setdefault(name, (name, parameter.default))
    return {at: value for at, (name, value) in named.items() if _SEED_NAME.search(name.lower()) and _is_whole(value)}


def _is_whole(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dtype in (torch.int32, torch.int64, torch.uint32, torch.uint64)
    return type(value) is int


def _other_seed(value: Any, number: int) -> Any:
    change = number * _SEED_STEP % _SEED_LIMIT
    return (value.long() ^ change).to(value.dtype) if isinstance(value, Tensor) else value ^ change


def advanced(state: Mapping[str, Tensor], number: int) -> dict[str, Tensor]:
    """A module may count its calls in a buffer, which every run of it gets afresh."""
    counters = [name for name, values in state.items() if _is_whole(values) and values.numel() <= 2]
    return {**state, **{name: _other_seed(state[name], number) for name in counters}}


def reseeded(
    target: Callable[..., Any], args: list[Any], kwargs: Mapping[str, Any], number: int
) -> tuple[list[Any], dict[str, Any]]:
    """With other seeds for each `number`."""
    args, kwargs = list(args), dict(kwargs)
    for at, value in seed_arguments(target, args, kwargs).items():
        other = _other_seed(value, number)
        if isinstance(at, int):
            args[at] = other
        else:
            kwargs[at] = other
    return args, kwargs
