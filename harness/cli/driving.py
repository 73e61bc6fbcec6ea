"""The driver as the command line uses it: with `-n`, the project's `pythonpath`, and a progress bar."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ..errors import CaseError, Problem, show
from ..plan.check import CaseCheck
from ..runner.driver import Driver
from ..spec.options import Options
from .selection import configured_paths


def worker_count(workers: str, checks: Sequence[CaseCheck], options: Options) -> int:
    if workers.isdecimal():
        return int(workers)
    if workers not in ("auto", "logical"):
        raise CaseError([Problem(f"expected a number of workers or 'auto', got {show(workers)}", ("-n",))])
    if not options.isolate:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Each worker imports torch, so one that would get only skips costs more than it saves.
    return min(cores // options.threads, sum(not check.compares_devices for check in checks))


@contextmanager
def project_path() -> Iterator[None]:
    before = list(sys.path)
    sys.path[:0] = map(str, configured_paths("pythonpath"))
    try:
        yield
    finally:
        sys.path[:] = before


@contextmanager
def project_driver(options: Options, workers: int = 1, *, echo: bool = True) -> Iterator[Driver]:
    with project_path(), Driver(options, workers, echo=echo) as driver:
        yield driver


def progress_bars(**settings: Any) -> Progress:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), **settings)


@contextmanager
def counting(label: str, total: int, options: Options) -> Iterator[Callable[[Any], None]]:
    """Shows a bar, and gives the function that moves it on by one answer."""
    # Without a child process there may be a debugger, whose prompt the bar must not draw over.
    with progress_bars(auto_refresh=options.isolate, redirect_stdout=options.isolate, redirect_stderr=False) as bars:
        bar = bars.add_task(label, total=total)
        yield lambda _: bars.update(bar, advance=1, refresh=not options.isolate)
