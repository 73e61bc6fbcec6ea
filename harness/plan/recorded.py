"""What stands in for a subject that ran on another machine."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..results.result import Result
from ..results.run import Environment
from .check import Check


@dataclass(frozen=True)
class Recorded:
    log: Path  # its call log
    protocol: int
    environment: Environment
    result: Result  # as it was judged there


def on_this_machine(check: Check, recorded: Recorded | None) -> Check:
    """With the device and the backend that are needed here. Beside a recording, the CPU runs its usual kernels."""
    if recorded is None:
        return check
    return replace(check, device="cpu", backend="eager" if check.traits.instruction_set else check.backend)
