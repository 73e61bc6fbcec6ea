"""Who is running at a moment of a check, so that an exception, a crash or a hang has an owner."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from ..results.message import describe_sample


class Actor(StrEnum):
    """The values are how a message names them."""

    HARNESS = "harness"
    START = "start of"  # a device or a backend
    IMPORT = "import of"  # a module that the case requires
    DRAWING = "drawing of the inputs"
    SUBJECT = "subject"
    SUBJECT_ON_CPU = "subject on cpu"
    CONTROL = "fp32 control"
    REFERENCE = "reference"

    @property
    def is_subject(self) -> bool:
        return self in (Actor.SUBJECT, Actor.SUBJECT_ON_CPU)


@dataclass(frozen=True)
class Stage:
    actor: Actor = Actor.HARNESS
    what: str = ""  # that is started or imported
    sample: dict[str, Any] = field(default_factory=dict)  # its coordinates, as a result stores them

    def __str__(self) -> str:
        return f"{self.actor} {self.what}".strip()

    def describe(self, event: str) -> str:
        """Such as `the subject timed out (on N=7, normal)`."""
        place = describe_sample(self.sample)
        return f"the {self} {event}" + (f" (on {place})" if place else "")
