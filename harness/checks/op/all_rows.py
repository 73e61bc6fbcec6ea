"""What a large sample's parts leave out: its other rows, and the gradients that sum over all of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ...inputs.sample import Sample
from ...plan.check import OutputKey, gradient_key
from ...plan.execution import Actor
from ...results.figures import percent
from ...verdict.sums import Finding
from ..common.execute import Context
from ..result.faults import Fault
from .full_pass import Found, FullPass, has_unjudged_rows
from .probes.base import Judged
from .reference import OpReference
from .subject import OpSubject

_IF_RIGHT_ON_FEW = "that gradient is right on few rows, so look at how the chunks are added up, and at the later tiles"


@dataclass
class _Seen:
    """In the parts of one sample, and in its smaller call."""

    part: Sample  # the first, which ran at full size
    names: list[str]  # of the inputs whose gradients no part has in full
    is_comparable: bool
    has_decisions: bool = False
    has_ties: bool = False  # that can change a gradient which some call has
    followed: set[str] = field(default_factory=set)  # the inputs whose gradients some call has

    def may_have_ties(self, name: str) -> bool:
        """Only its own backward shows that a gradient does not depend on a decision."""
        return self.has_ties or (self.has_decisions and name not in self.followed)


class AllRows:
    """One lasts for a check. The reference must run on all rows, so only one sample of each shape is compared."""

    def __init__(self, context: Context, subject: OpSubject, reference: OpReference) -> None:
        self._context, self._subject, self._reference = context, subject, reference
        self._seen: _Seen | None = None
        self._shapes: set[object] = set()
        # By the name of the input.
        self._names: dict[str, None] = {}
        self._bounded: set[str] = set()  # in some part, or in a smaller call
        self._tolerances: dict[str, float] = {}
        self._unclear: set[str] = set()  # at some shape

    def begin(self) -> None:
        """A sample."""
        self._seen = None

    def saw(self, sample: Sample, judged: Judged) -> None:
        """One of its parts, or its smaller call."""
        part, findings = judged.found.sample, judged.found.expected.findings
        if self._seen is None:
            # An upstream gradient that repeats would reach the undefined parts of other rows.
            has_undefined = any(entry.undefined for entry in self._context.check.settings.outputs.values())
            has_loss_scale = sample.upstream.literal is not None
            is_new = sample.where.typical and (has_loss_scale or _shapes(sample) not in self._shapes)
            self._seen = _Seen(part, _summed(sample, part), is_comparable=is_new and not has_undefined)
            self._names |= dict.fromkeys(self._seen.names)
        seen = self._seen
        seen.has_decisions |= findings.has_decisions
        seen.has_ties |= judged.found.expected.ties.in_backward
        seen.followed.update(key.path for key in judged.sound if key.is_gradient)
        self._bounded |= seen.followed.intersection(seen.names)
        seen.is_comparable &= not (findings.random_note or judged.is_random or judged.overflow)

    @property
    def is_due(self) -> bool:
        seen = self._seen
        if seen is None or self._context.builder.will_fail:
            return False
        return seen.is_comparable and (bool(seen.names) or has_unjudged_rows(self._context, seen.part))

    def compare(self, sample: Sample, judge_rows: Callable[[list[int]], object]) -> None:
        """Judges the sums, and hands on the rows that look worse than those which have been judged."""
        seen, found = self._seen, None
        assert seen is not None
        tensors = sample.tensors
        summed = [name for name in seen.names if tensors[name].is_floating_point() and tensors[name].numel()]
        full_pass = FullPass(self._context, self._subject, self._reference, seen.part, summed)
        with self._context.log.optional():
            found = full_pass.run()
        if found is not None:
            self._judge_sums(full_pass, found, seen)
            if found.suspects:
                judge_rows(found.suspects)
            if names := ", ".join(map(str, found.compared)):
                self._context.builder.note(f"the other rows of {names} were compared too, and the worst were judged")
        # Only now, since a suspect row may make the sample start again.
        self._shapes.add(_shapes(sample))

    def _judge_sums(self, full_pass: FullPass, found: Found, seen: _Seen) -> None:
        with self._context.stages.running(Actor.REFERENCE):
            findings = {key: comparison.plain_finding() for key, comparison in found.sums.items()}
            noises = full_pass.emulated_noise([key for key in findings if findings[key] is None])
        for key, finding in findings.items():
            if finding is None and key not in noises:
                self._context.builder.cannot_pass(f"{key} may be wrong over all rows; raise the limit on memory")
            elif finding := finding or found.sums[key].beside(noises[key], may_have_ties=seen.may_have_ties(key.path)):
                self._add(key, finding)
            else:
                self._unclear.add(key.path)

    def finish(self) -> None:
        """Says how far each was judged. One that was not judged at all rules out a pass."""
        builder = self._context.builder
        self._seen = None
        self._tolerances = {name: share for name, share in self._tolerances.items() if name not in self._unclear}
        if both := [name for name in self._tolerances if name in self._bounded]:
            builder.note(f"over all rows, {self._held_to(both)}")
        if coarse := [name for name in self._tolerances if name not in self._bounded]:
            builder.note(f"some gradients are too large for a tolerance of each element, so {self._held_to(coarse)}")
        if builder.will_fail:
            return
        left = [name for name in self._names if name not in self._tolerances]
        if in_part := [name for name in left if name in self._bounded]:
            builder.note(f"no sum over all rows was judged in {_listed(in_part)}")
        if never := [name for name in left if name not in self._bounded]:
            builder.cannot_pass(f"{_listed(never)} could not be judged at this size; raise the limit on memory")

    def _held_to(self, names: list[str]) -> str:
        tolerance = max(self._tolerances[name] for name in names)
        return f"only the rms error of {_listed(names)} was judged, with a tolerance of {percent(tolerance)}"

    def _add(self, key: OutputKey, finding: Finding) -> None:
        builder = self._context.builder
        builder.covers(key)
        if finding.ratio <= 1:
            self._tolerances[key.path] = max(finding.share, self._tolerances.get(key.path, 0.0))
            return
        kind = "accuracy" if math.isfinite(finding.ratio) else "nonfinite"
        detail = f"{key} is wrong over all rows: {finding.flaw}"
        hint = _IF_RIGHT_ON_FEW if key.path in self._bounded else ""
        builder.admit(key, Fault(kind, key, detail, ratio=finding.ratio, pooled="rms", hint=hint))


def _shapes(sample: Sample) -> object:
    return tuple(tensor.shape for tensor in sample.tensors.values())


def _listed(names: list[str]) -> str:
    return ", ".join(f"grad.{name}" for name in names)


def _summed(sample: Sample, part: Sample) -> list[str]:
    """The inputs whose gradients that part does not get, or gets only for its own rows' upstream gradients."""
    names = []
    for name in () if sample.special else sample.signature.gradients:
        if name not in part.signature.gradients or (part.rows and not part.rows.cut.separates(gradient_key(name))):
            names.append(name)
    return names
