"""The journal of a run: each result as it arrives, so that a run that is killed can be read and resumed.

Its first line is a `Plan`, and each other line an `Entry`. It is removed once the reports of the whole run are written.
"""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import ValidationError

from ..errors import CaseError, Problem
from ..spec.case import display_path
from . import outcome
from .records import Record
from .result import Result
from .run import RESULTS, Environment, Run, parsed_json, read_results, replace_file, validated

FORMAT = 1
JOURNAL = "journal.jsonl"


class Plan(Record):
    format: int = FORMAT
    scope: Run  # the run without results
    strict: bool
    is_split: bool  # into shards, here. A run that verifies a recorded shard does not know the others' checks
    positions: dict[str, int]  # of each selected check, among all that were planned


class Entry(Record):
    result: Result
    environment: Environment
    fingerprint: str = ""  # of its case and code. Without one, `--resume` runs the check again


def assembled(plan: Plan, entries: Mapping[str, Entry]) -> Run:
    """The run as far as it has come."""
    scope = plan.scope
    results = [entries[name].result for name in plan.positions if name in entries]
    complete = scope.complete and len(results) == len(plan.positions)
    environment, shard = scope.environment, scope.shard
    for entry in entries.values():
        environment = environment.merged(entry.environment)
    # Another shard, or a check that has not run, may match a `known` entry that these do not.
    if complete and shard is None:
        results = outcome.mark_stale(results, plan.strict, environment.depth)
    if shard is not None and plan.is_split:
        shard = shard.model_copy(update={"positions": [plan.positions[result.id] for result in results]})
    update = {"complete": complete, "shard": shard, "environment": environment, "results": results}
    return scope.model_copy(update=update)


def begin(folder: Path, plan: Plan, entries: Iterable[Entry]) -> None:
    replace_file(folder / JOURNAL, "\n".join(record.to_json() for record in (plan, *entries)))


def append(folder: Path, entry: Entry) -> None:
    with (folder / JOURNAL).open("ab") as file:
        # The line break comes first, so that a line which was cut short does not spoil this one.
        file.write(f"\n{entry.to_json()}".encode())


def read(folder: Path) -> tuple[Plan, dict[str, Entry]] | None:
    """None if there is no journal. A check whose line was cut short has not finished."""
    path = folder / JOURNAL
    try:
        first, *lines = path.read_bytes().split(b"\n")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise CaseError([Problem(f"cannot read this file: {error.strerror}", file=display_path(path))]) from None
    plan, entries = validated(Plan, parsed_json(first, FORMAT, path), path), {}
    for line in lines:
        with contextlib.suppress(ValidationError):
            entry = Entry.model_validate_json(line)
            entries[entry.result.id] = entry
    return plan, entries


def read_run(path: Path) -> Run:
    """From a results file, or from the folder that holds it. Of an unfinished run, the journal knows more."""
    file = path / RESULTS if path.is_dir() else path
    if file.name != RESULTS:
        return read_results(file)
    stored = read_results(file) if file.exists() else None
    if (stored is None or not stored.complete) and (found := read(file.parent)):
        return assembled(*found)
    return stored or read_results(file)
