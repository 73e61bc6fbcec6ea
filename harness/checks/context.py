"""What the parts of a running check share."""

from dataclasses import dataclass

from ..backends.tape import Tape
from ..backends.ways.eager import Eager
from ..plan import Check
from .stages import Stages
from .tally import Tally


@dataclass(frozen=True)
class Context:
    check: Check
    tally: Tally
    stages: Stages
    backend: Eager
    tape: Tape
    control: bool  # whether the subject also runs in fp32
