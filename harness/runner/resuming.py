"""Which results of an unfinished run still hold, so that `--resume` never mixes those of old code with new ones."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..errors import CaseError, Problem
from ..plan.check import CaseCheck
from ..results.journal import Entry, Plan
from ..spec.case import Case, folder, targets
from ..spec.sources import digest, imported_names, source_files, split_target
from .process import PACKAGE

_CODE = (".py", ".so", ".pyd", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh")
_INSTALLED = frozenset({"site-packages", "dist-packages"})


def still_valid(
    earlier: Plan, entries: Mapping[str, Entry], plan: Plan, fingerprints: Mapping[str, str]
) -> dict[str, Entry]:
    """Raises CaseError if the runs differ in an option that decides verdicts."""
    before, now = _deciding_options(earlier), _deciding_options(plan)
    if differing := [name for name in now if now[name] != before[name]]:
        had = " and ".join(before[name] for name in differing)
        raise CaseError([Problem(f"the unfinished run had {had}; give the same, or start afresh", ("--resume",))])
    kept = {}
    for name, entry in entries.items():
        # A skip or an error may be due to the machine, and so to whatever stopped the run.
        if entry.result.status not in ("skipped", "error") and entry.fingerprint == fingerprints.get(name):
            kept[name] = entry
    return kept


def _deciding_options(plan: Plan) -> dict[str, str]:
    typed = {name: f"--{name} {getattr(plan.scope.environment, name)}" for name in ("seed", "depth", "threads")}
    return typed | {"strict": "--strict" if plan.strict else "no --strict"}


def fingerprints(checks: Iterable[CaseCheck]) -> dict[str, str]:
    """For each check, a hash of its case, its data, the code that it names, and the versions of what is installed."""
    stamps_of_package = functools.cache(_stamps_of_package)
    shared = _hash([sys.version, _installed(), _stamps(_code_under(PACKAGE))])
    cases: dict[str, str] = {}
    found = {}
    for check in checks:
        case = check.case
        if case.name not in cases:
            # The run itself says what is wrong with a file that cannot be read.
            with contextlib.suppress(OSError):
                packages = [stamps_of_package(name) for name in _top_level_names(case)]
                cases[case.name] = _hash([shared, digest(case), repr(case.known), _stamps(_data(case)), packages])
        if case.name in cases:
            found[check.id] = _hash([cases[case.name], check.device])
    return found


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _installed() -> list[str]:
    """The names of these folders hold the versions."""
    # setuptools adds a folder of its own to the path when it is imported, and its own version covers that.
    entries = [Path(entry) for entry in sys.path if not _INSTALLED & set(Path(entry).parts[:-1])]
    return sorted({path.name for entry in entries for path in entry.glob("*.dist-info")})


def _data(case: Case) -> list[Path]:
    names = [spec.file for spec in case.inputs.values() if spec.file is not None]
    return [folder(case) / re.sub(r"(?<=\.safetensors):.*", "", name) for name in names]


def _top_level_names(case: Case) -> list[str]:
    names = [target for _, target in targets(case) if split_target(target)[0] is None]
    for path in source_files(case):
        names += imported_names(path.read_bytes())
    return sorted({re.split(r"[.:]", name)[0] for name in names} - {"", "harness"})


def _stamps_of_package(name: str) -> str:
    """Empty unless it is one that can be edited without a new version. Nothing is imported."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return ""
    if spec is None or name in sys.stdlib_module_names:
        return ""
    places = spec.submodule_search_locations or ([spec.origin] if spec.origin else [])
    files: list[Path] = []
    for place in map(Path, places):
        if not _INSTALLED & set(place.parts):
            files += _code_under(place) if place.is_dir() else [place]
    return _hash(_stamps(files)) if files else ""


def _code_under(root: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "failures"]
        yield from (Path(parent, name) for name in names if name.endswith(_CODE))


def _stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    found = [(path.name, path.stat()) for path in files if path.exists()]
    return sorted((name, status.st_size, status.st_mtime_ns) for name, status in found)
