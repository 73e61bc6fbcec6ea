"""Follows a forward through its layers: the leaf modules, and the functions that are called between them."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ...oracle import private
from . import trees
from .subject import Subject

# These do no arithmetic. Their number differs from dtype to dtype, and a layer for each would bury the others.
MOVES = re.compile(
    r"""get|set|getitem|setitem|to|type|type_as|float|half|bfloat16|double|cpu|cuda|clone|copy|detach|contiguous|data
    |(view|reshape|expand|broadcast)(_\w+)?|(un)?(flatten|squeeze)|t|transpose|permute|movedim|swap\w+|narrow|select
    |split\w*|chunk|unbind|cat|concat\w*|\w?stack|repeat\w*|tile|roll|flip|pad|gather|index_select|where|masked_fill
    |tri[lu]|fill|zero|\w+_like|new\w*|(as_)?tensor|size|dim|numel|len|stride|is_?\w+|item|tolist|numpy|bool|long|int
    |eq|ne|[lg][te]|any|all|arg\w+|requires_grad|register_hook|repr|format|iter|hash|element_size""",
    re.VERBOSE,
)
_CASTS = ("to", "type", "type_as", "half", "bfloat16")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def function_name(function: Callable[..., Any]) -> str:
    """`add`, for `x + y`, `y + x`, `x += y` and `x.add_(y)` alike."""
    return _plain_name(getattr(function, "__name__", "function"))


@functools.cache
def _plain_name(name: str) -> str:
    return re.sub(r"^__[ir](?=add|sub|mul|div|truediv|pow|matmul)", "", name).strip("_")


@dataclass(frozen=True)
class Site:
    """One call of a layer."""

    name: str
    call: int
    target: Any  # the module or the function

    @property
    def is_module(self) -> bool:
        return isinstance(self.target, Module)


class Visitor:
    """While one of these methods runs, nothing is followed."""

    def watches(self, module: str) -> bool:
        """Whether to follow the functions that this module itself calls."""
        return True

    def enter(self, site: Site, arguments: Arguments) -> Arguments:
        return arguments

    def leave(self, site: Site, output: Any) -> Any:
        return output

    def function(self, function: Callable[..., Any], arguments: Arguments) -> None:
        """Told of every function that does arithmetic, also inside a leaf."""

    def narrowed(self, name: str, dtype: torch.dtype) -> None:
        """Told of a cast to a narrower float between modules."""


def leaves(model: Module) -> dict[Module, str]:
    return {m: name or type(m).__name__ for name, m in model.named_modules() if next(m.children(), None) is None}


class _Walk(TorchFunctionMode):
    def __init__(self, model: Module, visitor: Visitor) -> None:
        super().__init__()
        self._visitor, self._leaves = visitor, leaves(model)
        self._names = {module: name for name, module in model.named_modules()}
        self._taken = set(self._names.values())
        self._watched = {module for module, name in self._names.items() if visitor.watches(name)}
        self._calls: Counter[str] = Counter()
        # The modules that are running: each with the functions that it has called, and its site if it is a layer.
        self._stack: list[tuple[Module, Counter[str], Site | None]] = []
        self._is_paused = False

    def attach(self) -> None:
        """Outside the user's own hooks, which are a part of their module."""
        for module in self._names:
            module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
            module.register_forward_hook(self._after)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _site(self, name: str, target: Any) -> Site:
        self._calls[name] += 1
        return Site(name, self._calls[name], target)

    def _in_a_leaf(self) -> bool:
        return any(site is not None for *_, site in self._stack)

    def _before(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._is_paused:
            return None
        site = self._site(self._leaves[module], module) if module in self._leaves and not self._in_a_leaf() else None
        self._stack.append((module, Counter(), site))
        if site is None:
            return None
        with self._paused():
            return self._visitor.enter(site, (args, kwargs))

    def _after(self, module: Module, args: tuple[Any, ...], output: Any) -> Any:
        if self._is_paused or (site := self._stack.pop()[2]) is None:
            return None
        with self._paused():
            return self._visitor.leave(site, output)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments: Arguments = (args, kwargs or {})
        if self._is_paused or not self._stack or self._stack[-1][0] not in self._watched:
            return func(*args, **arguments[1])
        if MOVES.fullmatch(name := function_name(func)):
            result = func(*args, **arguments[1])
            if name in _CASTS and isinstance(result, Tensor) and _narrows(args[0], result) and not self._in_a_leaf():
                self._visitor.narrowed(self._path(name), result.dtype)
            return result
        if not trees.floats(arguments):
            return func(*args, **arguments[1])
        self._visitor.function(func, arguments)
        return self._followed(func, arguments)

    def applied(self, apply: Callable[..., Any], arguments: Arguments) -> Any:
        """A custom autograd function is one layer, since its kernel need not pass through torch."""
        is_layer = self._stack and not self._is_paused and trees.floats(arguments)
        return self._followed(apply, arguments) if is_layer else apply(*arguments[0], **arguments[1])

    def _path(self, name: str) -> str:
        return ".".join(filter(None, (self._names[self._stack[-1][0]], name)))

    def _followed(self, func: Callable[..., Any], arguments: Arguments) -> Any:
        if self._in_a_leaf():
            return func(*arguments[0], **arguments[1])
        name, counts = function_name(func), self._stack[-1][1]
        path = self._path(name)
        counts[name] += 1
        site = self._site(f"{path}#{counts[name]}" if counts[name] > 1 or path in self._taken else path, func)
        with self._paused():
            args, kwargs = self._visitor.enter(site, arguments)
            return self._visitor.leave(site, func(*args, **kwargs))


def _narrows(source: Tensor, result: Tensor) -> bool:
    are_floats = source.is_floating_point() and result.is_floating_point()
    return are_floats and torch.finfo(result.dtype).eps > torch.finfo(source.dtype).eps


def walk(subject: Subject, visitor: Visitor, *, grad: bool = False) -> Any:
    """One forward, and its output."""
    mode = _Walk(subject.model, visitor)
    with mode, private.custom_functions_through(mode.applied):
        return subject.run(mode.attach, grad=grad)
