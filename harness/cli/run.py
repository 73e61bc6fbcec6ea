"""`harness run`, `harness record` and `harness verify`."""

import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..errors import CaseError, Problem
from ..plan.check import CaseCheck
from ..plan.planning import deferred, plan_all, shard_of
from ..reports import terminal
from ..reports.changes import against, as_text
from ..reports.files import DEFAULT_OUT, claimed, read_baseline, remove_reports, unwritten, write_reports, wrote
from ..results import failures, outcome
from ..results.recording import read_manifest
from ..results.run import Run
from ..runner import recordings
from ..runner.collector import Collector
from ..runner.runner import Answer
from ..runner.tasks import RunTask
from ..spec import load
from ..spec.case import Case, display_path, source_file
from ..spec.option_text import parse_options
from ..spec.options import FLAGS, RUNNING, Options
from ..spec.vocabulary import device_type
from .arguments import Keyword, Out, Paths, Workers, command
from .driving import counting, project_driver, project_path, worker_count
from .selection import case_paths, matching

_STAGING = ".partial-"


@command(*FLAGS)
def run(
    paths: Paths = None,
    keyword: Keyword = None,
    workers: Workers = "auto",
    out: Out = DEFAULT_OUT,
    record: Annotated[
        Path | None, Option(metavar="DIR", help="Also leave a recording, as harness record does.")
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="Earlier results. Exit 1 on a regression from them.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the unfinished run in --out.")] = False,
    opinfo: Annotated[
        bool, Option("--opinfo", help="Check the ops of torch's own OpInfo database, in place of case files.")
    ] = False,
    **flags: Any,
) -> int:
    """Run the checks and write the reports.

    Exit codes: 2 for a bad case or option, or if the reports cannot be written; 1 if a check failed or erred, or on a
    regression from --baseline; 3 if a required device is missing or nothing was judged; 130 after an interrupt;
    else 0.
    """
    options, out = parse_options(**flags), load.absolute(out)
    if resume and record is not None:
        raise CaseError([Problem("a recording is made in one go; leave out --resume or --record", ("--resume",))])
    if opinfo and (paths or record is not None):
        raise CaseError([Problem("this takes no case files, and makes no recording; select with -k", ("--opinfo",))])
    # Read first, since this run may replace that very file.
    earlier = None if baseline is None else read_baseline(load.absolute(baseline), out)
    job = _planned(_opinfo_cases() if opinfo else _loaded(paths, options), options, keyword, workers, out)
    is_recorded = True
    with claimed(out):
        if record is None:
            job.run([RunTask(check) for check in job.checks], resume=resume)
        else:
            folder = load.absolute(record)
            with contextlib.nullcontext() if folder.resolve() == out.resolve() else claimed(folder, "--record"):
                is_recorded = job.record(folder)
    job.say_what_was_written(out)
    code = job.exit_code() or (outcome.OK if is_recorded else outcome.NOT_JUDGED)
    if earlier is None or code in (outcome.INTERRUPTED, outcome.BAD_INPUT):
        return code
    selected = {check.id for check in job.checks} if keyword or options.shard else None
    found = against(earlier, job.report, options, selected)
    typer.echo(f"\nAgainst the baseline:\n{as_text(found)}", nl=False)
    return outcome.FAILED if found.regressed else code


@command(*(name for name in FLAGS if name != "strict"))
def record(
    paths: Paths = None,
    keyword: Keyword = None,
    workers: Workers = "auto",
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the recording.")] = Path("reports/recording"),
    **flags: Any,
) -> int:
    """Store the subjects' outputs, for harness verify on another machine.

    It exits 0 once the recording is whole, even if checks failed. Otherwise an earlier recording stays as it was, and
    the exit code is that of harness run.
    """
    options, out = parse_options(**flags), load.absolute(out)
    options = replace(options, require=tuple(dict.fromkeys((*options.require, *options.device))))
    # `verify` compares with its own CPU.
    keyword = f"({keyword}) and not -vs-cpu]" if keyword and keyword.strip() else "not -vs-cpu]"
    job = _planned(_loaded(paths, options), options, keyword, workers, None)
    with claimed(out):
        if not job.record(out):
            return job.exit_code() or outcome.NOT_JUDGED
        # They are those of the recording before.
        remove_reports(out)
        try:
            write_reports(job.report, out)
        except OSError as error:
            typer.echo(unwritten(out, error), err=True)
    return outcome.OK


@command("require", "shard", *RUNNING)
def verify(
    recording: Annotated[Path, Argument(metavar="DIR", help="A folder that harness record wrote.")],
    paths: Annotated[list[Path] | None, Argument(help="Its case files or folders, if they have moved.")] = None,
    keyword: Keyword = None,
    workers: Workers = "auto",
    out: Out = DEFAULT_OUT,
    **flags: Any,
) -> int:
    """Judge a recording against the reference, and against this machine's CPU.

    The exit codes are those of harness run. A stale, truncated or altered recording exits 2.
    """
    options, folder, out = parse_options(**flags), load.absolute(recording), load.absolute(out)
    manifest = read_manifest(folder)
    options = replace(options, seed=manifest.environment.seed, depth=manifest.environment.depth)
    if out.resolve() == folder.resolve():
        raise CaseError([Problem("the reports would replace the recording's own; give another folder", ("--out",))])
    if manifest.shard is not None and options.shard is not None:
        raise CaseError([Problem("this recording is itself a shard, and cannot be split again", ("--shard",))])
    files = case_paths(paths or recordings.case_files(manifest))
    # A user's case may have the name of a shipped one.
    is_foreign = not paths and files == [load.shipped_registry()] and all(case.file for case in manifest.cases.values())
    cases = [] if is_foreign and not Path("cases").is_dir() else load.load(files, options.max_memory)
    tasks = {task.check.id: task for task in recordings.verifying_tasks(manifest, folder, cases)}
    checks = [task.check for task in tasks.values()]
    job = _Job(checks, recordings.scope(manifest, cases), options, keyword, workers, out)
    with claimed(out):
        job.run([tasks[check.id] for check in job.checks])
    job.say_what_was_written(out)
    return job.exit_code()


def _loaded(paths: Paths, options: Options) -> list[Case]:
    return load.load(case_paths(paths), options.max_memory)


def _opinfo_cases() -> list[Case]:
    # This imports torch.
    from ..checks.opinfo.check import all_cases

    return all_cases()


def _planned(cases: list[Case], options: Options, keyword: str | None, workers: str, out: Path | None) -> "_Job":
    checks = plan_all(cases, options)
    if keyword:
        # Files that `-k` leaves out altogether are not worth a remark.
        files = {source_file(check.case) for check in matching(checks, keyword)}
        cases = [case for case in cases if source_file(case) in files]
    return _Job(checks, Run(deferred=deferred(cases, options)), options, keyword, workers, out)


class _Job:
    """What `-k` and `--shard` choose from the planned checks, and how that went. Its reports go to `out`, if given."""

    def __init__(
        self,
        planned: list[CaseCheck],
        scope: Run,
        options: Options,
        keyword: str | None,
        workers: str,
        out: Path | None,
    ) -> None:
        self.checks = shard_of(matching(planned, keyword), options.shard)
        self.report = Run(complete=False)
        self._options, self._out = options, out
        self._workers = worker_count(workers, self.checks, options)
        self._collector = Collector(planned, scope, options, out, keyword or "")
        self._collector.selected = {check.id for check in self.checks}

    def run(self, tasks: Sequence[RunTask], *, resume: bool = False) -> None:
        """Writes the reports and prints the summary, also after an interrupt."""

        def heard(answer: Answer[None]) -> None:
            self._collector.add(answer)
            advance(answer)

        with project_path():
            self._collector.begin(resume=resume)
        if resume:
            done = self._collector.entries
            typer.echo(f"resuming: {len(done)} of {len(tasks)} checks have a result that still holds", err=True)
            tasks = [task for task in tasks if task.check.id not in done]
        try:
            with (
                contextlib.suppress(KeyboardInterrupt),
                counting("checking", len(tasks), self._options) as advance,
                project_driver(self._options, self._workers, echo=False) as driver,
            ):
                driver.run(tasks, heard, self._out)
        finally:
            self.report = self._collector.finish()
        out = self._out or Path()
        shown = [failures.located(failures.if_present(result, out), out) for result in self.report.results]
        typer.echo(terminal.render(self.report.model_copy(update={"results": shown})))

    def say_what_was_written(self, out: Path) -> None:
        trouble = self._collector.trouble
        typer.echo(trouble or wrote(out), err=bool(trouble))

    def record(self, folder: Path) -> bool:
        """Whether a whole recording was made. Otherwise the one in `folder` stays as it was."""
        # What a run that was killed has left.
        for leftover in folder.glob(f"{_STAGING}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        refusal = f"no recording was made, and {display_path(folder)} is as it was"
        # Before the run, so that an edit in the meantime makes the recording stale.
        cases = recordings.describe_cases(self.checks)
        with tempfile.TemporaryDirectory(dir=folder, prefix=_STAGING, ignore_cleanup_errors=True) as staging:
            self.run([recordings.recording_task(check, Path(staging)) for check in self.checks])
            ran = {device_type(result.device) for result in self.report.results if result.status != "skipped"}
            is_sound = self.report.complete and all(result.kind != "case" for result in self.report.results)
            if not (is_sound and ran and ran.issuperset(map(device_type, self._options.require))):
                typer.echo(refusal, err=True)
                return False
            environments = {name: entry.environment for name, entry in self._collector.entries.items()}
            try:
                recordings.publish(self.report, cases, environments, Path(staging), folder)
            except OSError as error:
                typer.echo(f"{refusal}: {error.strerror or error}", err=True)
                return False
        typer.echo(f"recorded in {display_path(folder)}; judge it anywhere with: harness verify {display_path(folder)}")
        return True

    def exit_code(self) -> int:
        """Also says why a run without a failure is not green."""
        if not self.report.complete:
            return outcome.INTERRUPTED
        if self._collector.trouble:
            return outcome.BAD_INPUT
        results, required = self.report.results, self._options.require
        code = outcome.exit_code(results, required)
        if code == outcome.NOT_JUDGED:
            for line in outcome.shortfalls(results, required):
                typer.echo(line if results else f"{line}: no check matches these paths and options", err=True)
        return code
