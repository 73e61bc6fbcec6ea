"""The names in a case to the Python objects that they stand for."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import unknown
from .sources import imported_names, split_target

ALIASES = {"F": "torch.nn.functional", "nn": "torch.nn"}
# The harness itself runs on these.
_NEVER_REPLACED = {*sys.stdlib_module_names, "__main__", "harness", "numpy", "torch"}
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
    for attribute in filter(None, attributes.split(".")):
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

    A module in its folder takes the place of an installed one of the same name. Those from its folder are put away
    afterwards, so that another folder's `helpers.py` is not mistaken for them.
    """
    finder = _NeighbourFinder(folder)
    added = [path for path in dict.fromkeys((str(folder), os.getcwd())) if path not in sys.path]
    rivals = {name for name in sys.modules if finder.claims(name) and not _lives_in(name, folder)}
    hidden = _take_modules(rivals)
    before = set(sys.modules)
    for name, module in _neighbours.get(folder, {}).items():
        sys.modules.setdefault(name, module)
    sys.path.extend(added)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        sys.path[:] = [path for path in sys.path if path not in added]
        own = {name for name in sys.modules.keys() - before if "." not in name and _lives_in(name, folder)}
        # If the project has the folder on its path, its own code may hold these modules too.
        _neighbours.setdefault(folder, {}).update(_take_modules(own if str(folder) in added else own & rivals))
        sys.modules.update(hidden)


class _NeighbourFinder:
    """Finds the modules beside a case before any that is installed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._names = {module.name for module in pkgutil.iter_modules([str(folder)])} - _NEVER_REPLACED

    def claims(self, name: str) -> bool:
        if name not in self._names:
            return False
        # A `jax.py` that imports jax means the installed one.
        file = self._folder / f"{name}.py"
        imports = imported_names(file.read_bytes()) if file.is_file() else ()
        return not any(imported.partition(".")[0] == name for imported in imports)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(self._folder)]) if self.claims(name) else None


def _take_modules(roots: set[str]) -> dict[str, ModuleType]:
    """Removes these packages from `sys.modules`, with all that is below them."""
    names = [name for name in sys.modules if name.partition(".")[0] in roots] if roots else []
    return {name: sys.modules.pop(name) for name in names}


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
