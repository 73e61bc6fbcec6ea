"""The tasks that make a recording or verify one, and the folder that they share."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import CaseError, Problem
from ..plan.check import CaseCheck
from ..plan.execution import Recorded
from ..plan.planning import check_of
from ..results import recording
from ..results.recording import CaseEntry, CheckEntry, Manifest
from ..results.result import Result
from ..results.run import Environment, Run
from ..spec import load
from ..spec.case import Case, display_path, source_file
from ..spec.sources import digest
from ..spec.vocabulary import Comparison
from .tasks import RecordTask, RunTask, VerifyTask


def recording_task(check: CaseCheck, staging: Path) -> RunTask:
    """A device comparison needs no log of its own: it is made again from that of the precision check."""
    return RunTask(check) if check.compares_devices else RecordTask(check, _staged(staging, check.id))


def _staged(staging: Path, check_id: str) -> Path:
    return staging / hashlib.sha256(check_id.encode()).hexdigest()


def describe_cases(checks: Iterable[CaseCheck]) -> dict[str, CaseEntry]:
    entries = {}
    for name, case in {check.case.name: check.case for check in checks}.items():
        file = source_file(case) or Path()
        is_shipped = file.is_relative_to(load.shipped_registry()) and not file.is_relative_to(Path.cwd() / "cases")
        place = None if is_shipped else Path(display_path(file)).as_posix()
        entries[name] = CaseEntry(file=place, sha256=digest(case))
    return entries


def publish(
    run: Run, cases: dict[str, CaseEntry], environments: Mapping[str, Environment], staging: Path, out: Path
) -> None:
    """Moves a whole run's call logs into `out`, in place of the recording that was there.

    After an OSError, that one is as it was.
    """
    entries, logs = [], {}
    for result in run.results:
        if result.comparison == Comparison.DEVICE:
            continue
        entry = CheckEntry(result=result, cpu_capability=environments[result.id].cpu_capability)
        if result.status not in ("skipped", "error"):
            staged = _staged(staging, result.id)
            if not staged.exists():
                raise OSError(f"the outputs of {result.id} could not be written")
            with staged.open("r+b") as file:
                os.fsync(file.fileno())
            size, sha256 = recording.measured(staged)
            slug = re.sub(r"\W+", "-", result.id)[:100].rstrip("-")
            name = f"{slug}-{sha256[:12]}.safetensors"
            logs[name] = staged
            entry = entry.model_copy(update={"tape": name, "size": size, "sha256": sha256})
        entries.append(entry)
    manifest = Manifest(
        protocol=recording.LATEST_PROTOCOL,
        environment=run.environment,
        shard=run.shard,
        deferred=run.deferred,
        cases={entry.result.case: cases[entry.result.case] for entry in entries},
        checks=entries,
    )
    outdated: set[str] = set()
    with contextlib.suppress(CaseError):
        outdated = {entry.tape for entry in recording.read_manifest(out).checks if entry.tape}
    try:
        for name, staged in logs.items():
            staged.replace(out / name)
        recording.write_manifest(manifest, out)
    except OSError:
        for name in logs.keys() - outdated:
            (out / name).unlink(missing_ok=True)
        raise
    for name in outdated - logs.keys():
        (out / name).unlink(missing_ok=True)


def case_files(manifest: Manifest) -> list[Path]:
    """Where the cases were, if they are all there on this machine too."""
    files = [load.shipped_registry() if case.file is None else Path(case.file) for case in manifest.cases.values()]
    return list(dict.fromkeys(files)) if all(map(os.path.exists, files)) else []


def _problems(manifest: Manifest, folder: Path, cases: Mapping[str, Case]) -> Iterator[Problem]:
    for name, entry in manifest.cases.items():
        if name not in cases:
            where = entry.file or "the shipped registry"
            yield Problem(f"the recorded case {name} was not found; it was in {where}. Give its path after the folder")
        elif digest(cases[name]) != entry.sha256:
            message = f"the recording is stale: the case {name}, or its code, has changed since; record it again"
            yield Problem(message, file=display_path(source_file(cases[name]) or Path()))
    for check in manifest.checks:
        if check.tape is not None and (fault := recording.damage(folder / check.tape, check)):
            yield Problem(f"the recording of {check.result.id} {fault}", file=display_path(folder / check.tape))


def verifying_tasks(manifest: Manifest, folder: Path, cases: Sequence[Case]) -> list[VerifyTask]:
    """Each recorded check against the reference, and then against this machine's CPU.

    Raises CaseError if the recording is not whole, or is not one of these cases.
    """
    by_name, made = {case.name: case for case in cases}, manifest.environment
    if problems := list(_problems(manifest, folder, by_name)):
        raise CaseError(problems)
    tasks = []
    for entry in manifest.checks:
        log = folder / (entry.tape or recording.MANIFEST)
        recorded = Recorded(log, manifest.protocol, _made_in(manifest, entry), entry.result)
        check = check_of(entry.result, by_name[entry.result.case], made.seed, made.depth)
        tasks += [VerifyTask(replace(check, comparison=comparison), recorded) for comparison in Comparison]
    return tasks


def _made_in(manifest: Manifest, entry: CheckEntry) -> Environment:
    return manifest.environment.model_copy(update={"cpu_capability": entry.cpu_capability})


def unjudgeable(task: VerifyTask) -> Result | None:
    """The result of a check whose subject crashed, or did not run, and so left no outputs."""
    check, result = task.check, task.recorded.result
    if result.status not in ("error", "skipped"):
        return None
    if result.status == "skipped":
        if check.compares_devices:
            return Result(**check.labels, status="skipped", kind=result.kind, reason=result.reason)
        return result
    if check.compares_devices:
        return Result(**check.labels, status="skipped", kind="recording", reason="the recorded check ended in an error")
    return result.model_copy(update={"notes": [*result.notes, "this happened when it was recorded"]})


def scope(manifest: Manifest, cases: Sequence[Case]) -> Run:
    """Where the outputs come from, and what verifying them leaves out."""
    environments = [_made_in(manifest, entry) for entry in manifest.checks]
    recorded = functools.reduce(Environment.merged, environments) if environments else None
    if manifest.shard is not None:
        # The other shards may have the other cases.
        shard = manifest.shard.model_copy(update={"positions": []})
        return Run(recorded=recorded, deferred=manifest.deferred, shard=shard)
    absent = [case.name for case in cases if case.name not in manifest.cases and case.name not in manifest.deferred]
    return Run(recorded=recorded, deferred=manifest.deferred, unrecorded=absent)
