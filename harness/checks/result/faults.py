"""What the result builder is handed: judgements, faults and exceptions."""

import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

from ...plan.check import Check, OutputKey
from ...plan.execution import Actor, Stage
from ...results.figures import multiple
from ...results.records import Control, Sides
from ...subjects.kernels import is_missing_kernel
from ...verdict.heat import SomeRows
from ...verdict.misses import Symptoms
from ...verdict.records import Verdict
from ...verdict.sqnr import Powers

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[2], Path(torch.__file__).parent))
_MOST_FRAMES = 6
EDGE_HINT = "if the op is not meant for this edge case, narrow the input's holds, as with min: 1"


@dataclass(frozen=True)
class Fault:
    """One way in which the subject is wrong on one sample."""

    kind: str
    output: OutputKey | None = None
    detail: str = ""
    index: list[int] | None = None
    got: float | None = None
    want: float | None = None
    allowed: float | None = None
    ratio: float | None = None
    control: Literal["passes", "fails"] | None = None  # how the fp32 control did
    pooled: str | None = None  # which mean over samples it is, if it is one
    symptoms: Symptoms = field(default_factory=Symptoms)
    hint: str = ""
    probe: str | None = None  # the way of calling the subject that shows it, if a plain call does not
    setup: dict[str, Any] = field(default_factory=dict)  # plain data that its `repro.py` needs

    @property
    def size(self) -> float:
        """How many times it is over its limit, as its message gives it."""
        of_element = None if self.detail else multiple(self.got, self.want, self.allowed)
        return of_element or self.ratio or 0.0


@dataclass(frozen=True)
class Judgement:
    """Of one well-formed output on one sample."""

    output: OutputKey
    verdict: Verdict
    faults: list[Fault]
    hints: list[str]
    # How many of the verified elements would expose a wrong answer, if not all of them.
    telling: int | None = None
    sides: Sides | None = None
    beside: torch.Tensor | None = None  # the output of the control, or of the CPU
    rows: SomeRows | None = None  # if only these were judged
    is_known: bool = False  # `known` entries accept all its faults
    # These two may be called after the check has ended, when the user's code must not run again.
    control: Callable[[], Control] | None = None
    control_tells: bool = True  # whether its ratio says anything of the formula
    resolution: Callable[[], float | None] | None = None
    powers: Callable[[], Powers] | None = None  # for the SQNR of a quantised output
    replays: bool = False  # whether `resolution` can do without that code. If not, it is called at once
    is_surely_zero: bool = False  # the output is zero by mathematics, and a wrong one would have shown
    underflows: bool = False  # the right values are all too small for the output's dtype

    def with_control_measured(self) -> "Judgement":
        if self.control is None:
            return self
        control = self.control()
        return replace(self, control=lambda: control)

    def with_resolution_measured(self) -> "Judgement":
        if self.resolution is None:
            return self
        resolution = self.resolution()
        return replace(self, resolution=lambda: resolution)


class StartAgain(Exception):
    """The sample has shown that the op must be called or read in another way. The text is a note for the result."""


class Stop(BaseException):
    """The harness itself ends a check early. Not an `Exception`, so that nothing takes it for the subject's."""


def summary_of(error: BaseException) -> str:
    """The exception's type and first line."""
    lines = str(error).strip().splitlines()
    return type(error).__name__ + (f": {lines[0][:400]}" if lines else "")


class StageError(Exception):
    def __init__(self, stage: Stage, cause: BaseException) -> None:
        super().__init__(str(stage))
        self.stage, self.actor, self.cause = stage, stage.actor, cause

    def missing_kernel(self, check: Check) -> str | None:
        """In words, if that is why the subject raised."""
        device = check.device if self.actor is Actor.SUBJECT else "cpu"
        if self.actor.is_subject and is_missing_kernel(self.cause, check.dtype, device):
            return f"no kernel for {check.dtype} on {device}: {self.summary}"
        return None

    @property
    def summary(self) -> str:
        return summary_of(self.cause)

    @property
    def reason(self) -> str:
        return self.stage.describe(f"raised {self.summary}")

    @property
    def trace(self) -> str:
        """The frames in the user's code; those of torch and the harness only where there is no other."""
        frames = traceback.extract_tb(self.cause.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES) and frame.name != "__exit__"]
        shown = own[-_MOST_FRAMES:] or (frames[-_MOST_FRAMES:] if self.actor is Actor.HARNESS else [])
        lines = [f"{os.path.basename(f.filename)}:{f.lineno} in {f.name}: {f.line}" for f in shown]
        return "\n".join([*lines, *str(self.cause).strip()[:2000].splitlines()[1:10]])
