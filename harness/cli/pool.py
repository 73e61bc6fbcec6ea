"""Runs checks side by side without pytest, for commands whose checks are not test items."""

import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from rich.console import Console
from rich.progress import track

from ..options import Options
from ..plan import Check
from ..results import Result
from ..runner import Runner
from .session import worker_count


class Pool:
    """Each thread only waits for its runner's child process."""

    def __init__(self, options: Options, workers: str, checks: Sequence[Check]) -> None:
        count = max(1, worker_count(workers, checks, options))
        self._runners = [Runner(options, worker) for worker in range(count)]
        self._idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()
        for runner in self._runners:
            self._idle.put(runner)
        self._threads = ThreadPoolExecutor(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for runner in self._runners:
            runner.close()

    def run(self, label: str, checks: Sequence[Check]) -> list[Result]:
        results = self._threads.map(self._one, checks)
        return list(track(results, label, len(checks), console=Console(stderr=True)))

    def _one(self, check: Check) -> Result:
        runner = self._idle.get()
        try:
            return runner.run(check)
        finally:
            self._idle.put(runner)
