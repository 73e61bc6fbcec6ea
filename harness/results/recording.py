"""A recording: a folder with one call log for each check, and a manifest that vouches for them.

Logs are named after their contents and the manifest is replaced last, so the folder holds a whole recording at every
moment. The hashes tell accidents and edits. They are no signature: whoever can write the folder can forge them.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..errors import CaseError, Problem
from ..spec.case import display_path
from .records import Record
from .result import Result
from .run import Environment, Shard, read_json, replace_file, validated

FORMAT = 1
MANIFEST = "recording.json"
# How a check arranges its samples and probes: see `inputs/protocol.py`.
LATEST_PROTOCOL = 2


class CaseEntry(Record):
    file: str | None  # as it was reached from the current folder; None in the shipped registry
    sha256: str


class CheckEntry(Record):
    result: Result
    cpu_capability: str = ""
    # The file of its call log. None for a check that was skipped or ended in an error.
    tape: Annotated[str, Field(pattern=r"^\w[\w.-]*\.safetensors$")] | None = None
    size: int = 0
    sha256: str = ""


class Manifest(Record):
    format: int = FORMAT
    protocol: int = Field(1, ge=1)
    environment: Environment
    shard: Shard | None = None
    deferred: dict[str, str] = Field(default_factory=dict)
    cases: dict[str, CaseEntry]
    checks: list[CheckEntry]


def _seal(data: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def measured(path: Path) -> tuple[int, str]:
    """Its size and its hash."""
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
    manifest = validated(Manifest, data, path)
    if manifest.protocol > LATEST_PROTOCOL:
        message = (
            f"it has protocol {manifest.protocol}, and this release knows up to {LATEST_PROTOCOL}; upgrade the harness"
        )
        raise CaseError([Problem(message, file=display_path(path))])
    return manifest


def write_manifest(manifest: Manifest, folder: Path) -> None:
    data = json.loads(manifest.to_json())
    replace_file(folder / MANIFEST, json.dumps({**data, "sha256": _seal(data)}, indent=1) + "\n")


def damage(path: Path, entry: CheckEntry) -> str | None:
    """What is wrong with a call log, if anything is."""
    try:
        size, sha256 = measured(path)
    except OSError as error:
        return "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror}"
    if size < entry.size:
        return f"is truncated: it has {size:,} of {entry.size:,} bytes"
    return None if sha256 == entry.sha256 else "was altered: it does not match its hash"
