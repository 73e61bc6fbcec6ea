"""The random numbers that code takes from torch: which of them make a mask, and how to put a given mask there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import private
from .call import tensors_in
from .marker import ACTIVE
from .private import Op, OpMode
from .tracker import Args, Kwargs

_UNIFORM = ("rand", "rand_like", "uniform_")
_BERNOULLI = ("bernoulli", "bernoulli_")
_DROPOUT = "native_dropout"
_SEEDS = ("randint", "random_")
# Whether the result is true where the first operand is the larger.
_COMPARISONS = {"gt": True, "ge": True, "lt": False, "le": False}


@dataclass
class Draw:
    """Each element is high or low: a one or a zero, or a uniform number above or below what it is compared with."""

    shape: tuple[int, ...]
    chance: float | None = None  # that an element is high. None if the numbers are used in another way
    high: Tensor | None = None  # which were


def _kind(op: Op, args: Args, kwargs: Kwargs) -> str | None:
    """`mask`, `seed` or `noise`; None if it draws nothing."""
    if not op.is_random:
        return None
    named = op.bind(args, kwargs)
    if op.name == _DROPOUT and named["train"] is False:
        return None
    if op.name in _UNIFORM:
        return "mask" if (named.get("from", 0), named.get("to", 1)) == (0, 1) else "noise"
    if op.name in (*_BERNOULLI, _DROPOUT):
        return "mask"
    return "seed" if op.name in _SEEDS else "noise"


def _one_value(value: Any) -> float | None:
    if not isinstance(value, Tensor):
        return float(value)
    with private.unobserved():
        if not value.numel():
            return 0.0
        least, most = value.detach().aminmax()
        return float(least) if least == most else None


class DrawWatch(OpMode):
    """Notes each draw, and each generator with the state that it had before."""

    def __init__(self, *, notes_factors: bool = False) -> None:
        super().__init__()
        self._notes_factors = notes_factors
        self.draws: list[Draw] = []
        self.generators: list[tuple[torch.Generator, Tensor]] = []
        self.factors: list[tuple[int, float]] = []  # each number that it multiplies by, after how many draws
        self._noise: str | None = None
        self._seed: str | None = None
        self._uniform: dict[torch.UntypedStorage, Draw] = {}

    @property
    def other_use(self) -> str | None:
        """An op whose random numbers are no mask. One whole number may seed a generator."""
        is_unused = any(draw.chance is None for draw in self.draws)
        return self._noise or (None if self.generators else self._seed) or ("rand" if is_unused else None)

    def handle(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        kind = _kind(op, args, kwargs)
        if kind is None:
            result = op.run(*args, **kwargs)
            if self._uniform and not op.is_view:
                self._follow(op, args, result)
            if self._notes_factors and op.name.removesuffix("_") in ("mul", "div"):
                self._note_factor(op, args)
            return result
        named = op.bind(args, kwargs)
        with private.unobserved():
            if (generator := named.get("generator")) is not None:
                self.generators.append((generator, generator.get_state()))
        chance = None
        if kind == "mask" and op.name not in _UNIFORM:
            chance = _one_value(named.get("p", args[0]))
        result = op.run(*args, **kwargs)
        out = tensors_in(result)[-1]
        if kind == "seed" and out.numel() == 1:
            self._seed = op.name
        elif kind != "mask":
            self._noise = op.name
        elif op.name in _UNIFORM:
            self.draws.append(Draw(tuple(out.shape)))
            self._uniform[out.untyped_storage()] = self.draws[-1]
        else:
            chance = 1 - chance if op.name == _DROPOUT and chance is not None else chance
            if op.name == _DROPOUT and chance:
                self.factors.append((len(self.draws) + 1, 1 / chance))
            with private.unobserved():
                self.draws.append(Draw(tuple(out.shape), chance, out.detach() != 0))
        return result

    def _note_factor(self, op: Op, args: Args) -> None:
        for operand in args[:2]:
            is_number = isinstance(operand, float | int) or (isinstance(operand, Tensor) and operand.numel() == 1)
            if is_number and (value := _one_value(operand)):
                self.factors.append((len(self.draws), 1 / value if op.name.startswith("div") else value))

    def _follow(self, op: Op, args: Args, result: Any) -> None:
        """Uniform numbers make a mask only if they are compared with one number."""
        for position, operand in enumerate(tensors_in(list(args))):
            draw = self._uniform.get(operand.untyped_storage()) if operand.layout == torch.strided else None
            if draw is None or op.name.endswith("_like"):
                continue
            if op.name in ("_to_copy", "clone"):
                self._uniform[result.untyped_storage()] = draw
                continue
            is_high = _COMPARISONS.get(op.name.removesuffix("_"))
            limit = None if is_high is None else _one_value(args[1 - position])
            if limit is None or draw.chance not in (None, 1 - limit):
                self._noise = "rand"
                continue
            draw.chance = 1 - limit
            if result.numel() == math.prod(draw.shape):
                with private.unobserved():
                    draw.high = (result != 0) == (is_high == (position == 0))
            if op.written:
                del self._uniform[operand.untyped_storage()]


def same_everywhere(op: Op, args: Args, kwargs: Kwargs, *, is_high: bool) -> Any:
    """What an op that draws a mask gives if all its elements are high, or all low. None for another op."""
    if _kind(op, args, kwargs) != "mask":
        return None
    return _with_mask(op, args, kwargs, torch.full(_shape_of(args), is_high, device="cpu"))


def _shape_of(args: Args) -> tuple[int, ...]:
    return tuple(args[0].shape if isinstance(args[0], Tensor) else args[0])


def _with_mask(op: Op, args: Args, kwargs: Kwargs, high: Tensor, *, scales: bool = True) -> Any:
    if op.name == _DROPOUT:
        high = high.to(args[0].device)
        scale = 1 / (1 - args[1]) if args[1] < 1 and scales else 1.0
        return args[0] * high * scale, high.clone()
    if op.written:
        return op.bind(args, kwargs)[op.written[0]].copy_(high)
    like = args[0] if isinstance(args[0], Tensor) else torch.empty((), device="cpu")
    return high.to(kwargs.get("device") or like.device, kwargs.get("dtype") or like.dtype, copy=True)


class GivenDraws(OpMode):
    """Gives each draw in turn the elements that are `high`. A backward that draws again gets its forward's.

    With `unscaled`, the share that each draw keeps, the first multiplication by its inverse is left out.
    """

    def __init__(self, high: Sequence[Tensor], unscaled: Sequence[float] = ()) -> None:
        super().__init__()
        self._high, self._unscaled = high, unscaled
        self._count = 0
        self._waiting: list[float] = []
        self._in_backward = list(unscaled)

    def handle(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        kind = _kind(op, args, kwargs)
        if kind == "seed":
            with private.unobserved():
                return op.run(*args, **kwargs)
        if kind != "mask":
            return op.run(*self._without_scale(op, args), **kwargs)
        if (high := self._next(_shape_of(args))) is None:
            return op.run(*args, **kwargs)
        if (active := ACTIVE.get()) is not None:
            active[0].observer.saw_mask()
        return _with_mask(op, args, kwargs, high, scales=not self._unscaled)

    def _next(self, shape: tuple[int, ...]) -> Tensor | None:
        if private.in_backward():
            alike = [high for high in self._high if high.shape == shape]
            return alike[0] if len(alike) == 1 else None
        if self._count >= len(self._high) or self._high[self._count].shape != shape:
            raise ValueError("it draws other masks than it did before, for inputs of the same shapes")
        self._waiting += self._unscaled[self._count : self._count + 1]
        self._count += 1
        return self._high[self._count - 1]

    def _without_scale(self, op: Op, args: Args) -> Args:
        name = op.name.removesuffix("_")
        if not self._unscaled or name not in ("mul", "div", "native_dropout_backward") or len(args) < 2:
            return args
        waiting = self._in_backward if private.in_backward() else self._waiting
        for share in waiting:
            scale = share if name == "div" else 1 / share
            if isinstance(args[-1], float) and math.isclose(args[-1], scale):
                waiting.remove(share)
                return (*args[:-1], 1.0)
        return args
