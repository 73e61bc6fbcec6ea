"""A whole run, and how it is written to `results.json` and read again."""

import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from ..errors import CaseError, Problem, show
from ..spec.case import display_path
from .records import Record
from .result import Result

FORMAT = 1

RESULTS = "results.json"
Stored = TypeVar("Stored", bound=BaseModel)


class Environment(Record):
    torch: str = ""
    python: str = ""
    harness: str = ""
    platform: str = ""
    devices: dict[str, str] = Field(default_factory=dict)
    cpu_capability: str = ""
    threads: int = 1
    flags: dict[str, Any] = Field(default_factory=dict)
    seed: int = 0
    depth: str = ""

    def merged(self, other: "Environment") -> "Environment":
        """With what another check, worker or machine saw. The seed and the depth are the run's own."""
        if not other.torch:
            return self
        if not self.torch:
            return other.model_copy(update={"seed": self.seed, "depth": self.depth})
        texts = ("torch", "python", "harness", "platform", "cpu_capability")
        update: dict[str, Any] = {key: _both(getattr(self, key), getattr(other, key)) for key in texts}
        for key in ("devices", "flags"):
            ours, theirs = getattr(self, key), getattr(other, key)
            update[key] = {name: _both(value, theirs.get(name, value)) for name, value in (theirs | ours).items()}
        update["devices"] = dict(sorted(update["devices"].items()))
        return self.model_copy(update={**update, "threads": max(self.threads, other.threads)})


def _both(first: Any, second: Any) -> Any:
    """Values that differ are listed, in an order that does not depend on which came first."""
    return first if first == second else "; ".join(sorted({*str(first).split("; "), *str(second).split("; ")} - {""}))


class Shard(Record):
    index: int  # from 1
    count: int = Field(le=10**6)
    plan: str  # a hash of the checks and cases of all the shards
    strict: bool = False
    positions: list[int] = Field(default_factory=list)  # of its results among those of all the shards


class Run(Record):
    """The contents of `results.json`."""

    format: int = FORMAT
    started: str = ""  # in UTC, as ISO 8601. Of merged parts, the first
    complete: bool = True
    shard: Shard | None = None
    missing_shards: list[str] = Field(default_factory=list)
    environment: Environment = Environment()
    recorded: Environment | None = None  # where the subjects ran, if this run verified a recording
    deferred: dict[str, str] = Field(default_factory=dict)  # cases that wait for a deeper run, with its depth
    unrecorded: list[str] = Field(default_factory=list)  # cases that the verified recording does not have
    results: list[Result] = Field(default_factory=list)


def replace_file(path: Path, text: str) -> None:
    replace_files({path: text})


def replace_files(contents: Mapping[Path, str | bytes]) -> None:
    """A reader never sees half of one, and if the disk has no room for them all, none is replaced."""
    temporaries = {path: path.with_name(f".{path.name}.{secrets.token_hex(4)}") for path in contents}
    try:
        for path, content in contents.items():
            with temporaries[path].open("xb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary in temporaries.items():
            temporary.replace(path)
    finally:
        for temporary in temporaries.values():
            temporary.unlink(missing_ok=True)


def results_text(run: Run) -> str:
    """One line for each result, so that the file is small, and grep and diff work on it."""
    head = run.model_copy(update={"results": []}).to_json().removesuffix("]}")
    return head + ",".join(f"\n{result.to_json()}" for result in run.results) + "\n]}\n"


def read_results(path: Path) -> Run:
    """From the file, or from the folder that holds it."""
    path = path / RESULTS if path.is_dir() else path
    data = read_json(path, FORMAT)
    if "results" not in data:
        raise CaseError([Problem(f"this is not a {RESULTS}: it has no results", file=display_path(path))])
    return validated(Run, data, path)


def read_json(path: Path, latest: int) -> dict[str, Any]:
    """A stored file whose `format` this release can read. Raises CaseError."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise CaseError([Problem(f"cannot read this file: {error.strerror}", file=display_path(path))]) from None
    return parsed_json(text, latest, path)


def parsed_json(text: bytes, latest: int, path: Path) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        message = f"this file is truncated, or is not JSON: {error}"
    else:
        version = data.get("format") if isinstance(data, dict) else None
        if version in range(1, latest + 1):
            return dict(data)
        message = f"this file has format {show(version)}, and this release reads up to {latest}; upgrade the harness"
        message = message if isinstance(version, int) else "the harness did not write this file: it has no format"
    raise CaseError([Problem(message, file=display_path(path))])


def validated(model: type[Stored], data: dict[str, Any], path: Path) -> Stored:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        details = error.errors()[:5]
        raise CaseError(Problem(d["msg"], tuple(d["loc"]), display_path(path)) for d in details) from None
