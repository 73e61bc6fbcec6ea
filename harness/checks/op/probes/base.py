"""What every probe is given."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from ....inputs.sample import Sample
from ....plan.check import OutputKey
from ...common.compare import identical
from ...common.execute import Context
from ...result.faults import Fault
from ..judge import Comparand, OpJudge
from ..masks.recovery import MaskRecovery
from ..overflow import Overflow
from ..subject import OpSubject

# In elements of all inputs and outputs. A run of this size costs little more than one of a few elements.
SMALL = 2**16
# A size that is long enough for a vector body and a tail.
_LONG = 67


@dataclass(frozen=True)
class Judged:
    """A sample that has been through the main loop."""

    drawn: Sample  # with the gradients that it has, whether or not they were judged
    found: Comparand
    sound: list[OutputKey]  # the well-formed outputs and gradients
    upstream: Mapping[OutputKey, Tensor]  # empty if no backward ran
    overflow: Overflow | None = None
    nonfinite_row: int | None = None  # outside the judged part of a large sample, and not finite in the subject
    masks: MaskRecovery | None = None

    @property
    def is_random(self) -> bool:
        """Whether the reference draws random numbers, so that two calls may rightly differ."""
        findings = self.found.expected.findings
        return self.masks is not None and self.masks.is_random and bool(findings.has_mask or findings.random_note)

    @property
    def has_other_masks(self) -> bool:
        """Whether it is a dropout, and another run may draw other masks than this one was judged under."""
        sample = self.found.sample
        return sample.is_drawn_once or (self.is_random and sample.chance is None and self._draws_masks)

    @property
    def _draws_masks(self) -> bool:
        return self.masks is not None and self.masks.has_masks

    @property
    def is_small(self) -> bool:
        return self.is_within(SMALL)

    def is_within(self, elements: int) -> bool:
        """Whether it is a whole sample, with no more elements than that in its inputs and outputs."""
        sample = self.found.sample
        tensors = [*sample.tensors.values(), *self.found.expected.forward.values()]
        return sample.rows is None and sum(tensor.numel() for tensor in tensors) <= elements


class Probe(ABC):
    """One lasts for a check. Recordings store the label that it gives to `subject.start`."""

    # Others are not shown the samples of an op that draws random numbers.
    suits_random_ops = False

    def __init__(self, context: Context, subject: OpSubject, judge: OpJudge) -> None:
        self.context, self.subject, self.judge = context, subject, judge

    @abstractmethod
    def after(self, judged: Judged) -> None:
        """Hands what it finds to the context's builder."""

    def finish(self) -> None:  # noqa: B027
        """After the last sample."""

    def newly_wrong(self, judged: Judged, outputs: Mapping[OutputKey, Tensor]) -> list[Fault]:
        """Among the outputs and gradients of another run on that sample: those that miss, where the first run passed.

        The oracle is asked only about those whose bits differ.
        """
        first, faults = judged.found, []
        again = replace(first, outputs={**first.outputs, **outputs}, is_new=False)
        for key in judged.sound:
            if key not in outputs or identical(first.outputs[key], outputs[key]):
                continue
            if self.judge.has_passed(key, first.outputs[key]) and (fault := self.judge.fault_in(again, key)):
                faults.append(fault)
        return faults


class OnFewSamples(Probe):
    """Runs on a check's first sample, however large, and on its first small one that has a long size.

    The choice depends on no verdict, so a recording holds the same runs wherever it is verified. A saved failure's
    sample is the first of its replay.
    """

    wants_long = True

    def __init__(self, context: Context, subject: OpSubject, judge: OpJudge) -> None:
        super().__init__(context, subject, judge)
        self._has_any = self._has_typical = False
        self._has_long = not self.wants_long

    def after(self, judged: Judged) -> None:
        if self._takes(judged):
            self.probe(judged)

    def _takes(self, judged: Judged) -> bool:
        sample = judged.found.sample
        where = sample.where
        if sample.special or sample.repeats_forward or where.is_rescaled or where.input is not None:
            return False
        # Zeros or constants hide much, so a case that starts with those gets a typical sample too.
        if not self._has_any or (where.typical and not self._has_typical):
            self._has_any, self._has_typical = True, where.typical
            return True
        is_long = where.focus is not None and sample.names[where.focus] >= _LONG
        if self._has_long or not is_long or where.typical != self._has_typical or not judged.is_small:
            return False
        self._has_long = True
        return True

    @abstractmethod
    def probe(self, judged: Judged) -> None:
        """Hands what it finds to the context's builder."""
