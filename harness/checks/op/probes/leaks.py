"""An output must not depend on what the reference's does not: a later token, another sequence, another batch row."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ....inputs.altered import SHIFT
from ....plan.check import OutputKey
from ....plan.execution import Actor
from ....subjects.devices import is_fatal
from ...common.compare import identical
from ...result.faults import Fault, StageError
from ..dependence import Dependence, Unknowable
from ..judge import Comparand
from ..separation import Separation, separations
from .base import Judged, OnFewSamples

LEAKS = "leaks"
# A few more runs of the reference are much beside the check of a simple op, and little beside that of a deep one.
_MOST_ELEMENTS, _MOST_IF_DEEP = 2**17, 2**20
# A running sum or an FFT mixes all positions, and cancels them again up to so much of its largest terms.
_CANCELLATION = 2.0**-22
_IF_RELATED = (
    "the harness changed those elements to find this; if the kernel counts on a relation among them, as among "
    "repeated heads, check a function that builds that input from its independent values"
)


class Leaks(OnFewSamples):
    def probe(self, judged: Judged) -> None:
        expected = judged.found.expected
        findings = expected.findings
        if findings.is_elementwise or not judged.is_within(_MOST_IF_DEEP if expected.is_deep else _MOST_ELEMENTS):
            return
        if findings.random_note or findings.left_torch or expected.spreads_nan:
            return
        # float32 takes half the time. It may only show that nothing leaks, and a recording must not depend on it.
        if expected.suits_float32 and not (judged.is_small or self.context.log.is_stored):
            found = self._separations(judged, torch.float32)
            if found is not None and self._leak(judged, found) is None:
                return
        if (fault := self._leak(judged, self._separations(judged, torch.float64) or [])) is not None:
            self.context.builder.fail(fault)

    def _separations(self, judged: Judged, precision: torch.dtype) -> list[Separation] | None:
        """None if the reference cannot show them in that precision."""
        context, first = self.context, judged.found
        with context.stages.running(Actor.REFERENCE), suppress(Unknowable):
            dependence = Dependence(first.sample, first.expected, may_fuse=not judged.is_small, precision=precision)
            return separations(context.check, dependence)
        return None

    def _leak(self, judged: Judged, found: list[Separation]) -> Fault | None:
        for separation in found:
            # Which gradients are exactly zero may differ between machines.
            with self.context.log.optional():
                try:
                    if (fault := self._leak_in(judged, separation)) is not None:
                        return fault
                except StageError as error:
                    # The subject may need exactly the values that it was given.
                    if is_fatal(error.cause):
                        raise
        return None

    def _leak_in(self, judged: Judged, separation: Separation) -> Fault | None:
        with self.context.stages.running(Actor.SUBJECT):
            outputs = self.subject.start(separation.sample, LEAKS).outputs
        for key, kept in separation.kept.items():
            first, got = judged.found.outputs.get(key), outputs.get(key)
            if first is None or got is None or (got.shape, got.dtype) != (kept.shape, first.dtype):
                continue
            if key not in judged.sound or identical(torch.where(kept, got, first), first):
                continue
            if (fault := self._fault(judged, separation, key, got)) is not None:
                detail = (
                    f"{key}{fault.index} changes with elements of {' and '.join(separation.changed)} on which the "
                    "reference's value does not depend, such as a later token, another sequence or another row"
                )
                setup = {"corner": separation.corner}
                return replace(fault, detail=detail, hint=_IF_RELATED, probe=LEAKS, setup=setup)
        return None

    def _fault(self, judged: Judged, separation: Separation, key: OutputKey, got: Tensor) -> Fault | None:
        """Bits may change for good reasons, so only a value that leaves its bound counts."""
        first, kept = judged.found, separation.kept[key]
        is_lost = ~kept & ~got.double().isfinite()
        if (is_lost & separation.outputs[key].isfinite()).any():
            # The new values lie outside the kernel's range, so it may underflow where they cancel only by mathematics.
            return None
        if is_lost.any():
            # They lie outside the op's own domain, and zero times their NaN is NaN anywhere.
            kept = kept & got.double().isfinite()
        peak = float(separation.outputs[key].abs().nan_to_num(0.0, 0.0).max())
        noise = _CANCELLATION * max(peak, 16 * SHIFT * first.expected.extent(key).rms)
        moved = kept & ~((got.double() - first.outputs[key].double()).abs() <= noise)
        if not self.newly_wrong(judged, {key: torch.where(moved, got, first.outputs[key])}):
            return None
        # A value may also stay the same while its bound grows, as a variance does when its inputs are shifted.
        with self.context.stages.running(Actor.REFERENCE):
            sample = separation.sample.forward_only()
            expected = first.expected.for_sample(self.context.check, sample)
        claimed = torch.where(moved, got, expected.outputs[key].to(got.dtype))
        fault = self.judge.fault_in(Comparand(sample, expected, False, {key: claimed}), key)
        return fault if fault is not None and fault.index is not None and moved[tuple(fault.index)] else None
