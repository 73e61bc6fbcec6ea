"""A hash of a case and its code, by which another machine can tell that it has the same."""

import hashlib
import json
from pathlib import Path

from .case import Case, folder
from .symbols import imported_names, split_target
from .validate import targets

# These do not change what a subject computes. A failure that a recording shows can be accepted without making another.
_INCIDENTAL = {"known", "description", "tags"}


def digest(case: Case) -> str:
    """Comments, layout and line endings of the YAML play no part. Recordings store this, so it must not change."""
    keys = case.model_dump(exclude=_INCIDENTAL, exclude_unset=True, warnings=False)
    # A list, since the order of the inputs matters and that of the case's keys does not.
    text = json.dumps([sorted(keys.items()), sorted(_sources(case).values())], default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def _sources(case: Case) -> dict[Path, str]:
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
    return [path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()]
