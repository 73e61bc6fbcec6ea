"""Runs many tasks, of any kind, for the command line and for `harness.run`."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from ..plan.planning import families
from ..spec.options import Options
from .runner import Answer, Runner
from .tasks import Extra, Task


class Backlog:
    """The positions of the tasks that no worker has taken yet."""

    def __init__(self, tasks: Sequence[Task[Any]]) -> None:
        self._families = [deque(positions) for positions in families([task.check for task in tasks])]
        self._untouched = deque(self._families)
        self._lock = threading.Lock()

    def share(self) -> Iterator[int]:
        """One worker's. It takes whole families, for its reference cache, and in the end helps with the longest."""
        family: deque[int] = deque()
        while True:
            with self._lock:
                if not family and self._untouched:
                    family = self._untouched.popleft()
                if not family:
                    family = max(self._families, key=len, default=family)
                if not family:
                    return
                position = family.popleft()
            yield position


class Driver:
    """Several workers are threads, each of which only waits for its runner's child. A single one is the caller.

    However its `with` block ends, no child is left.
    """

    def __init__(self, options: Options, workers: int = 1, *, echo: bool = True) -> None:
        self._stop = threading.Event()
        if workers > 1:
            self._runners = [Runner(options, number, echo=echo, stop=self._stop) for number in range(workers)]
        else:
            self._runners = [Runner(options, echo=echo)]
        # They last as long as the driver, since Linux ends a child with the thread that started it.
        self._threads = ThreadPoolExecutor(len(self._runners))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._threads.shutdown()
        for runner in self._runners:
            runner.close()

    def run(
        self,
        tasks: Sequence[Task[Extra]],
        heard: Callable[[Answer[Extra]], object] | None = None,
        out: Path | None = None,
    ) -> list[Answer[Extra]]:
        """The answers in the order of the tasks. `heard` gets each as it comes, with the files that belong in `out`."""
        answers = {}
        for position, answer in self._answers(tasks, out):
            if heard is not None:
                heard(answer)
            # Those of a whole run could fill the memory.
            answer.files.clear()
            answers[position] = answer
        return [answers[position] for position in range(len(tasks))]

    def _answers(self, tasks: Sequence[Task[Extra]], out: Path | None) -> Iterator[tuple[int, Answer[Extra]]]:
        backlog = Backlog(tasks)
        if len(self._runners) == 1:
            for position in backlog.share():
                yield position, self._runners[0].run(tasks[position], out)
            return
        arrivals: queue.SimpleQueue[tuple[int, Answer[Extra]] | BaseException] = queue.SimpleQueue()

        def work(runner: Runner) -> None:
            try:
                for position in backlog.share():
                    arrivals.put((position, runner.run(tasks[position], out)))
            except BaseException as error:
                arrivals.put(error)

        for runner in self._runners:
            self._threads.submit(work, runner)
        for _ in tasks:
            arrival = arrivals.get()
            if isinstance(arrival, BaseException):
                raise arrival
            yield arrival
