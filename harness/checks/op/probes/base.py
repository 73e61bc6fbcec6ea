"""What every probe is given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ....inputs.sample import Sample
from ....plan.check import OutputKey
from ...common.execute import Context
from ..judge import Comparand, OpJudge, Overflow
from ..subject import OpSubject


@dataclass(frozen=True)
class Judged:
    """A sample that has been through the main loop."""

    drawn: Sample  # with the gradients that it has, whether or not they were judged
    found: Comparand
    sound: list[OutputKey]  # the well-formed outputs and gradients
    upstream: Mapping[OutputKey, Tensor]  # empty if no backward ran
    overflow: Overflow | None = None
    nonfinite_row: int | None = None  # outside the judged part of a large sample, and not finite in the subject


class Probe(ABC):
    """One lasts for a check. Recordings store the label that it gives to `subject.start`."""

    def __init__(self, context: Context, subject: OpSubject, judge: OpJudge) -> None:
        self.context, self.subject, self.judge = context, subject, judge

    @abstractmethod
    def after(self, judged: Judged) -> None:
        """Hands what it finds to the context's builder."""
