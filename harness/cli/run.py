"""`harness run`: pytest and xdist, apart from the project's own tests, with a progress bar and a summary."""

import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .. import outcome
from ..options import Options
from ..plan import Check
from ..plugin.recorder import Recorder
from ..reports import terminal
from ..reports.files import REPORT, RESULTS, prepare_folder, write_reports
from ..results import Environment, Run
from ..spec.case import display_path, source_file
from ..spec.errors import CaseError, Problem, show
from ..spec.load import absolute
from .project import configured_paths
from .selection import selected_checks


def run_checks(paths: Sequence[Path], options: Options, keyword: str | None, workers: str, out: Path) -> int:
    checks = selected_checks(paths, options, keyword)
    count, out = _worker_count(workers, checks, options), absolute(out)
    prepare_folder(out)
    observer = _Observer()
    status = _run_pytest(checks, options, keyword, count, out, observer) if checks else pytest.ExitCode.OK
    run = observer.recorder.run if observer.recorder else None
    if run is None:
        run = Run(complete=not checks, environment=Environment(seed=options.seed, depth=options.depth))
        write_reports(run, out)
    typer.echo(terminal.render(run))
    typer.echo(f"wrote {display_path(out / REPORT)} and {RESULTS}")
    if observer.interrupted:
        return outcome.INTERRUPTED
    if not run.complete:
        typer.echo(f"pytest stopped early, with exit code {int(status)}\n{observer.trouble}", err=True)
        return outcome.FAILED
    code = outcome.exit_code(run.results, options.require)
    for line in outcome.shortfalls(run.results, options.require) if code == outcome.NOT_JUDGED else ():
        typer.echo(line if checks else f"{line}: no check matches these paths and options", err=True)
    return code


def _worker_count(workers: str, checks: Sequence[Check], options: Options) -> int:
    if workers not in ("auto", "logical"):
        if not workers.isdecimal():
            raise CaseError([Problem(f"expected a number of workers or 'auto', got {show(workers)}", ("-n",))])
        return int(workers)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Each worker imports torch, so one that would get only skips costs more than it saves.
    substantial = sum(check.comparison == "precision" for check in checks)
    count = min(cores // options.threads, substantial)
    return count if count > 1 else 0


def _run_pytest(
    checks: Sequence[Check], options: Options, keyword: str | None, workers: int, out: Path, observer: "_Observer"
) -> int:
    flags: dict[str, Any] = {
        "cases": list(dict.fromkeys(source_file(check.case) for check in checks)),
        "dtype": options.dtype,
        "device": options.device,
        "require": options.require,
        **{name: [getattr(options, name)] for name in ("depth", "seed", "timeout", "threads")},
        "max-memory": [f"{options.max_memory}B"],
        "out": [out],
    }
    args = [f"--harness-{name}={value}" for name, values in flags.items() for value in values]
    args += ["--harness-strict"] * options.strict + ["--harness-no-isolate"] * (not options.isolate)
    args += ["-n", str(workers), "--dist=worksteal", "--max-worker-restart=1000000", f"-k={keyword or ''}"]
    args += ["-p", "xdist.plugin", "-p", "pytest_precision_harness", "-p", "no:terminal", "-p", "no:cacheprovider"]
    args += [
        "--noconftest",
        "--assert=plain",
        "-o",
        f"pythonpath={shlex.join(map(str, configured_paths('pythonpath')))}",
    ]
    with tempfile.TemporaryDirectory() as empty, _on_its_own(), observer.progress:
        # With an empty folder to walk and empty settings, pytest finds the cases and nothing else.
        Path(empty, "pytest.ini").touch()
        return pytest.main([*args, "-c", os.path.join(empty, "pytest.ini"), f"--rootdir={empty}", empty], [observer])


@contextmanager
def _on_its_own() -> Iterator[None]:
    """Keeps other plugins and the user's pytest options out, and lets a termination end the run as Ctrl-C does."""
    environment = dict(os.environ)
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        os.environ.clear()
        os.environ.update(environment)


class _Observer:
    """A pytest plugin that moves the progress bar, and notices how the run ends."""

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self.interrupted = False
        self.trouble = ""
        # A descriptor of its own, since pytest captures the usual ones while a test runs.
        console = Console(file=os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="replace"))
        columns = TextColumn("checking"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        self.progress = Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False)
        self._task = self.progress.add_task("", total=None)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.recorder = session.config.pluginmanager.get_plugin(Recorder.NAME)
        assert self.recorder is not None
        self.recorder.on_change = lambda done, total: self.progress.update(self._task, completed=done, total=total)

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = True

    def pytest_internalerror(self, excrepr: object) -> bool:
        self.trouble = str(excrepr)
        return True
