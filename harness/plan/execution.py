"""How a check is to be run in a process, and what it tells of its progress."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from ..results.result import Result, describe_sample
from ..results.run import Environment
from ..spec.options import Options
from .check import Check


class Actor(StrEnum):
    """The values are how a message names them."""

    HARNESS = "harness"
    START = "start of"  # a device or a backend
    IMPORT = "import of"  # a module that the case requires
    DRAWING = "drawing of the inputs"
    SUBJECT = "subject"
    SUBJECT_ON_CPU = "subject on cpu"
    CONTROL = "run in fp32"
    REFERENCE = "reference"

    @property
    def is_subject(self) -> bool:
        return self in (Actor.SUBJECT, Actor.SUBJECT_ON_CPU)


@dataclass(frozen=True)
class Stage:
    """Who is running at a moment of a check, so that an exception, a crash or a hang has an owner."""

    actor: Actor = Actor.HARNESS
    what: str = ""  # that is started or imported
    sample: dict[str, Any] = field(default_factory=dict)  # its coordinates, as a result stores them
    reference_device: str = "cpu"

    def __str__(self) -> str:
        return f"{self.actor} {self.what}".strip()

    @property
    def is_reference_on_device(self) -> bool:
        return self.actor is Actor.REFERENCE and self.reference_device != "cpu"

    def describe(self, event: str) -> str:
        """Such as `the subject timed out (on N=7, normal)`."""
        place = describe_sample(self.sample)
        return f"the {self} {event}" + (f" (on {place})" if place else "")


@dataclass(frozen=True)
class Recorded:
    """What stands in for a subject that ran on another machine."""

    log: Path  # its call log
    protocol: int
    environment: Environment
    result: Result  # as it was judged there


def note_on_fallback(device: str, why: str) -> str:
    return f"the reference ran on the CPU, since on {device} {why}"


def on_this_machine(check: Check, recorded: Recorded | None) -> Check:
    """With the device and the backend that are needed here. Beside a recording, the CPU runs its usual kernels."""
    if recorded is None:
        return check
    return replace(check, device="cpu", backend="eager" if check.traits.instruction_set else check.backend)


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
    may_take_more: bool = False  # than that, of an accelerator's memory, if a sample would otherwise be refused
    reference_device: str = Options.reference_device
    may_fall_back: bool = True  # whether the CPU takes over a reference that does not work on an accelerator
    elements: int = 0  # of the inputs of the largest sample, if the subject is on an accelerator
    listener: Callable[[News], None] | None = None
    control: bool = True  # whether a 16-bit subject also runs in fp32
    explains_later: bool = False  # whether a passing case's result may wait to be read, as that of `harness.check` does
    record_to: Path | None = None  # where to write a call log
    recorded: Recorded | None = None  # what stands in for the subject

    def tell(self, news: News) -> None:
        if self.listener is not None:
            self.listener(news)
