"""Finds the masks of a run of the subject.

There are three ways, which are tried in turn. A subject that draws its masks from torch is watched. One whose random
numbers can be repeated is run again, on inputs that show them. Otherwise the run's own results must show them,
or further backwards of it.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ....inputs.sample import Chance, Sample
from ....numerics.formats import Format, torch_dtype
from ....plan.check import OutputKey
from ....plan.execution import Actor
from ....subjects.devices import is_fatal
from ....subjects.guards import guarded_copies
from ...common.compare import same_bits
from ...common.execute import Context
from ...result.faults import StageError
from ..subject import OpSubject, Outputs, SubjectRun
from .model import MaskedReference
from .of_rows import MasksOfRows
from .showings import Showing, identity, row_carriers, showings_of
from .windows import Reading, Window, rms, windows_of

# Two runs that draw afresh agree by chance less often than 2 to the minus this.
_BITS_OF_AGREEMENT = 30
_MOST_REPEATS = 128
# A watched mask is the one in use if the outputs are so much nearer to it than to another.
_NEARER = 0.3
_LEAST_TO_CONFIRM = 32
_MOST_SUSPECTS = 8
_MOST_BACKWARDS = 16


@dataclass
class Shapes:
    """What holds for all samples that have the same shapes and arguments."""

    sample: Sample
    model: MaskedReference
    dtype: torch.dtype
    of_rows: MasksOfRows | None = None  # for a part of a large sample
    replayed: dict[str, list[Reading] | None] = field(default_factory=dict)  # by the layouts

    @cached_property
    def showings(self) -> list[Showing]:
        try:
            return showings_of(self.model, self.sample, self.dtype)
        except Exception:
            # The reference may need exactly the values that it was given.
            return []

    def blank(self) -> list[Reading]:
        return [Reading.blank(shape) for shape in self.model.shapes]

    def masks(self, readings: Sequence[Reading]) -> list[Tensor]:
        return [reading.kept.view(shape) for reading, shape in zip(readings, self.model.shapes, strict=True)]


class MaskReader:
    def __init__(self, context: Context, subject: OpSubject, *, is_own_reference: bool) -> None:
        self._context, self._subject, self._dtype = context, subject, torch_dtype(context.check.dtype)
        self.is_own = is_own_reference
        self._keeps_high: bool | None = None  # once the subject is known to use the masks that it takes from torch
        self.replays: bool | None = None

    def drawn(self, shapes: Shapes) -> list[Tensor]:
        """The masks that the latest run took from torch."""
        drawn = self._subject.drawn()
        return drawn if shapes.of_rows is None else shapes.of_rows.taken_from(drawn)

    def watched(self, shapes: Shapes, drawn: Sequence[Tensor]) -> list[Reading] | None:
        """From the masks that a run took from torch, if those can be trusted."""
        if (high := _fitted(drawn, shapes.model.shapes)) is None:
            return None
        if self.is_own:
            kept = shapes.model.turned(high)
        elif self._keeps_high is None:
            return None
        else:
            kept = [mask if self._keeps_high else ~mask for mask in high]
        return [Reading(mask.flatten(), torch.ones(mask.numel(), dtype=torch.bool)) for mask in kept]

    def confirm(self, shapes: Shapes, sample: Sample, drawn: Sequence[Tensor], outputs: Outputs) -> None:
        """A subject may draw numbers and then use them in another order, or for something else."""
        model = shapes.model
        is_open = self._keeps_high is None and not self.is_own and sample.where.ordinary
        if not is_open or model.elements < _LEAST_TO_CONFIRM or (high := _fitted(drawn, model.shapes)) is None:
            return
        for keeps_high in (True, False):
            masks = [mask if keeps_high else ~mask for mask in high]
            want = model.results(sample, masks, {})
            apart = distance(model.results(sample, model.random(), {}), want)
            off = min(distance(outputs, want), distance(outputs, model.results(sample, masks, {}, scales=False)))
            # All of a few elements may be kept, and then any order fits.
            is_mixed = all(min(int(mask.sum()), int((~mask).sum())) >= 3 for mask in masks)
            if is_mixed and off < _NEARER * apart:
                self._keeps_high = keeps_high

    def replayed(self, shapes: Shapes, sample: Sample) -> list[Reading] | None:
        """The masks of any run with this sample's seed and layouts."""
        names = repr(([layout and layout.name for layout in sample.layouts.values()], sample.signature.gradients))
        # A seed may be among the inputs.
        names += repr([values.tolist() for values in sample.tensors.values() if _may_be_seed(values)])
        if names not in shapes.replayed and self.replays is not False:
            shapes.replayed[names] = self._replayed(shapes, sample)
        found = shapes.replayed.get(names) if self.replays else None
        return found and [Reading(reading.kept.clone(), reading.known.clone()) for reading in found]

    def _replayed(self, shapes: Shapes, sample: Sample) -> list[Reading] | None:
        showings = [_like(showing, sample) for showing in shapes.showings]
        if not showings or not all(_fits_layouts(showing.sample) for showing in showings):
            return None
        first = self.shown(shapes, showings[:1])
        if first is None or not self._repeats(shapes, showings[0], first):
            return None
        return first if len(showings) == 1 else self.shown(shapes, showings)

    def _repeats(self, shapes: Shapes, showing: Showing, first: list[Reading]) -> bool:
        bits = 0.0
        for reading, share in zip(first, shapes.model.shares, strict=True):
            # By the likeliest mask, which keeps all or drops all.
            bits -= int(reading.known.sum()) * math.log2(max(share, 1 - share))
        runs = 1 if self.replays else math.ceil(_BITS_OF_AGREEMENT / max(bits, 1e-9))
        if runs > _MOST_REPEATS:
            return False
        for _ in range(runs):
            again = self.shown(shapes, [showing])
            if again is None or not all(map(_agree, first, again)):
                self.replays = False
                return False
        self.replays = True
        return True

    def shown(self, shapes: Shapes, showings: Sequence[Showing]) -> list[Reading] | None:
        """None if the subject refuses those inputs."""
        readings = shapes.blank()
        for showing in showings:
            try:
                with self._context.stages.running(Actor.SUBJECT):
                    run = self._subject.start(showing.sample, "mask")
                    results = self._subject.backward(run, showing.upstream) if showing.upstream else run.outputs
            except StageError as error:
                if is_fatal(error.cause):
                    raise
                return None
            for window in showing.windows:
                reading = readings[window.site]
                if not window.is_exact:
                    # One gradient may be zero by chance, so any that is not overrules it.
                    reading.known &= reading.kept
                window.read(on_cpu(results), self._dtype, reading)
        return readings

    def afresh(self, shapes: Shapes, sample: Sample, number: int) -> list[Reading] | None:
        """Of one more call, with nothing rewound and with other seed arguments. It may show only a part."""
        sample = replace(sample, chance=Chance(reseed=number))
        if self.is_own or self._keeps_high is not None:
            with self._context.stages.running(Actor.SUBJECT):
                self._subject.start(sample, "mask")
            if (watched := self.watched(shapes, self.drawn(shapes))) is not None:
                return watched
        plain = replace(sample, layouts={})
        return self.shown(shapes, [_like(showing, plain) for showing in shapes.showings[:1]])

    def from_backwards(
        self, shapes: Shapes, sample: Sample, run: SubjectRun, upstream: Mapping[OutputKey, Tensor]
    ) -> list[Reading] | None:
        """With an identity as the upstream gradient, the gradient of attention's values is its masked probabilities."""
        model, readings = shapes.model, shapes.blank()
        windows: list[Window] = []
        for key, dim in row_carriers(model, 0):
            shape = model.differentiable[key]
            if windows or key not in upstream or shape[dim] > _MOST_BACKWARDS * shape[-1]:
                continue
            for start in range(0, shape[dim], shape[-1]):
                given = {key: identity(shape, dim, start).to(upstream[key].dtype)}
                guess = windows[-1].index + shape[-1] * model.shapes[0][-1] if windows else None
                found = [window for window in windows_of(model, sample, 0, given, guess) if window.is_exact]
                if not found:
                    break
                with self._context.stages.running(Actor.SUBJECT):
                    # A backward that can run only once must raise here, and not in the real one.
                    for _ in range(1 if windows else 2):
                        grads = on_cpu(run.trial_backward(given))
                found[0].read(grads, self._dtype, readings[0])
                windows.append(found[0])
        return readings if windows and not doubt_matters(shapes, sample, readings, upstream, ()) else None

    def from_results(
        self,
        shapes: Shapes,
        sample: Sample,
        readings: list[Reading],
        results: Outputs,
        upstream: Mapping[OutputKey, Tensor],
    ) -> bool:
        """Completes the `readings` from a run's own outputs and gradients. False if a doubt that matters remains."""
        model = shapes.model
        windows: list[Window] = []
        for site, reading in enumerate(readings):
            for given in ({}, upstream) if upstream else ({},):
                if not reading.known.all():
                    found = windows_of(model, sample, site, given)
                    # On odd values a gradient may well be zero where the element is kept.
                    found = [window for window in found if window.is_exact or sample.where.ordinary]
                    for window in sorted(found, key=lambda window: not window.is_exact):
                        guess, was_guessed = reading.kept.clone(), any(other.site == site for other in windows)
                        window.read(results, self._dtype, reading)
                        if was_guessed:
                            reading.kept = torch.where(reading.known, reading.kept, guess)
                        windows.append(window)
        if any(not window.is_exact for window in windows):
            self._mend_by_outputs(shapes, sample, readings, results)
        if not windows:
            return False
        return not doubt_matters(shapes, sample, readings, upstream, [one.key for one in windows if one.is_exact])

    def _mend_by_outputs(self, shapes: Shapes, sample: Sample, readings: list[Reading], results: Outputs) -> None:
        """A gradient that cancelled to zero passes for a dropped element. The output at that place then stands out."""
        for reading in readings:
            masks = shapes.masks(readings)
            for key, want in shapes.model.results(sample, masks, {}).items():
                if key not in results or not want.numel() == results[key].numel() == len(reading.kept):
                    continue
                off = (results[key].double().flatten() - want.flatten()).abs()
                suspects = ~reading.kept & (off > Format.of(self._dtype).eps * (want.flatten().abs() + rms(want) / 8))
                for position in (off * suspects).topk(min(int(suspects.sum()), _MOST_SUSPECTS)).indices:
                    before = distance(results, shapes.model.results(sample, masks, {}))
                    reading.kept[position] = True
                    is_better = distance(results, shapes.model.results(sample, masks, {})) < before
                    reading.kept[position] = is_better
                    if not is_better:
                        break


def doubt_matters(
    shapes: Shapes,
    sample: Sample,
    readings: Sequence[Reading],
    upstream: Mapping[OutputKey, Tensor],
    guessed: Collection[OutputKey] | None = None,
) -> bool:
    """Whether the elements that are not known change any result, other than those from which they were `guessed`.

    If they were guessed at all, they hardly showed, and a change well below a rounding does not count.
    """
    if all(reading.known.all() for reading in readings):
        return False
    turned = [Reading(reading.kept ^ ~reading.known, reading.known) for reading in readings]
    first, second = (shapes.model.results(sample, shapes.masks(one), upstream) for one in (readings, turned))
    for key in first.keys() - set(guessed or ()):
        slack = Format.of(shapes.dtype).eps / 8 * rms(first[key]) if guessed is not None else 0.0
        if not torch.allclose(first[key].double(), second[key].double(), 0, slack, equal_nan=True):
            return True
    return False


def distance(got: Outputs, want: Outputs) -> float:
    """Over all the tensors that both have."""
    total = 0.0
    for key, values in want.items():
        if key in got and got[key].shape == values.shape:
            total += rms(got[key].double() - values.double()) ** 2 * values.numel()
    return math.sqrt(total)


def on_cpu(outputs: Mapping[OutputKey, Tensor]) -> Outputs:
    return {key: out.cpu() for key, out in outputs.items()}


def _fitted(drawn: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> list[Tensor] | None:
    if [mask.numel() for mask in drawn] != [math.prod(shape) for shape in shapes]:
        return None
    return [mask.reshape(shape) for mask, shape in zip(drawn, shapes, strict=True)]


def _agree(first: Reading, second: Reading) -> bool:
    return not ((first.kept ^ second.kept) & first.known & second.known).any()


def _may_be_seed(values: Tensor) -> bool:
    return not values.is_floating_point() and values.numel() <= 64


def _like(showing: Showing, sample: Sample) -> Showing:
    tensors = {
        name: sample.tensors[name] if _may_be_seed(values) else values
        for name, values in showing.sample.tensors.items()
    }
    return replace(showing, sample=replace(sample, tensors=tensors))


def _fits_layouts(sample: Sample) -> bool:
    """Not if some elements share their memory, as those of an expanded tensor do."""
    tensors, layouts = sample.tensors, sample.layouts
    if sample.rows is not None and any(sample.rows.layouts.values()):
        tensors, layouts = sample.rows.put_back(tensors), sample.rows.layouts
    laid_out = {name: values for name, values in tensors.items() if layouts.get(name) is not None}
    copies = guarded_copies(laid_out, layouts, "cpu")
    return all(same_bits(copies[name].tensor, values.cpu()) for name, values in laid_out.items())
