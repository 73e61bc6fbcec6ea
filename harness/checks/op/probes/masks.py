"""Tests a dropout's masks: their rate, and that they differ between calls, rows and heads. It names what failed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....inputs.sample import Chance, Sample, Where
from ....plan.execution import Actor
from ....results.figures import percent
from ...common.execute import Context
from ...result.faults import Fault
from ..judge import OpJudge
from ..masks import statistics
from ..masks.diagnosis import Diagnosis
from ..masks.reader import Shapes, on_cpu
from ..masks.recovery import HOW_TO_GIVE, MaskRecovery
from ..masks.statistics import Repetition
from ..masks.unseen import UNSEEN
from ..masks.windows import Reading
from ..subject import OpSubject
from .base import Judged, Probe

RATE, SAME_CALLS, REPEATED = "dropout rate", "mask of each call", "mask's repetition"
LATER_MASK = "mask of a later call"

# With at most 120 tests for each, and for the further calls, chance fails under 1 check in 20,000.
_MOST_MASKS = 400
# Further calls draw so many elements, which tell a rate to about two points.
_ELEMENTS, _MOST_CALLS = 2**15, 128
_MOST_DIAGNOSES = 12
_LEAST_TO_INTERLEAVE = 64
_UNSCALED = (
    "the subject does not scale what it keeps by 1/(1-p), and as its own reference it cannot say whether it should; "
    "give a reference"
)
_OVERWRITTEN = "the backward uses the mask of a later forward: the seed or the mask is not kept with each call"


class Masks(Probe):
    suits_random_ops = True

    def __init__(self, context: Context, subject: OpSubject, judge: OpJudge) -> None:
        super().__init__(context, subject, judge)
        self._samples = self._left_out = self._tested = self._diagnoses = 0
        self._judged: dict[bool, bool] = {}  # whether any sample was, by whether it is ordinary
        self._seen: Shapes | None = None
        self._best: dict[tuple[float, ...], tuple[tuple[bool, bool, int], Shapes, Sample]] = {}  # by the rates
        self._found: set[str | None] = set()
        self._is_unsure = self._has_interleaved = False
        self._plain: Callable[[], bool] | None = None  # asks about a sample on which no mask was seen
        self._plain_elements = 0
        self._recovery: MaskRecovery | None = None

    def after(self, judged: Judged) -> None:
        recovery, sample = judged.masks, judged.found.sample
        if recovery is None:
            return
        if (shapes := recovery.shapes) is None:
            self._keep_if_largest(recovery, judged)
            return
        self._recovery = recovery
        self._samples += 1
        self._left_out += recovery.latest is None
        with self.context.stages.running(Actor.REFERENCE):
            self._remember(shapes, sample)
            is_ordinary = sample.where.ordinary
            self._judged[is_ordinary] = self._judged.get(is_ordinary) or recovery.latest is not None
            if (recovered := recovery.latest) is None:
                return
            has_failed = any(not self.judge.has_passed(key, judged.found.outputs[key]) for key in judged.sound)
            # A backward's mask stands for the forward's only if the outputs agree with it.
            self._is_unsure |= has_failed and recovered.is_backwards
            if not sample.where.typical:
                return
            if shapes is not self._seen and not self._is_unsure:
                self._seen = shapes
                self._test(shapes, [recovered.readings], sample.where)
            if has_failed:
                self._diagnose(judged, shapes, recovered.masks, recovered.is_backwards)
            elif shapes.model.elements >= _LEAST_TO_INTERLEAVE:
                self._interleave(judged)

    @property
    def _has_judged(self) -> bool:
        return self._judged.get(True, self._judged.get(False, False))

    def _keep_if_largest(self, recovery: MaskRecovery, judged: Judged) -> None:
        sample = judged.found.sample
        if judged.found.expected.is_self_contained:
            return
        elements = sum(values.numel() for values in sample.tensors.values())
        if sample.where.typical and sample.rows is None and self._plain_elements < min(elements, _ELEMENTS // 8):
            returned = [key for key in judged.found.outputs if not key.is_gradient]
            self._plain, self._plain_elements = partial(recovery.draws_unseen_masks, sample, returned), elements

    def _remember(self, shapes: Shapes, sample: Sample) -> None:
        """The further calls are made at the sizes that need the fewest, and are not much larger than that."""
        model, where = shapes.model, sample.where
        rank = (where.ordinary, where.is_contiguous, -abs(model.elements - _ELEMENTS // 4))
        rates = tuple(model.shares)
        if model.elements and (rates not in self._best or rank > self._best[rates][0]):
            self._best[rates] = rank, shapes, sample.on("cpu")

    def _interleave(self, judged: Judged) -> None:
        """Another forward runs between a forward and its backward, as the next layer's does."""
        sample = judged.found.sample
        if self._has_interleaved or sample.is_drawn_once or not judged.upstream:
            return
        self._has_interleaved = True
        with self.context.log.optional():
            with self.context.stages.running(Actor.SUBJECT):
                first = self.subject.start(sample, "mask first")
                self.subject.start(replace(sample, chance=Chance(reseed=1)), "mask later")
                grads = self.subject.backward(first, judged.upstream)
            for fault in self.newly_wrong(judged, grads)[:1]:
                self._fail_with(replace(fault, probe=LATER_MASK, detail=_OVERWRITTEN), sample.where)

    def _diagnose(self, judged: Judged, shapes: Shapes, masks: list[Tensor], is_backwards: bool) -> None:
        found = judged.found
        if self._diagnoses >= _MOST_DIAGNOSES or found.sample.where.input is not None:
            return
        self._diagnoses += 1
        diagnosis = Diagnosis(shapes.model, found.sample, masks, on_cpu(judged.upstream), on_cpu(found.outputs))
        failing = [key for key in judged.sound if not self.judge.has_passed(key, found.outputs[key])]
        failing = [key for key in failing if diagnosis.is_far(key)]
        # Gradients follow a wrong output.
        for key in [key for key in failing if not key.is_gradient] or failing:
            cause = (
                diagnosis.of_gradient(key)
                if key.is_gradient
                else diagnosis.of_output(key, is_backwards_mask=is_backwards)
            )
            if cause is not None:
                worst = self.judge.fault_in(found, key) or Fault("mask", key)
                self._fail_with(replace(worst, probe=cause[0], detail=cause[1]), found.sample.where)
                return

    def finish(self) -> None:
        builder = self.context.builder
        if self._recovery is None:
            if builder.has_faults and self._plain is not None and self._plain():
                builder.withdraw_faults(UNSEEN)
            return
        if self._left_out and not self._has_judged:
            builder.cannot_pass(f"the subject's dropout mask could not be recovered; {HOW_TO_GIVE}")
        elif self._left_out:
            builder.note(f"{self._left_out} of {self._samples} samples do not show their mask, and were not judged")
        for _, shapes, sample in [] if self._is_unsure else self._best.values():
            if self._recovery.reader.is_own and shapes.model.lacks_scale:
                builder.cannot_pass(_UNSCALED)
            if not all(share in (0, 1) for share in shapes.model.shares):
                self.context.stages.where = sample.where
                with self.context.stages.running(Actor.REFERENCE):
                    self._call_again(self._recovery, shapes, sample)

    def _call_again(self, recovery: MaskRecovery, shapes: Shapes, sample: Sample) -> None:
        calls: list[list[Reading]] = []
        known = 0
        while len(calls) < _MOST_CALLS and (known < _ELEMENTS or len(calls) % 2):
            readings = recovery.reader.afresh(shapes, sample, len(calls) + 1)
            if readings is None or not any(reading.known.any() for reading in readings):
                if self._has_judged:
                    self.context.builder.cannot_pass(f"the rate of its masks could not be tested; {HOW_TO_GIVE}")
                return
            calls.append(readings)
            known += sum(int(reading.known.sum()) for reading in readings)
        self._test(shapes, calls, sample.where, sample)

    def _test(self, shapes: Shapes, calls: Sequence[list[Reading]], where: Where, sample: Sample | None = None) -> None:
        """`sample` is given if the masks are those of further calls."""
        for site, (shape, share) in enumerate(zip(shapes.model.shapes, shapes.model.shares, strict=True)):
            self._tested += 1
            if share in (0, 1) or not math.prod(shape) or (sample is None and self._tested > _MOST_MASKS):
                continue
            kept = torch.stack([readings[site].kept.view(shape) for readings in calls])
            known = torch.stack([readings[site].known.view(shape) for readings in calls])
            name = "the mask" if len(shapes.model.shapes) == 1 else f"mask {site + 1}"
            rate, setup = 1 - share, {"site": site}
            is_fixed = sample is not None and statistics.repeats(kept, known, 0, 1, rate)
            if sample is not None and is_fixed:
                self._fail(SAME_CALLS, self._same_calls(name, sample), where, **setup)
                kept, known = kept[:1], known[:1]
            if (repetition := statistics.repetition(kept, known, rate)) is not None:
                detail = _repeated(name, shape, repetition)
                self._fail(REPEATED, detail, where, **setup, **repetition._asdict())
                continue
            dropped, trials = int((~kept & known).sum()), int(known.sum())
            low, high = statistics.passing_rates(trials, rate) if sample is not None else (0, 1)
            # Masks that repeat are not independent draws, so their rate has a wider spread.
            if statistics.is_wrong_rate(dropped, trials, rate) and REPEATED not in self._found:
                self._fail(
                    RATE, _wrong_rate(name, dropped / trials, trials, rate), where, **setup, rate=rate, trials=trials
                )
            elif sample is not None and trials and not is_fixed:
                self.context.builder.note(
                    f"{name} dropped {dropped / trials:.1%} of {trials} elements in {len(calls)} calls; "
                    f"under {low:.1%} or over {high:.1%} would have failed"
                )

    def _same_calls(self, name: str, sample: Sample) -> str:
        if self.subject.takes_seed(sample):
            return f"{name} is the same in every call, whatever the seed argument is"
        self.context.builder.hint("if the seed is fixed on purpose, pass it as an argument named seed")
        return f"{name} is the same in every call: the generator's seed or offset does not advance"

    def _fail(self, probe: str, detail: str, where: Where, **setup: Any) -> None:
        self._fail_with(Fault("mask", None, detail, probe=probe, setup=setup), where)

    def _fail_with(self, fault: Fault, where: Where) -> None:
        if fault.probe not in self._found:
            self._found.add(fault.probe)
            self.context.builder.fail(replace(fault, kind="mask", ratio=None, pooled=None), where)


def _wrong_rate(name: str, seen: float, trials: int, rate: float) -> str:
    detail = f"{name} has the wrong rate: it drops {seen:.1%} of {trials} elements, not {percent(rate)}"
    is_swapped = abs(seen - (1 - rate)) < abs(1 - 2 * rate) / 8
    return f"{detail}; p is taken for the chance to keep" if is_swapped else detail


def _repeated(name: str, shape: tuple[int, ...], repetition: Repetition) -> str:
    dim, period = repetition
    if dim is None or (period > 1 and dim == len(shape) - 1):
        return f"{name} repeats every {period} elements: the random offsets leave out the block's start"
    # A last dimension of 1 comes from channel dropout, whose second dimension is no head.
    if shape[-1] == 1 and len(shape) > 2:
        parts = {0: "sample of the batch", 1: "channel"}
    else:
        parts = {0: "sample of the batch", len(shape) - 2: "row", len(shape) - 1: "column"}
        parts |= {1: "head"} if len(shape) == 4 else {}
    part = parts.get(dim, "slice")
    how = f"is the same in every {part}" if period == 1 else f"repeats every {period} places"
    return f"{name} {how}, along dimension {dim} of {list(shape)}: the random offsets leave out that index"
