"""A recording: a folder with one tape for each check, and a manifest that vouches for them.

Tapes are named after their contents and the manifest is replaced last, so the folder holds a whole recording at every
moment. The hashes tell accidents and edits. They are no signature: whoever can write the folder can forge them.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from .plan import Check, Recorded
from .reports.files import read_json, replace_file, validated
from .results import Environment, Record, Result, Run, Shard
from .spec import load, vocabulary
from .spec.case import Case, display_path, source_file
from .spec.digest import digest
from .spec.errors import CaseError, Problem

FORMAT = 1
MANIFEST = "recording.json"


class CaseEntry(Record):
    file: str | None  # as it was reached from the current folder; None in the shipped registry
    sha256: str


class CheckEntry(Record):
    result: Result
    cpu_capability: str = ""
    # None for a check that was skipped or ended in an error.
    tape: Annotated[str, Field(pattern=r"^\w[\w.-]*\.safetensors$")] | None = None
    size: int = 0
    sha256: str = ""


class Manifest(Record):
    format: int = FORMAT
    environment: Environment
    shard: Shard | None = None
    deferred: dict[str, str] = Field(default_factory=dict)
    cases: dict[str, CaseEntry]
    checks: list[CheckEntry]


def recording_to(checks: Iterable[Check], staging: Path) -> list[Check]:
    """A device comparison needs no tape of its own: it is made again from that of the precision check."""
    return [replace(c, record_to=_staged(staging, c.id)) if c.comparison == "precision" else c for c in checks]


def _staged(staging: Path, check: str) -> Path:
    return staging / hashlib.sha256(check.encode()).hexdigest()


def describe_cases(checks: Iterable[Check]) -> dict[str, CaseEntry]:
    def place(case: Case) -> str | None:
        file = source_file(case) or Path()
        is_shipped = file.is_relative_to(load.shipped_registry()) and not file.is_relative_to(Path.cwd() / "cases")
        return None if is_shipped else Path(display_path(file)).as_posix()

    cases = {check.case.name: check.case for check in checks}
    return {name: CaseEntry(file=place(case), sha256=digest(case)) for name, case in cases.items()}


def publish(
    run: Run, cases: Mapping[str, CaseEntry], environments: Mapping[str, Environment], staging: Path, out: Path
) -> None:
    """Moves a whole run's tapes into `out`, in place of the recording that was there."""
    entries = []
    for result in (result for result in run.results if result.comparison == "precision"):
        entry = CheckEntry(result=result, cpu_capability=environments.get(result.id, run.environment).cpu_capability)
        if result.status not in ("skipped", "error"):
            staged = _staged(staging, result.id)
            with staged.open("r+b") as file:
                os.fsync(file.fileno())
            size, sha256 = _measured(staged)
            slug = re.sub(r"\W+", "-", result.id)[:100].rstrip("-")
            name = f"{slug}-{sha256[:12]}.safetensors"
            staged.replace(out / name)
            entry = entry.model_copy(update={"tape": name, "size": size, "sha256": sha256})
        entries.append(entry)
    used = {entry.result.case: cases[entry.result.case] for entry in entries}
    manifest = Manifest(environment=run.environment, shard=run.shard, deferred=run.deferred, cases=used, checks=entries)
    data = json.loads(manifest.to_json())
    outdated: set[str | None] = set()
    with contextlib.suppress(CaseError):
        outdated = {entry.tape for entry in read_manifest(out).checks}
    replace_file(out / MANIFEST, json.dumps({**data, "sha256": _seal(data)}, indent=1) + "\n")
    for tape in filter(None, outdated - {entry.tape for entry in entries}):
        (out / tape).unlink(missing_ok=True)


def _seal(data: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def _measured(path: Path) -> tuple[int, str]:
    with path.open("rb") as file:
        return path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise CaseError([Problem(f"this is not a whole recording: {cause}", file=display_path(folder))])
    data = read_json(path, FORMAT)
    if data.pop("sha256", None) != _seal(data):
        raise CaseError(
            [Problem("the recording was altered: this file does not match its hash", file=display_path(path))]
        )
    return validated(Manifest, data, path)


def case_files(manifest: Manifest) -> list[Path] | None:
    """Where the cases were, if they are there on this machine too."""
    files = [load.shipped_registry() if case.file is None else Path(case.file) for case in manifest.cases.values()]
    return list(dict.fromkeys(files)) if all(map(os.path.exists, files)) else None


def problems(manifest: Manifest, folder: Path, cases: Sequence[Case]) -> Iterator[Problem]:
    """Every way in which the recording is not whole, or is not one of these cases."""
    by_name = {case.name: case for case in cases}
    for name, entry in manifest.cases.items():
        if name not in by_name:
            where = entry.file or "the shipped registry"
            yield Problem(f"the recorded case {name} was not found; it was in {where}. Give its path after the folder")
        elif digest(by_name[name]) != entry.sha256:
            message = f"the recording is stale: the case {name}, or its code, has changed since; record it again"
            yield Problem(message, file=display_path(source_file(by_name[name]) or Path()))
    for check in manifest.checks:
        if check.tape is not None and (fault := _damage(folder / check.tape, check)):
            yield Problem(f"the recording of {check.result.id} {fault}", file=display_path(folder / check.tape))


def _damage(path: Path, entry: CheckEntry) -> str | None:
    try:
        size, sha256 = _measured(path)
    except OSError as error:
        return "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror}"
    if size < entry.size:
        return f"is truncated: it has {size:,} of {entry.size:,} bytes"
    return None if sha256 == entry.sha256 else "was altered: it does not match its hash"


def checks_of(manifest: Manifest, folder: Path, cases: Sequence[Case], max_memory: int) -> list[Check]:
    """Each recorded check against the reference, and then against this machine's CPU."""
    by_name, made = {case.name: case for case in cases}, manifest.environment
    checks = []
    for entry in manifest.checks:
        result = entry.result
        environment = made.model_copy(update={"cpu_capability": entry.cpu_capability})
        recorded = Recorded(folder / (entry.tape or MANIFEST), environment, result)
        labels = by_name[result.case], result.variant, result.dtype, result.device
        checks += [
            Check(*labels, comparison, made.depth, made.seed, max_memory, result.backend, recorded=recorded)
            for comparison in vocabulary.COMPARISONS
        ]
    return checks


def scope(manifest: Manifest, cases: Sequence[Case]) -> Run:
    """What verifying it leaves out."""
    if manifest.shard is not None:
        # The other shards may have the other cases.
        return Run(deferred=manifest.deferred, shard=manifest.shard.model_copy(update={"positions": []}))
    absent = [case.name for case in cases if case.name not in manifest.cases and case.name not in manifest.deferred]
    return Run(deferred=manifest.deferred, unrecorded=absent)
