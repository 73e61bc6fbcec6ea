"""What a hunt brings back beside its result."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Find:
    """What a hunt did, and what it takes to pin its failure."""

    trials: int = 0
    values: int = 0  # how many of the dtype's values were tried one by one
    worst: float = 0.0  # the highest ratio that passed
    keys: dict[str, Any] = field(default_factory=dict)  # of a case that has just the failing sample
    stored: list[str] = field(default_factory=list)  # the inputs that are too large to write out
    tensors: bytes = b""  # those, as safetensors
