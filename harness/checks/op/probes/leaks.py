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
        context, sample, expected = self.context, judged.found.sample, judged.found.expected
        findings = expected.findings
        if findings.is_elementwise or not judged.is_within(_MOST_IF_DEEP if expected.is_deep else _MOST_ELEMENTS):
            return
        if findings.random_note or findings.left_torch or expected.spreads_nan:
            return
        found: list[Separation] = []
        with context.stages.running(Actor.REFERENCE), suppress(Unknowable):
            found = separations(context.check, Dependence(sample, expected, may_fuse=not judged.is_small))
        for separation in found:
            # Which gradients are exactly zero may differ between machines.
            with context.log.optional():
                try:
                    if self._shows_leak(judged, separation):
                        return
                except StageError as error:
                    # The subject may need exactly the values that it was given.
                    if is_fatal(error.cause):
                        raise

    def _shows_leak(self, judged: Judged, separation: Separation) -> bool:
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
                self.context.builder.fail(replace(fault, detail=detail, hint=_IF_RELATED, probe=LEAKS, setup=setup))
                return True
        return False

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
