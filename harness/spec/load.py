"""Paths to validated cases, or one error that lists everything that is wrong with them."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import CaseError, KeyPath, Problem, nearest, show
from . import validate
from .case import Case, display_path, locate, set_source, source_file
from .document import Node, parse
from .garbage import no_garbage_collection
from .text import read_text

SUFFIXES = (".yaml", ".yml")
# Slips, and what an editor appends. A name such as `x.yaml.off` or `x.yaml.bak` is meant to be passed over.
_MISNAMED = re.compile(r"(.+)\.(ya?ml(\.txt|\.rtf|[. ]+)|ymal|yalm|yam)", re.IGNORECASE)


def shipped_registry() -> Path:
    """The cases inside the wheel, or those of the checkout after an editable install."""
    package = Path(__file__).parent.parent
    return package / "cases" if (package / "cases").is_dir() else package.parent / "cases"


def absolute(path: str | os.PathLike[str]) -> Path:
    """Like pytest's own paths: absolute, with symbolic links left as they are."""
    return Path(os.path.abspath(path))


def load(paths: Iterable[str | os.PathLike[str]], max_memory: int) -> list[Case]:
    cases, problems = read(paths, max_memory)
    if problems:
        raise CaseError(problems)
    return cases


def read(paths: Iterable[str | os.PathLike[str]], max_memory: int) -> tuple[list[Case], list[Problem]]:
    """The cases under `paths`, as far as they can be read, and their problems in file order."""
    cases: list[Case] = []
    problems: list[Problem] = []
    files: dict[str, Path] = {}
    for path in map(absolute, paths):
        try:
            for file in _case_files(path, problems):
                files.setdefault(os.path.realpath(file), file)
        except CaseError as error:
            problems += error.problems
    for file in files.values():
        found: list[Problem] = []
        with no_garbage_collection():
            cases += _read_file(file, max_memory, found)
        problems += [replace(p, file=display_path(file)) for p in sorted(found, key=lambda p: p.line or 0)]
    return cases, problems + duplicate_names(cases)


def duplicate_names(cases: Iterable[Case]) -> list[Problem]:
    first: dict[str, Case] = {}
    problems = []
    for case in cases:
        other = first.setdefault(case.name, case)
        if other is not case:
            place = locate(other, Problem(""))
            where = f" at {place.file}:{place.line}" if source_file(other) else ""
            problems.append(locate(case, Problem(f"duplicate case name; it is already used{where}")))
    return problems


def _case_files(path: Path, problems: list[Problem]) -> Iterator[Path]:
    if path.is_dir():
        yield from _files_below(path, problems)
    elif not path.is_file():
        match = nearest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else None
        hint = f"; did you mean {match!r}?" if match else ""
        raise CaseError([Problem(f"no such file or folder{hint}", file=display_path(path))])
    elif path.suffix.lower() not in SUFFIXES:
        raise CaseError([Problem("a case file's name ends in .yaml or .yml", file=display_path(path))])
    else:
        yield path


def _files_below(root: Path, problems: list[Problem]) -> Iterator[Path]:
    """Whatever may hold cases and cannot be read is a problem, since its checks would vanish."""

    def refuse(path: str | Path, message: str) -> None:
        problems.append(Problem(message, file=display_path(Path(path))))

    def unreadable(error: OSError) -> None:
        refuse(error.filename, f"cannot read this folder: {error.strerror}")

    # A link may lead back to where the walk has been, or to the project around it.
    seen = set(root.resolve().parents)
    for parent, folders, names in os.walk(root, onerror=unreadable, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.name.lower().endswith(SUFFIXES):
                yield path
            elif misnamed := _MISNAMED.fullmatch(path.name):
                refuse(path, f"this is not read as a case file; name it {misnamed[1]}.yaml, or move it away")
            elif not path.suffix and not path.exists():
                refuse(path, "this link leads nowhere, so any cases behind it would go unchecked; mend or remove it")


def _read_file(file: Path, max_memory: int, problems: list[Problem]) -> list[Case]:
    try:
        root, found = parse(read_text(file))
    except CaseError as error:
        problems += error.problems
        return []
    problems += found
    if not isinstance(root.value, dict) or not root.value:
        got = show(root.value) if root.value else "no case"
        problems.append(Problem(f"a case file maps case names to cases, but this one holds {got}", line=root.line))
        return []
    if any(isinstance(root.value.get(key), str) for key in ("op", "optimizer", "module")):
        problems.append(Problem("put these keys under a case name, as in 'my_case:', and indent them", line=root.line))
        return []
    cases = []
    for name, node in root.items.items():
        case, unreadable, found = _read_case(str(name), node.value)
        problems += [replace(p, path=(name, *p.path[1:]), line=node.line_of(p.path[1:])) for p in found]
        if case is not None:
            set_source(case, file, dict(_lines(node, ())))
            problems += [locate(case, problem) for problem in validate.problems(case, max_memory, unreadable)]
            cases.append(case)
    return cases


def _read_case(name: str, keys: Any) -> tuple[Case | None, set[str], list[Problem]]:
    """The case without its faulty keys, so that the rest can still be validated; those keys; and their faults."""
    if not isinstance(keys, dict):
        return None, set(), [Problem(f"a case is a mapping with op and inputs, got {show(keys)}", (name,))]
    problems = [Problem("a case takes its name from its key; remove this", (name, "name"))] if "name" in keys else []
    try:
        return Case(**{**keys, "name": name}), set(), problems
    except CaseError as error:
        problems += error.problems
    faulty = {str(problem.path[1]) for problem in problems}
    sound = {key: value for key, value in keys.items() if key not in faulty}
    if "inputs" in faulty and (shapes := _bare_shapes(keys.get("inputs"))):
        sound["inputs"] = shapes
        faulty.remove("inputs")
    try:
        case = Case(**{**sound, "name": name})
    except CaseError:
        case = Case(**sound, name=f"_{name.encode().hex()}").model_copy(update={"name": name})
    return case, faulty | {nearest(key, Case.model_fields) or key for key in faulty}, problems


def _bare_shapes(inputs: Any) -> dict[str, Any] | None:
    """The inputs without their settings, if that much is valid."""
    try:
        shapes = {name: spec["shape"] if isinstance(spec, dict) else spec for name, spec in inputs.items()}
        Case(name="probe", inputs=shapes)
    except (AttributeError, KeyError, CaseError):
        return None
    return shapes


def _lines(node: Node, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    yield path, node.line
    if len(path) < 4:
        for key, item in node.items.items():
            yield from _lines(item, (*path, key))
