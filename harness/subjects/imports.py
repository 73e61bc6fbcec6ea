"""Makes a module's import change the global settings in the same way for every check.

Python runs a module once, so what it sets would hold only for the check that came first. Here each module is run from
the same settings, and what it changes is kept with it. That is applied whenever a subject imports it, and never else.
"""

import builtins
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

from ..spec import resolve
from . import flags, switches
from .switches import State

# Their imports change nothing, and are too many to watch.
_UNWATCHED = {*sys.stdlib_module_names, "torch", "numpy", __name__.partition(".")[0]}
# By the module's id, with the module so that the id stays its own. Names would not do: neighbours share them.
_CHANGES: dict[int, tuple[object, State]] = {}
_BY_SUBJECT = ContextVar("by_subject", default=False)


class _Watch:
    def __init__(self) -> None:
        self._start = switches.snapshot()
        # The modules whose changes the subject has had, and then those that each module being run has had.
        self._had: list[set[str]] = [set()]

    @cached_property
    def _baseline(self) -> State:
        """Without the shortcuts that only this check's promise allows."""
        with switches.restored():
            switches.apply(self._start)
            with flags.shortcuts():
                return switches.snapshot()

    def __call__(self, name: str, load: Callable[[], object], is_subject: bool) -> None:
        """For a module that a case names."""
        self.module(name, load, applies=is_subject and _BY_SUBJECT.get())

    def statement(self, original: Callable[..., Any], name: str, items: Sequence[str]) -> None:
        """For `import name`, or `from name import items`."""
        applies = len(self._had) > 1 or _BY_SUBJECT.get()
        self.module(name, partial(original, name), applies=applies)
        own = getattr(sys.modules.get(name), "__dict__", {})
        for item in items if "__path__" in own else ():
            if item != "*" and (item not in own or f"{name}.{item}" in sys.modules):
                self._one(f"{name}.{item}", partial(original, name, fromlist=[item]), applies)

    def module(self, name: str, load: Callable[[], object], *, applies: bool) -> None:
        if name.partition(".")[0] in _UNWATCHED:
            return
        for parent in itertools.accumulate(name.split(".")[:-1], "{}.{}".format):
            if parent in sys.modules or name not in sys.modules:
                self._one(parent, partial(importlib.import_module, parent), applies)
        self._one(name, load, applies)

    def _one(self, name: str, load: Callable[[], object], applies: bool) -> None:
        if name not in sys.modules:
            self._measure(name, load)
        _, changes = _CHANGES.get(id(sys.modules.get(name)), (None, {}))
        if changes and applies and name not in self._had[-1]:
            self._had[-1].add(name)
            is_nested = len(self._had) > 1
            switches.apply({key: changes[key] for key in changes if is_nested or key not in switches.OF_AUTOGRAD})

    def _measure(self, name: str, load: Callable[[], object]) -> None:
        with switches.restored():
            switches.apply(self._baseline)
            self._had.append(set())
            try:
                load()
            finally:
                self._had.pop()
            changes = switches.differences(self._baseline, switches.snapshot())
        if changes and (module := sys.modules.get(name)) is not None:
            _CHANGES[id(module)] = module, changes


def _watched_import(
    original: Callable[..., Any], name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    """Only this sees an import of a module that is loaded already. A finder or an audit hook does not."""
    watch, importer = resolve.WATCH.get(), globals or {}
    if isinstance(watch, _Watch) and str(importer.get("__name__")).partition(".")[0] not in _UNWATCHED:
        package = importer.get("__package__")
        if package or not level:
            watch.statement(original, importlib.util.resolve_name("." * level + name, package), fromlist or ())
    return original(name, globals, locals, fromlist, level)


@contextmanager
def watched() -> Iterator[None]:
    original, token = builtins.__import__, resolve.WATCH.set(_Watch())
    builtins.__import__ = ours = partial(_watched_import, original)
    try:
        yield
    finally:
        resolve.WATCH.reset(token)
        # A library may have wrapped it in turn. Ours then stays, and does nothing.
        if builtins.__import__ is ours:
            builtins.__import__ = original


@contextmanager
def by_subject() -> Iterator[None]:
    token = _BY_SUBJECT.set(True)
    try:
        yield
    finally:
        _BY_SUBJECT.reset(token)
