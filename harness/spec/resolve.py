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
from contextvars import ContextVar
from functools import partial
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
# It is told of each module that a case names, and may load it: its name, how to, and whether it is the subject's.
WATCH: ContextVar[Callable[[str, Callable[[], object], bool], None] | None] = ContextVar("watch", default=None)


class UnknownName(ImportError):
    """The module exists, and has no such attribute."""

    target = ""  # as the case spells it


def target(name: Any, folder: Path, *, is_subject: bool = False) -> Any:
    """The object named `file.py:attr`, `package.module:attr` or `package.module.attr`. A callable is itself."""
    if not isinstance(name, str):
        return name
    try:
        return _named(name, folder, is_subject)
    except UnknownName as error:
        error.target = name
        raise


def module(name: str, *, is_subject: bool = False) -> ModuleType:
    if (watch := WATCH.get()) is not None:
        watch(name, partial(importlib.import_module, name), is_subject)
    return importlib.import_module(name)


def _named(name: str, folder: Path, is_subject: bool) -> Any:
    file, attributes = split_target(name)
    if file is not None:
        found: Any = _load_file(folder / file, is_subject)
        owner = file
    else:
        owner, _, attributes = name.partition(":" if ":" in name else ".")
        found = module(ALIASES.get(owner, owner), is_subject=is_subject)
    for attribute in filter(None, attributes.split(".")):
        found = _attribute(found, attribute, owner, is_subject)
        owner = f"{owner}.{attribute}"
    if not callable(found):
        raise UnknownName(f"{name} is a {type(found).__name__}, which cannot be called")
    return found


def _attribute(owner: Any, name: str, label: str, is_subject: bool) -> Any:
    if hasattr(owner, name):
        found = getattr(owner, name)
        if isinstance(found, ModuleType) and sys.modules.get(found.__name__) is found:
            module(found.__name__, is_subject=is_subject)
        return found
    if hasattr(owner, "__path__") and importlib.util.find_spec(f"{owner.__name__}.{name}"):
        return module(f"{owner.__name__}.{name}", is_subject=is_subject)
    raise UnknownName(f"{label}: {unknown('name', name, (n for n in dir(owner) if not n.startswith('__')))}")


def _load_file(file: Path, is_subject: bool) -> ModuleType:
    """Loads a file under a name made from its path and contents, so that two `kernels.py` do not collide."""
    path = file.resolve()
    source = path.read_bytes()
    name = f"_harness_{path.stem}_{hashlib.sha256(os.fsencode(path) + source).hexdigest()[:12]}".replace(".", "_")

    def load() -> None:
        with importing_from(file.parent.resolve()):
            loaded = sys.modules[name] = ModuleType(name)
            loaded.__file__ = str(path)
            try:
                # Compiled here, since the import system's cache misses an edit that keeps the size within a second.
                exec(compile(source, path, "exec", dont_inherit=True), loaded.__dict__)
            except BaseException:
                del sys.modules[name]
                raise

    if (watch := WATCH.get()) is not None:
        watch(name, load, is_subject)
    if name not in sys.modules:
        load()
    return sys.modules[name]


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Lets code import modules from its own folder and from the current one.

    A module in its folder takes the place of an installed one of the same name, and of one in the folder of an outer
    call. Those from its folder are put away afterwards, so that another folder's `helpers.py` is not mistaken for them.
    """
    outer = [finder for finder in sys.meta_path if isinstance(finder, _NeighbourFinder)]
    finder = _finder_for(folder, outer)
    folder = finder.folder
    # An inner call may come after the user's code has changed the current folder.
    added = [
        path for path in dict.fromkeys([str(folder)] if outer else [str(folder), os.getcwd()]) if path not in sys.path
    ]
    loaded = finder.names & sys.modules.keys()
    rivals = {name for name in loaded if not _lives_in(name, folder) and finder.claims(name)}
    for other in outer:
        _neighbours.setdefault(other.folder, {}).update(_modules({n for n in rivals if _lives_in(n, other.folder)}))
    hidden = _take_modules(rivals)
    before = set(sys.modules)
    for name, neighbour in _neighbours.get(folder, {}).items():
        sys.modules.setdefault(name, neighbour)
    sys.path.extend(added)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        sys.path[:] = [path for path in sys.path if path not in added]
        own = {name for name in sys.modules.keys() - before if "." not in name and _lives_in(name, folder)}
        contested = rivals.union(*(other.names for other in outer if other.folder != folder))
        # If the project has the folder on its path, its own code may hold these modules too.
        _neighbours.setdefault(folder, {}).update(_take_modules(own if str(folder) in added else own & contested))
        sys.modules.update(hidden)


def module_names(folder: Path) -> set[str]:
    return {found.name for found in pkgutil.iter_modules([str(folder)])} - _NEVER_REPLACED


def _finder_for(folder: Path, outer: list["_NeighbourFinder"]) -> "_NeighbourFinder":
    for other in outer:
        if other.folder.resolve() == folder.resolve():
            return _NeighbourFinder(other.folder, other.names)
    names = module_names(folder)
    if outer and (folder / "__init__.py").is_file():
        # Inside a package, `import triton` does not mean the `triton.py` next door.
        ours = {"", os.getcwd(), *(str(other.folder) for other in outer)}
        installed = [path for path in sys.path if path not in ours]
        names = {name for name in names if PathFinder.find_spec(name, installed) is None}
    return _NeighbourFinder(folder, names)


class _NeighbourFinder:
    """Finds the modules in a folder before any that is installed."""

    def __init__(self, folder: Path, names: set[str]) -> None:
        self.folder, self.names = folder, names

    def claims(self, name: str) -> bool:
        if name not in self.names:
            return False
        # A `jax.py` that imports jax means the installed one.
        file = self.folder / f"{name}.py"
        imports = imported_names(file.read_bytes()) if file.is_file() else ()
        return not any(imported.partition(".")[0] == name for imported in imports)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(self.folder)]) if self.claims(name) else None


def _modules(roots: set[str]) -> dict[str, ModuleType]:
    """These packages, with all that is below them."""
    return (
        {name: found for name, found in sys.modules.copy().items() if name.partition(".")[0] in roots} if roots else {}
    )


def _take_modules(roots: set[str]) -> dict[str, ModuleType]:
    """Removes them from `sys.modules`."""
    return {name: sys.modules.pop(name) for name in _modules(roots)}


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


def positional(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that may be given by position, in their order."""
    found = parameters(function).values()
    return [one for one in found if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]


def takes(function: Callable[..., Any], name: str) -> bool:
    """Whether `function` accepts the keyword `name`."""
    found = parameters(function)
    return name in found or any(parameter.kind is parameter.VAR_KEYWORD for parameter in found.values())
