"""`harness run`, `harness record` and `harness verify`."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import typer

from .. import outcome, recording
from ..baseline import against
from ..options import Options
from ..reports.changes import as_text
from ..reports.files import prepare_folder, read_results, write_reports, wrote
from ..spec import load
from ..spec.case import display_path
from ..spec.errors import CaseError, Problem
from ..spec.vocabulary import device_type
from .project import case_paths
from .selection import matching, selected_checks
from .session import Session


def run_checks(
    paths: Sequence[Path],
    options: Options,
    keyword: str | None,
    workers: str,
    out: Path,
    record: Path | None,
    baseline: Path | None,
) -> int:
    # Read first, since this run may replace that very file.
    earlier = None if baseline is None else read_results(load.absolute(baseline))
    session = Session(selected_checks(paths, options, keyword), options, keyword, workers)
    prepare_folder(out := load.absolute(out))
    is_recorded = True
    if record is None:
        session.run(out)
    else:
        is_recorded = _record(session, load.absolute(record), options.require, reports=out)
    typer.echo(wrote(out))
    code = session.exit_code() or (outcome.OK if is_recorded else outcome.NOT_JUDGED)
    if earlier is None or code in (outcome.INTERRUPTED, outcome.BAD_INPUT):
        return code
    selected = {result.id for result in session.results.results} if keyword or options.shard else None
    found = against(earlier, session.results, options, selected)
    typer.echo(f"\nAgainst the baseline:\n{as_text(found)}", nl=False)
    return outcome.FAILED if found.regressed else code


def record_checks(paths: Sequence[Path], options: Options, keyword: str | None, workers: str, out: Path) -> int:
    # `verify` compares with its own CPU.
    keyword = " and ".join([*([f"({keyword})"] if (keyword or "").strip() else []), "not -vs-cpu]"])
    options = replace(options, require=tuple(dict.fromkeys((*options.require, *options.device))))
    session = Session(selected_checks(paths, options, keyword), options, keyword, workers)
    if not _record(session, out := load.absolute(out), options.require):
        return session.exit_code() or outcome.NOT_JUDGED
    write_reports(session.results, out)
    return outcome.OK


def _record(session: Session, out: Path, required: Sequence[str], reports: Path | None = None) -> bool:
    """Whether a whole recording was made. Otherwise the one in `out` stays as it was."""
    prepare_folder(out)
    cases = recording.describe_cases(session.checks)
    with tempfile.TemporaryDirectory(dir=out, prefix=".partial-", ignore_cleanup_errors=True) as staging:
        session.run(reports or Path(staging), f"--harness-tapes-to={staging}")
        run = session.results
        ran = {device_type(result.device) for result in run.results if result.status != "skipped"}
        is_sound = run.complete and not session.interrupted and all(result.kind != "case" for result in run.results)
        if not (is_sound and ran and ran.issuperset(map(device_type, required))):
            typer.echo(f"no recording was made, and {display_path(out)} is as it was", err=True)
            return False
        recording.publish(run, cases, session.environments, Path(staging), out)
    typer.echo(f"recorded in {display_path(out)}; judge it anywhere with: harness verify {display_path(out)}")
    return True


def verify_recording(
    folder: Path, paths: Sequence[Path], options: Options, keyword: str | None, workers: str, out: Path
) -> int:
    folder, out = load.absolute(folder), load.absolute(out)
    manifest = recording.read_manifest(folder)
    if out.resolve() == folder.resolve():
        raise CaseError([Problem("the reports would replace the recording's own; give another folder", ("--out",))])
    if manifest.shard is not None and options.shard is not None:
        raise CaseError([Problem("this recording is itself a shard, and cannot be split again", ("--shard",))])
    files = case_paths(paths or recording.case_files(manifest) or [])
    # A user's case may have the name of a shipped one.
    is_foreign = not paths and files == [load.shipped_registry()] and all(case.file for case in manifest.cases.values())
    cases = [] if is_foreign and not Path("cases").is_dir() else load.load(files, options.max_memory)
    if problems := list(recording.problems(manifest, folder, cases)):
        raise CaseError(problems)
    options = replace(options, seed=manifest.environment.seed, depth=manifest.environment.depth)
    checks = recording.checks_of(manifest, folder, cases, options.max_memory)
    session = Session(matching(checks, keyword), options, keyword, workers, sources=cases)
    prepare_folder(out)
    session.run(out, f"--harness-tapes-from={folder}")
    typer.echo(wrote(out))
    return session.exit_code()
