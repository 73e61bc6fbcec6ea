"""How a check is to be run in this process, and who hears of its progress."""

from dataclasses import dataclass
from pathlib import Path

from ...plan.recorded import Recorded
from ...plan.stage import Stage
from ...results.result import Result
from ...results.run import Environment
from ...spec.options import Options


class Listener:
    """Hears what would be lost if the process crashed. This one keeps nothing."""

    def at(self, stage: Stage) -> None:
        """That stage is about to run."""

    def found(self, result: Result) -> None:
        """There is a new kind of failure, and this is the result so far."""

    def spent(self, stage: Stage) -> None:
        """That stage has left the device unusable for this process."""

    def ended(self, environment: Environment) -> None:
        """The check is over, and this is what it ran on."""


@dataclass(frozen=True)
class Execution:
    threads: int | None = None  # None leaves torch's setting alone
    worker: int | None = None  # this process's number among those that share the machine's GPUs
    max_memory: int = Options.max_memory
    listener: Listener | None = None
    control: bool = True  # whether a 16-bit subject also runs in fp32
    record_to: Path | None = None  # where to write a call log
    recorded: Recorded | None = None  # what stands in for the subject
