"""What the judge and the candidate's process tell each other."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from ...results.records import Record
from ...results.result import Result

JOB, TRIAL, CALL_LOG, ANSWER = "job.json", "trial.pt", "calls.safetensors", "answer.json"


class Job(Record):
    reference: Path
    candidate: Path
    seed: int
    device: str
    dtype: str | None  # None leaves the inputs and the parameters as the reference makes them
    backward: bool
    is_eval: bool
    intermediates: str | None
    max_memory: int


class Trial(NamedTuple):
    """One set of inputs. Trials with the same weights go to the same instance, so that what it caches shows."""

    seed: int
    weights_seed: int
    varies_constants: bool
    inputs: list[Any]
    mutated: list[int]  # the positions of the inputs that the reference overwrites


class Answer(Record):
    """The candidate can forge all of it. So it may explain a failure, and is never a reason to pass."""

    kind: str | None = None  # of what kept the trial from running
    reason: str = ""
    result: Result | None = None
    unmatched: list[str] = Field(default_factory=list)  # the reference's parameters that the candidate lacks
    has_others: bool = False  # it has tensors that could hold them in another form
