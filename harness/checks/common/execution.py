"""How a check is to be run in this process, and who hears of its progress."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...plan.recorded import Recorded
from ...plan.stage import Stage
from ...results.result import Result
from ...results.run import Environment
from ...spec.options import Options


@dataclass(frozen=True)
class Spent:
    """That stage has left the device unusable for this process."""

    stage: Stage


# What would be lost if the process crashed: the stage that is about to run, the result so far after each new kind of
# failure, a spent device, and at the end what the check ran on.
News = Stage | Result | Spent | Environment


@dataclass(frozen=True)
class Execution:
    threads: int | None = None  # None leaves torch's setting alone
    worker: int | None = None  # this process's number among those that share the machine's GPUs
    max_memory: int = Options.max_memory
    listener: Callable[[News], None] | None = None
    control: bool = True  # whether a 16-bit subject also runs in fp32
    record_to: Path | None = None  # where to write a call log
    recorded: Recorded | None = None  # what stands in for the subject

    def tell(self, news: News) -> None:
        if self.listener is not None:
            self.listener(news)
