"""A saved failure: a folder with the failing inputs, what `harness replay` needs to use them, and a plain script."""

import contextlib
import hashlib
import os
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from ..errors import CaseError, Problem
from ..spec.case import display_path
from .records import Record
from .result import Result
from .run import read_json, replace_files, validated

FORMAT = 1
FOLDER = "failures"
FILES = DESCRIPTION, TENSORS, SCRIPT = "failure.json", "tensors.safetensors", "repro.py"


class SavedFailure(Record):
    format: int = FORMAT
    files: list[str]  # its case file: from this folder, and from the folder of the run
    depth: str
    seed: int
    options: dict[str, Any] = Field(default_factory=dict)  # the others that it ran with, as they are typed
    result: Result
    # How the tensors make a sample or an optimizer's scenario. None where only the whole check shows the failure.
    inputs: dict[str, Any] | None = None


def folder_of(check_id: str) -> str:
    """Relative to the reports."""
    name = re.sub(r"[^\w-]+", "-", check_id).strip("-")
    return f"{FOLDER}/{name if len(name) < 150 else f'{name[:130]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}'}"


def located(result: Result, out: Path) -> Result:
    """As the user should see it. Stored results do not say where they are stored."""
    if not result.saved:
        return result
    return result.model_copy(
        update={"replay": shlex.join(["harness", "replay", display_path(out / result.saved)]), "saved": ""}
    )


def if_present(result: Result, out: Path) -> Result:
    """Without a saved failure that is not in `out`. Its own command still runs the check again."""
    if not result.saved or os.path.isfile(out / result.saved / DESCRIPTION):
        return result
    return result.model_copy(update={"saved": ""})


def save(out: Path, result: Result, files: Mapping[str, bytes]) -> Result:
    """Writes all of its files or none. In that case the result says why, and no longer names them."""
    if not files:
        return result.model_copy(update={"saved": ""}) if result.saved else result
    folder = out / folder_of(result.id)
    _remove(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The description comes last, so that a folder that has one is whole.
        replace_files({folder / name: files[name] for name in reversed(FILES) if name in files})
    except OSError as error:
        _remove(folder)
        note = f"its inputs could not be saved under {display_path(out / FOLDER)}: {error.strerror}"
        return result.model_copy(update={"saved": "", "notes": [*result.notes, note]})
    return result


def files_of(out: Path, check_id: str) -> dict[str, bytes]:
    paths = (out / folder_of(check_id) / name for name in FILES)
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def keep_only(out: Path, results: Collection[Result]) -> None:
    """Removes the failures of earlier runs, which the new reports do not mention."""
    current = {out / result.saved for result in results if result.saved}
    for description in list(out.glob(f"{FOLDER}/*/{DESCRIPTION}")):
        if description.parent not in current:
            _remove(description.parent)
    with contextlib.suppress(OSError):
        (out / FOLDER).rmdir()


def _remove(folder: Path) -> None:
    """Whatever else a user has put there stays."""
    with contextlib.suppress(OSError):
        for name in FILES:
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()


def read(folder: Path) -> SavedFailure:
    if not (folder / DESCRIPTION).is_file():
        inside = sorted(path.parent for path in folder.glob(f"**/{DESCRIPTION}")) if folder.is_dir() else []
        hint = f"; did you mean {display_path(inside[0])!r}?" if inside else ""
        raise CaseError(
            [Problem(f"this is not a saved failure: it has no {DESCRIPTION}{hint}", file=display_path(folder))]
        )
    return validated(SavedFailure, read_json(folder / DESCRIPTION, FORMAT), folder / DESCRIPTION)
