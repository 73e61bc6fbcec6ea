"""What `harness compare` says of a candidate, as it prints it in JSON."""

from typing import Literal

from pydantic import Field

from . import outcome
from .records import Record
from .result import Result

Verdict = Literal["passed", "failed", "inconclusive", "error"]
EXIT_CODES: dict[Verdict, int] = {
    "passed": outcome.OK,
    "failed": outcome.FAILED,
    "error": outcome.BAD_INPUT,
    "inconclusive": outcome.NOT_JUDGED,
}


class Decision(Record):
    format: int = 1
    verdict: Verdict
    kind: str | None = None
    reason: str = ""
    trial: str | None = None  # the one that decided, unless all passed
    seed: int
    dtype: str = ""
    device: str = ""
    gradients: bool = False  # whether they were checked
    notes: list[str] = Field(default_factory=list)
    trials: dict[str, Result] = Field(default_factory=dict)
