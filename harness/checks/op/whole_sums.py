"""Compares the gradients that sum over all rows of a large sample, as a weight's does, at full size.

The reference's values can be added up group by group, but its bounds would take too long. So the tolerance is a coarse
one, from the errors that the subject has shown wherever it has passed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor

from ...inputs.rows import Group, Rows
from ...inputs.sample import Sample, Upstream
from ...inputs.upstream import upstream_for
from ...numerics.formats import widened
from ...oracle.plain import TooLarge
from ...plan.check import OutputKey
from ...plan.execution import Actor
from ...results.figures import percent
from ...subjects.settings import default_device
from ...verdict import sums
from ..common.execute import Context
from ..result.faults import Fault
from .memory import run_plainly
from .probes.base import Judged
from .reference import OpReference
from .subject import OpSubject, Outputs

# Where nothing shows how much a correct gradient errs, it fails only if it is so many times over its tolerance.
_SURELY_WRONG = 8


@dataclass
class _Seen:
    """In the parts of one sample, and in its smaller call."""

    part: Sample  # the first, which ran at full size
    names: list[str]  # of the inputs whose gradients no part has in full
    is_comparable: bool
    may_have_ties: bool = False
    noise_of_rows: list[float] = field(default_factory=list)
    noise_of_sums: dict[str, float] = field(default_factory=dict)


class WholeSums:
    """One lasts for a check. The reference must run on all rows, so only one sample of each shape is compared."""

    def __init__(self, context: Context, subject: OpSubject, reference: OpReference) -> None:
        self._context, self._subject, self._reference = context, subject, reference
        self._seen: _Seen | None = None
        self._shapes: set[object] = set()
        # By the name of the input.
        self._names: dict[str, None] = {}
        self._bounded: set[str] = set()  # in some part, or in a smaller call
        self._tolerances: dict[str, float] = {}

    def begin(self) -> None:
        """A sample."""
        self._seen = None

    def saw(self, sample: Sample, judged: Judged) -> None:
        """One of its parts, or its smaller call."""
        part, findings = judged.found.sample, judged.found.expected.findings
        if self._seen is None:
            # An upstream gradient that repeats would reach the undefined parts of other rows.
            has_undefined = any(entry.undefined for entry in self._context.check.settings.outputs.values())
            is_new = sample.where.typical and _shapes(sample) not in self._shapes
            self._seen = _Seen(part, _summed(sample, part), is_comparable=is_new and not has_undefined)
            self._names |= dict.fromkeys(self._seen.names)
        seen = self._seen
        self._bounded.update(key.path for key in judged.sound if key.is_gradient and key.path in seen.names)
        seen.may_have_ties |= findings.may_have_ties
        seen.is_comparable &= bool(seen.names) and not (findings.random_note or judged.is_random or judged.overflow)
        seen.is_comparable &= not findings.has_complex
        for key in judged.sound if seen.is_comparable else ():
            if not (got := judged.found.outputs[key]).is_floating_point():
                continue
            noise = sums.noise_of(got, judged.found.expected.values[key])
            if key.is_gradient and key.path in seen.names:
                seen.noise_of_sums[key.path] = max(noise, seen.noise_of_sums.get(key.path, 0.0))
            elif got.numel() > 1 and not part.cut_inputs and math.isfinite(noise):
                seen.noise_of_rows.append(noise)

    @property
    def is_due(self) -> bool:
        seen = self._seen
        if seen is None or self._context.builder.has_faults:
            return False
        return seen.is_comparable and bool(seen.noise_of_rows or seen.noise_of_sums)

    def compare(self, sample: Sample) -> None:
        assert self._seen is not None
        self._shapes.add(_shapes(sample))
        with self._context.log.optional():
            self._compare(self._seen)

    def finish(self) -> None:
        """Says how far each was judged. One that was not judged at all rules out a pass."""
        builder = self._context.builder
        self._seen = None
        if both := [name for name in self._tolerances if name in self._bounded]:
            builder.note(f"over all rows, {self._held_to(both)}")
        if coarse := [name for name in self._tolerances if name not in self._bounded]:
            builder.note(f"some gradients are too large for a tolerance of each element, so {self._held_to(coarse)}")
        if builder.has_faults:
            return
        left = [name for name in self._names if name not in self._tolerances]
        if in_part := [name for name in left if name in self._bounded]:
            builder.note(f"no sum over all rows was tried in {_listed(in_part)}")
        if never := [name for name in left if name not in self._bounded]:
            builder.cannot_pass(f"{_listed(never)} could not be judged at this size; raise the limit on memory")

    def _held_to(self, names: list[str]) -> str:
        tolerance = max(self._tolerances[name] for name in names)
        return f"only the rms error of {_listed(names)} was judged, with a tolerance of {percent(tolerance)}"

    def _compare(self, seen: _Seen) -> None:
        running = self._context.stages.running
        # A table of values takes no float64 copy of a large output.
        part = replace(seen.part.with_gradients(seen.names), upstream=Upstream("normal", is_tabulated=True))
        if part.rows is not None:
            part = replace(part, rows=replace(part.rows, repeats_upstream=True))
        with running(Actor.SUBJECT):
            run = self._subject.start(part, "sums")
        with running(Actor.REFERENCE), default_device("cpu"):
            upstream = upstream_for(self._context.check, part, run.outputs)
            try:
                totals = self._added_up(part, upstream)
            except TooLarge:
                return
        with running(Actor.SUBJECT):
            gradients = self._subject.backward(run, upstream)
        del run
        with running(Actor.REFERENCE):
            for key, got in gradients.items():
                self._judge(seen, key, got, totals.pop(key.path))

    def _added_up(self, part: Sample, upstream: Outputs) -> dict[str, sums.Sum]:
        """It drops the `upstream` gradients of the outputs that the reference does not differentiate."""
        whole = part.tensors if part.rows is None else part.rows.whole
        totals = {name: sums.Sum(whole[name]) for name in part.signature.gradients}
        for group, sample in _groups(part):
            plain = run_plainly(self._reference, sample, self._context.protocol.max_memory, may_fuse=True)
            plain = plain.with_mutated()
            for key in [key for key in upstream if not plain.outputs[key.path].requires_grad]:
                del upstream[key]
            for name, gradient in plain.gradients(_upstream_of(group, part.rows, upstream)).items():
                place = None if part.rows is None else part.rows.cut.place_of(name, group.indices)
                totals[name].add(gradient, place)
        return totals

    def _judge(self, seen: _Seen, key: OutputKey, got: Tensor, want: sums.Sum) -> None:
        builder, own_noise = self._context.builder, seen.noise_of_sums.get(key.path)
        noise = max([*seen.noise_of_rows, own_noise or 0.0])
        found = sums.compare(got, want, noise, _most_rows(seen.part), may_have_ties=seen.may_have_ties)
        if found is None:
            return
        builder.covers(key)
        self._tolerances[key.path] = max(found.share, self._tolerances.get(key.path, 0.0))
        if found.ratio <= 1:
            return
        if own_noise is None and (found.ratio < _SURELY_WRONG or found.may_vanish):
            builder.cannot_pass(f"{key} may be wrong over all rows: {found.flaw}; raise the limit on memory to be sure")
        else:
            kind = "accuracy" if math.isfinite(found.ratio) else "nonfinite"
            builder.admit(key, Fault(kind, key, f"{key} is wrong over all rows: {found.flaw}", ratio=found.ratio))


def _shapes(sample: Sample) -> object:
    return tuple(tensor.shape for tensor in sample.tensors.values())


def _listed(names: list[str]) -> str:
    return ", ".join(f"grad.{name}" for name in names)


def _summed(sample: Sample, part: Sample) -> list[str]:
    """The inputs whose gradients that part does not get, or gets only for its own rows' upstream gradients."""
    names = []
    for name in () if sample.special else sample.signature.gradients:
        if name not in part.signature.gradients or (part.rows is not None and name not in part.rows.cut.inputs):
            names.append(name)
    return names


def _most_rows(part: Sample) -> int:
    """Of any input, if all its dimensions but the last are rows."""
    whole = part.tensors if part.rows is None else part.rows.whole
    return max(math.prod(tensor.shape[:-1]) for tensor in whole.values())


def _groups(part: Sample) -> Iterator[tuple[Group, Sample]]:
    if (rows := part.rows) is None:
        yield Group(Tensor(), {}), part
        return
    for group in rows.groups:
        yield group, replace(part, tensors=rows.cut.take(rows.whole, group.indices), rows=None)


def _upstream_of(group: Group, rows: Rows | None, upstream: Outputs) -> dict[str, Tensor]:
    """The part's upstream gradients repeat over all rows. A group that adds nothing to a loss may have NaN for it."""
    found = {}
    for key, values in upstream.items():
        if rows is None:
            found[key.path] = widened(values, values.device)
        elif key.path not in group.losses:
            repeated = rows.cut.of_result(key, values, group.indices % len(rows.indices))
            found[key.path] = widened(repeated, values.device)
        elif share := group.losses[key.path].share:
            found[key.path] = values.double() * share
    return found
