"""What judging hands to the result builder."""

from dataclasses import dataclass, field
from typing import Literal

from ...numerics.formats import Mask
from ...plan.outputs import OutputKey
from ...results.records import Control, Sides
from ...verdict.records import Verdict
from ...verdict.symptoms import Symptoms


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


@dataclass(frozen=True)
class Judgement:
    """Of one well-formed output on one sample."""

    output: OutputKey
    verdict: Verdict
    faults: list[Fault]
    hints: list[str]
    # Narrows the verified elements to those that would expose a wrong answer.
    telling: Mask | None = None
    control: Control | None = None
    sides: Sides | None = None
