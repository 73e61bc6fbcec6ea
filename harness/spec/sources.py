"""The code that a case names, read without running it: what it defines and imports, and its hash."""

import ast
import functools
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from .case import Case, folder, targets

_RULES = Path(__file__).parent.parent / "references" / "rules"

# These do not change what a subject computes. A failure that a recording shows can be accepted without making another.
_INCIDENTAL = {"known", "description", "tags"}


def split_target(target: str) -> tuple[str | None, str]:
    """The file and the attribute of `file.py:name`; for any other form, None and the whole."""
    source, _, attribute = target.rpartition(":")
    return (source, attribute) if source.endswith(".py") else (None, target)


def defined_names(path: Path) -> set[str] | None:
    """Every name that the file may bind, or None where only running it could tell. Raises SyntaxError."""
    names: set[str] = set()
    for node in ast.walk(ast.parse(path.read_bytes(), filename=path.name)):
        match node:
            case ast.alias(name="*") | ast.FunctionDef(name="__getattr__"):
                return None
            case ast.Name(id="globals" | "vars" | "locals" | "exec" | "setattr"):
                return None
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
    return names


@dataclass(frozen=True)
class BuiltInRule:
    module: str
    options: dict[str, list[str]]  # each with its choices, if it is a choice among words


@functools.cache
def built_in_rules() -> dict[str, BuiltInRule]:
    """The functions that take `param`, `grad` and `state`, and the `partial`s of those."""
    rules: dict[str, BuiltInRule] = {}
    for path in sorted(_RULES.glob("*.py")):
        for node in ast.parse(path.read_bytes()).body:
            match node:
                case ast.FunctionDef(name=name, args=args) if [a.arg for a in args.args] == ["param", "grad", "state"]:
                    options = {arg.arg: _choices(arg) for arg in args.kwonlyargs if arg.arg != "step"}
                    rules[name] = BuiltInRule(path.stem, options)
                case ast.Assign([ast.Name(name)], ast.Call(ast.Name("partial"), [ast.Name(base)])):
                    rules[name] = rules[base]
    return rules


def _choices(arg: ast.arg) -> list[str]:
    match arg.annotation:
        case ast.Subscript(ast.Name("Literal"), words):
            return list(ast.literal_eval(words))
    return []


def is_library_name(target: object) -> bool:
    """Whether a case's name for some code lies in torch or in the harness. `nn.py:op` is a file of the user's."""
    if not isinstance(target, str) or split_target(target)[0] is not None:
        return False
    return re.split(r"[.:]", target)[0] in ("torch", "F", "nn", "harness")


@functools.lru_cache(maxsize=256)
def imported_names(source: bytes) -> tuple[str, ...]:
    """The dotted names that a file imports. For `from a import b`, that is `a.b`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return ()
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module or ''}.{alias.name}" for alias in node.names]
    return tuple(names)


def digest(case: Case) -> str:
    """A hash by which another machine can tell that it has the same case and code. Recordings store it.

    Comments, layout and line endings of the YAML play no part.
    """
    keys = case.model_dump(exclude=_INCIDENTAL, exclude_unset=True, warnings=False)
    # A list, since the order of the inputs matters and that of the case's keys does not.
    text = json.dumps([sorted(keys.items()), sorted(source_files(case).values())], default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def source_files(case: Case) -> dict[Path, str]:
    """The hashes of the Python files that the case names, and of the neighbours that those import."""
    home, pending = folder(case), []
    for _, target in targets(case):
        file, _ = split_target(target)
        pending += [home / file] if file else _modules(target.partition(":")[0], home)
    found: dict[Path, str] = {}
    while pending:
        if (path := pending.pop().resolve()) not in found:
            source = path.read_bytes().replace(b"\r\n", b"\n")
            found[path] = hashlib.sha256(source).hexdigest()
            for name in imported_names(source):
                pending += _modules(name, home) + _modules(name, path.parent)
    return found


def _modules(name: str, base: Path) -> list[Path]:
    """The files under `base` that importing a dotted name would run."""
    parts = [part for part in name.split(".") if part]
    stems = [base.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
    paths = [path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py")]
    # Unlike `Path.is_file`, this does not raise for a name that is too long.
    return list(filter(os.path.isfile, paths))
