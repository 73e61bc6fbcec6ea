"""The options of a run. The command line, pytest and `harness.run` all read them from here.

pytest runs this file on its own in every project, so it may import only the standard library.
"""

from dataclasses import dataclass, field, fields
from typing import Any

AUTOMATIC = "auto"


def _option(default: Any, metavar: str | None, help: str) -> Any:
    return field(default=default, metadata={"metavar": metavar, "help": help})


@dataclass(frozen=True)
class Options:
    dtype: tuple[str, ...] = _option((), "DTYPE", "Check only this dtype. Repeat it, or use commas.")
    device: tuple[str, ...] = _option((), "DEVICE", "Replaces each case's devices.")
    backend: tuple[str, ...] = _option((), "BACKEND", "Run the subjects this way: compile, autocast, cpu:avx2, ...")
    depth: str = _option("standard", "DEPTH", "How many inputs: quick, standard (the default) or full.")
    seed: int = _option(0, "N", "Seed of the inputs (default 0).")
    require: tuple[str, ...] = _option((), "DEVICE", "The run is not green unless a check is judged on this device.")
    strict: bool = _option(False, None, "Fail on inconclusive checks and stale known entries.")
    shard: tuple[int, int] | None = _option(None, "I/N", "Only the I-th of N parts of the checks, counted from 1.")
    timeout: float = _option(120.0, "SECONDS", "Limit for one sample (default 120).")
    threads: int = _option(1, "N", "torch threads in each worker (default 1).")
    isolate: bool = _option(True, None, "Run checks in the worker itself, as for a debugger.")
    max_memory: int = _option(4 * 2**30, "SIZE", "The memory that one check may take (default 4GiB).")
    reference_device: str = _option(AUTOMATIC, "DEVICE", "Where the reference runs. Default: chosen by size.")


@dataclass(frozen=True)
class Flag:
    """One of the options, as a command line has it."""

    name: str
    default: Any
    metavar: str | None  # None for a switch, which turns its default around
    help: str

    @property
    def spelling(self) -> str:
        """Without the dashes in front."""
        prefix = "no-" if self.default is True else ""
        return prefix + self.name.replace("_", "-")

    @property
    def can_repeat(self) -> bool:
        return bool(self.default == ())

    def value(self, typed: Any) -> Any:
        """The option's value from what a parser found, or None if the flag was not given."""
        if self.metavar is not None:
            return typed
        return not self.default if typed else None


FLAGS = {option.name: Flag(option.name, option.default, **option.metadata) for option in fields(Options)}
# These say how any one check is run, and not which checks there are. Running a failure again needs the same ones.
RUNNING = ("strict", "timeout", "threads", "isolate", "max_memory", "reference_device")
