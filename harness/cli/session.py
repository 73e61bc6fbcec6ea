"""Runs checks through pytest and xdist, apart from the project's own tests, with a progress bar and a summary."""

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

from .. import failures, outcome, shards
from ..options import Options
from ..plan import Check
from ..plugin.reporter import Reporter
from ..reports import terminal
from ..reports.files import write_reports
from ..results import Environment, Run
from ..spec.case import Case, source_file
from ..spec.errors import CaseError, Problem, show
from .project import configured_paths


class Session:
    """`checks` are the selected ones of all shards. pytest is given the files of `sources`, by default theirs."""

    def __init__(
        self,
        checks: Sequence[Check],
        options: Options,
        keyword: str | None,
        workers: str,
        sources: Sequence[Case] = (),
    ) -> None:
        self.checks, self._options, self._keyword = checks, options, keyword
        self._files = list(dict.fromkeys(map(source_file, sources or [check.case for check in checks])))
        self._workers = worker_count(workers, shards.share(checks, options.shard), options)
        self.results = Run(complete=not checks, environment=Environment(seed=options.seed, depth=options.depth))
        self.environments: dict[str, Environment] = {}
        self.interrupted = False

    def run(self, out: Path, *arguments: str) -> None:
        """Writes the reports to `out`, and prints the summary."""
        observer, status = _Observer(), 0
        if self.checks:
            status = _run_pytest([*self._arguments(out), *arguments], observer)
        self.interrupted = observer.interrupted
        if observer.reporter is not None and observer.reporter.run is not None:
            self.results, self.environments = observer.reporter.run, observer.reporter.environments
        else:
            write_reports(self.results, out)
        shown = [failures.located(result, out) for result in self.results.results]
        typer.echo(terminal.render(self.results.model_copy(update={"results": shown})))
        if not self.results.complete and not self.interrupted:
            typer.echo(f"pytest stopped early, with exit code {int(status)}\n{observer.trouble}", err=True)

    def exit_code(self) -> int:
        """Also says why a run without a failure is not green."""
        if self.interrupted or not self.results.complete:
            return outcome.INTERRUPTED if self.interrupted else outcome.FAILED
        results, required = self.results.results, self._options.require
        code = outcome.exit_code(results, required)
        for line in outcome.shortfalls(results, required) if code == outcome.NOT_JUDGED else ():
            typer.echo(line if results else f"{line}: no check matches these paths and options", err=True)
        return code

    def _arguments(self, out: Path) -> list[str]:
        options = self._options
        flags: dict[str, Any] = {
            "cases": self._files,
            **{name: getattr(options, name) for name in ("dtype", "device", "backend", "require")},
            **{name: [getattr(options, name)] for name in ("depth", "seed", "timeout", "threads")},
            "shard": ["{}/{}".format(*options.shard)] if options.shard else [],
            "max-memory": [f"{options.max_memory}B"],
            "out": [out],
        }
        args = [f"--harness-{name}={value}" for name, values in flags.items() for value in values]
        args += ["--harness-strict"] * options.strict + ["--harness-no-isolate"] * (not options.isolate)
        return [*args, "-n", str(self._workers), f"-k={self._keyword or ''}"]


def worker_count(workers: str, checks: Sequence[Check], options: Options) -> int:
    if workers not in ("auto", "logical"):
        if not workers.isdecimal():
            raise CaseError([Problem(f"expected a number of workers or 'auto', got {show(workers)}", ("-n",))])
        return int(workers)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Each worker imports torch, so one that would get only skips costs more than it saves.
    substantial = sum(check.comparison == "precision" for check in checks)
    count = min(cores // options.threads, substantial)
    return count if count > 1 else 0


def _run_pytest(given: Sequence[str], observer: "_Observer") -> int:
    args = [*given, "--dist=worksteal", "--max-worker-restart=1000000"]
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
        self.reporter: Reporter | None = None
        self.interrupted = False
        self.trouble = ""
        # A descriptor of its own, since pytest captures the usual ones while a test runs.
        console = Console(file=os.fdopen(os.dup(sys.stderr.fileno()), "w", errors="replace"))
        columns = TextColumn("checking"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        self.progress = Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False)
        self._task = self.progress.add_task("", total=None)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.reporter = session.config.pluginmanager.get_plugin(Reporter.NAME)
        assert self.reporter is not None
        self.reporter.on_change = lambda done, total: self.progress.update(self._task, completed=done, total=total)

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = True

    def pytest_internalerror(self, excrepr: object) -> bool:
        self.trouble = str(excrepr)
        return True
