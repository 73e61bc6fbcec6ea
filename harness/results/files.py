"""Writes a stored file so that a reader never sees half of it, and reads one again."""

import json
import os
import secrets
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..errors import CaseError, Problem, show
from ..spec.case import display_path
from .run import FORMAT, Run

RESULTS = "results.json"
Stored = TypeVar("Stored", bound=BaseModel)


def replace_file(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary.open("x", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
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
        data = json.loads(path.read_bytes())
    except OSError as error:
        message = f"cannot read this file: {error.strerror}"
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
