"""A whole run, as `results.json` holds it."""

from typing import Any

from pydantic import Field

from .records import Record
from .result import Result

FORMAT = 1


class Environment(Record):
    torch: str = ""
    python: str = ""
    harness: str = ""
    platform: str = ""
    devices: dict[str, str] = Field(default_factory=dict)
    cpu_capability: str = ""
    threads: int = 1
    flags: dict[str, Any] = Field(default_factory=dict)
    seed: int = 0
    depth: str = ""

    def merged(self, other: "Environment") -> "Environment":
        """With what another check, worker or machine saw. The seed and the depth are the run's own."""
        if not other.torch:
            return self
        if not self.torch:
            return other.model_copy(update={"seed": self.seed, "depth": self.depth})
        texts = ("torch", "python", "harness", "platform", "cpu_capability")
        update: dict[str, Any] = {key: _both(getattr(self, key), getattr(other, key)) for key in texts}
        for key in ("devices", "flags"):
            ours, theirs = getattr(self, key), getattr(other, key)
            update[key] = {name: _both(value, theirs.get(name, value)) for name, value in (theirs | ours).items()}
        update["devices"] = dict(sorted(update["devices"].items()))
        return self.model_copy(update={**update, "threads": max(self.threads, other.threads)})


def _both(first: Any, second: Any) -> Any:
    """Values that differ are listed, in an order that does not depend on which came first."""
    return first if first == second else "; ".join(sorted({*str(first).split("; "), *str(second).split("; ")} - {""}))


class Shard(Record):
    index: int  # from 1
    count: int = Field(le=10**6)
    plan: str  # a hash of the checks and cases of all the shards
    strict: bool = False
    positions: list[int] = Field(default_factory=list)  # of its results among those of all the shards


class Run(Record):
    """The contents of `results.json`."""

    format: int = FORMAT
    complete: bool = True
    shard: Shard | None = None
    missing_shards: list[str] = Field(default_factory=list)
    environment: Environment = Environment()
    recorded: Environment | None = None  # where the subjects ran, if this run verified a recording
    deferred: dict[str, str] = Field(default_factory=dict)  # cases that wait for a deeper run, with its depth
    unrecorded: list[str] = Field(default_factory=list)  # cases that the verified recording does not have
    results: list[Result] = Field(default_factory=list)
