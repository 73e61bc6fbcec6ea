"""Runs a random subject on a sample, and gives that sample the masks which it drew."""

from dataclasses import dataclass, replace

from torch import Tensor

from ....inputs.sample import Chance, Sample
from ....inputs.upstream import upstream_for
from ....numerics.formats import torch_dtype
from ....plan.check import Check, OutputKey
from ....plan.execution import Actor
from ....subjects.devices import is_fatal
from ...common.execute import Context, Skip
from ...result.faults import StageError
from ..reference import OpReference
from ..subject import OpSubject, Outputs, SubjectRun
from .model import MaskedReference
from .of_rows import MasksOfRows
from .reader import MaskReader, Shapes, doubt_matters, on_cpu
from .unseen import draws_unseen_masks
from .windows import Reading

# The probe's name. A recording whose protocol lacks it has no masks.
MASKS = "masks"
HOW_TO_GIVE = (
    "let the subject and the reference both return the mask, or take it as an input; or let the subject draw from "
    "torch's generator, or from an argument named seed"
)


@dataclass(frozen=True)
class Recovered:
    shapes: Shapes
    readings: list[Reading]
    is_backwards: bool  # a gradient showed them, and no output did

    @property
    def masks(self) -> list[Tensor]:
        return self.shapes.masks(self.readings)


class _Spoilt(Exception):
    """The run's backward raised when it was tried, and may not work again."""


class MaskRecovery:
    def __init__(self, context: Context, subject: OpSubject, reference: OpReference) -> None:
        self._context, self._subject, self._reference = context, subject, reference
        self._running, self._dtype = context.stages.running, torch_dtype(context.check.dtype)
        self.reader = MaskReader(context, subject, is_own_reference=reference.is_the_subject)
        self.is_random = False  # the reference has been seen to draw random numbers
        self.has_masks = False  # and those were masks
        self.latest: Recovered | None = None
        self.shapes: Shapes | None = None  # of the latest sample, if its reference draws masks and nothing else
        self._kept: tuple[str, Shapes] | None = None
        self._tries_backwards = True
        self._watched_replays: bool | None = None

    def draws_unseen_masks(self, sample: Sample, returned: list[OutputKey]) -> bool:
        with self._running(Actor.REFERENCE):
            return draws_unseen_masks(self._context.check, self._reference, sample.on("cpu"), returned)

    def turns_on(self, draws: bool) -> bool:
        """Whether that is the first sample on which the reference `draws`, which must then be run again."""
        if not draws or self.is_random or MASKS not in self._context.protocol.probes:
            return False
        if self._context.check.compares_devices:
            raise Skip("device", "each device draws its own random numbers, so their results cannot be compared")
        self.is_random = True
        return True

    def start(self, sample: Sample, junk: int) -> tuple[Sample, SubjectRun]:
        """The sample has no masks if they were not found."""
        self.latest = self.shapes = None
        # At NaN and infinity, a kernel that selects and one that multiplies by zero differ, and both are right.
        is_wanted = self.is_random and not sample.special
        seeded = replace(sample, chance=Chance(seed=seed_of(self._context.check, sample))) if is_wanted else sample
        with self._running(Actor.SUBJECT):
            run = self._subject.start(seeded, junk=junk)
        if not is_wanted:
            return sample, run
        drawn = self._subject.drawn()
        with self._running(Actor.REFERENCE):
            shapes = self._shapes(seeded.on("cpu"), run)
            if not shapes.model.shapes or shapes.model.other_use:
                return sample, run
            self.shapes, self.has_masks = shapes, True
            drawn = drawn if shapes.of_rows is None else shapes.of_rows.taken_from(drawn)
            try:
                self.latest, replays = self._recover(shapes, seeded.on("cpu"), run, drawn)
            except _Spoilt:
                self._tries_backwards = False
                return self.start(sample, junk)
            if self.latest is None or seeded.chance is None:
                return sample, run
            high = tuple(shapes.model.turned(self.latest.masks))
        return replace(seeded, chance=replace(seeded.chance, high=high, replays=replays)), run

    def _shapes(self, sample: Sample, run: SubjectRun) -> Shapes:
        # Lengths and masks among the inputs decide which outputs show which elements.
        whole = {
            name: values
            for name, values in sample.tensors.items()
            if not values.is_floating_point() or not values.dim()
        }
        sizes = [values.shape for values in sample.tensors.values()]
        rows = sample.rows and (sample.rows.indices.tolist(), sample.where.layout)
        key = repr((sample.names, sample.args, sizes, sample.signature.gradients, list(run.outputs), rows))
        if self._kept is not None and self._kept[0] == key:
            earlier = self._kept[1].sample.tensors
            if all(values.equal(earlier[name]) for name, values in whole.items()):
                return self._kept[1]
        of_sample = self._context.check, self._reference, sample, list(run.outputs)
        of_rows = None if sample.rows is None else MasksOfRows(*of_sample)
        self._kept = key, Shapes(sample, MaskedReference(*of_sample), self._dtype, of_rows)
        return self._kept[1]

    def _recover(
        self, shapes: Shapes, sample: Sample, run: SubjectRun, drawn: list[Tensor]
    ) -> tuple[Recovered | None, bool]:
        """Also whether another run on the sample would draw the same."""
        reader, outputs = self.reader, on_cpu(run.outputs)
        reader.confirm(shapes, sample, drawn, outputs)
        if (readings := reader.watched(shapes, drawn)) is not None:
            return Recovered(shapes, readings, False), self._draws_again(shapes, sample, drawn)
        if not shapes.model.elements or all(share in (0, 1) for share in shapes.model.shares):
            certain = [Reading(mask.flatten(), mask.flatten() | True) for mask in shapes.model.random()]
            return Recovered(shapes, certain, False), False
        offered = upstream_for(self._context.check, sample, outputs)
        upstream = {
            key: values for key, values in offered.items() if shapes.model.differentiable.get(key) == values.shape
        }
        replayed = reader.replayed(shapes, sample)
        is_backwards = any(showing.upstream for showing in shapes.showings)
        if replayed is not None and not doubt_matters(shapes, sample, replayed, upstream):
            return Recovered(shapes, replayed, is_backwards), True
        is_attention = any(showing.is_one_hot for showing in shapes.showings)
        wants_backwards = self._tries_backwards and is_attention and sample.where.typical
        if wants_backwards and (readings := self._from_backwards(shapes, sample, run, upstream)) is not None:
            return Recovered(shapes, readings, True), False
        readings = replayed or shapes.blank()
        if reader.from_results(shapes, sample, readings, outputs | self._gradients(run, upstream), upstream):
            return Recovered(shapes, readings, is_backwards), False
        return None, False

    def _from_backwards(
        self, shapes: Shapes, sample: Sample, run: SubjectRun, upstream: Outputs
    ) -> list[Reading] | None:
        try:
            return self.reader.from_backwards(shapes, sample, run, upstream)
        except StageError as error:
            if is_fatal(error.cause):
                raise
            raise _Spoilt from None

    def _draws_again(self, shapes: Shapes, sample: Sample, drawn: list[Tensor]) -> bool:
        """It is asked once, of masks that are too large to agree by chance."""
        if self._watched_replays is None and sum(min(int(mask.sum()), int((~mask).sum())) for mask in drawn) >= 16:
            with self._running(Actor.SUBJECT):
                self._subject.start(sample, "mask")
            again = self.reader.drawn(shapes)
            self._watched_replays = len(again) == len(drawn) and all(map(Tensor.equal, drawn, again))
        return bool(self._watched_replays)

    def _gradients(self, run: SubjectRun, upstream: Outputs) -> Outputs:
        if not upstream:
            return {}
        with self._running(Actor.SUBJECT):
            run.early_gradients = self._subject.backward(run, upstream)
        return on_cpu(run.early_gradients)


def seed_of(check: Check, sample: Sample) -> int:
    """Samples of the same sizes share it, and so mostly their masks."""
    return check.sample_seed(dict(sample.where.sizes or {}), MASKS)[0]
