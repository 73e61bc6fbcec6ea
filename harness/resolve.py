"""The names in a case to the Python objects that they stand for."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from .spec.errors import unknown
from .spec.symbols import split_target

ALIASES = {"F": "torch.nn.functional", "nn": "torch.nn"}
_neighbours: dict[Path, dict[str, ModuleType]] = {}


class UnknownName(ImportError):
    """The module exists, and has no such attribute."""

    target = ""  # as the case spells it


def target(name: Any, folder: Path) -> Any:
    """The object named `file.py:attr`, `package.module:attr` or `package.module.attr`. A callable is itself."""
    if not isinstance(name, str):
        return name
    try:
        return _named(name, folder)
    except UnknownName as error:
        error.target = name
        raise


def _named(name: str, folder: Path) -> Any:
    file, attributes = split_target(name)
    if file is not None:
        found: Any = _load_file((folder / file).resolve())
        owner = file
    else:
        owner, _, attributes = name.partition(":" if ":" in name else ".")
        found = importlib.import_module(ALIASES.get(owner, owner))
    for attribute in attributes.split(".") if attributes else ():
        found = _attribute(found, attribute, owner)
        owner = f"{owner}.{attribute}"
    if not callable(found):
        raise UnknownName(f"{name} is a {type(found).__name__}, which cannot be called")
    return found


def _attribute(owner: Any, name: str, label: str) -> Any:
    if hasattr(owner, name):
        return getattr(owner, name)
    if hasattr(owner, "__path__") and importlib.util.find_spec(f"{owner.__name__}.{name}"):
        return importlib.import_module(f"{owner.__name__}.{name}")
    raise UnknownName(f"{label}: {unknown('name', name, (n for n in dir(owner) if not n.startswith('__')))}")


def _load_file(path: Path) -> ModuleType:
    """Loads a file under a name made from its path and contents, so that two `kernels.py` do not collide."""
    source = path.read_bytes()
    name = f"_harness_{path.stem}_{hashlib.sha256(os.fsencode(path) + source).hexdigest()[:12]}".replace(".", "_")
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            # Compiled here, since the import system's cache misses an edit that keeps the size within a second.
            exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Lets a case import modules from its own folder and from the current one.

    Those from its folder are put away afterwards, so that another folder's `helpers.py` is not mistaken for them.
    """
    added = [path for path in dict.fromkeys((str(folder), os.getcwd())) if path not in sys.path]
    is_private = str(folder) in added
    before = set(sys.modules)
    sys.path.extend(added)
    sys.modules.update({name: module for name, module in _neighbours.get(folder, {}).items() if name not in before})
    try:
        yield
    finally:
        sys.path[:] = [path for path in sys.path if path not in added]
        new = sys.modules.keys() - before if is_private else set()
        roots = {name for name in new if "." not in name and _lives_in(name, folder)}
        kept = _neighbours.setdefault(folder, {})
        kept.update({name: sys.modules.pop(name) for name in new if name.partition(".")[0] in roots})


def _lives_in(name: str, folder: Path) -> bool:
    spec = getattr(sys.modules[name], "__spec__", None)
    places = [] if spec is None else [spec.origin, *(spec.submodule_search_locations or ())]
    return str(folder / f"{name}.py") in places or str(folder / name) in places


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Empty for a built-in that has no signature."""
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def takes(function: Callable[..., Any], name: str) -> bool:
    """Whether `function` accepts the keyword `name`."""
    found = parameters(function)
    return name in found or any(parameter.kind is parameter.VAR_KEYWORD for parameter in found.values())
