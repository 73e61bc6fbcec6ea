"""Where a sample's batch lies, and into which other batches its rows may be put."""

import itertools
from collections.abc import Iterator, Sequence

from ...inputs.rows import Cut
from ...inputs.sample import Sample
from ...plan.check import CaseCheck, Check
from ...spec import grid

_MOST_CANDIDATES = 32
# A caller's batch that is a multiple of this may be so because the kernel has no code for a remainder.
_LEAST_TILE = 8


def candidate_cuts(check: Check, sample: Sample) -> Iterator[Cut]:
    """The batch is the leading dimension of the first input. A promise may name another, and tries later dimensions."""
    promise, signature = check.settings.batch_invariant, sample.signature
    first = promise if isinstance(promise, str) else next(iter(signature.slots), None)
    if first is None or not (keys := signature.tensors_of(first)):
        return
    shape = sample.tensors[keys[0]].shape
    for dim in range(max(len(shape) - 1, min(len(shape), 1)) if promise else int(len(shape) > 1)):
        if shape[dim] < 2:
            continue
        size = _written_size(check, first, dim)
        choices: list[Sequence[tuple[str, int] | None]] = []
        for name in signature.slots:
            for key in signature.tensors_of(name):
                dims = [at for at, length in enumerate(sample.tensors[key].shape) if length == shape[dim]]
                if key == keys[0]:
                    choices.append([(key, dim)])
                elif isinstance(size, str):
                    choices.append([(key, at) for at in dims if _written_size(check, name, at) == size] or [None])
                else:
                    choices.append([*((key, at) for at in dims), None])
        for choice in itertools.islice(itertools.product(*choices), _MOST_CANDIDATES):
            # The first entry is the one that sentences name.
            yield Cut(shape[dim], {keys[0]: dim} | dict(filter(None, choice)))


def _written_size(check: Check, name: str, dim: int) -> int | str | None:
    """As the case has it. None if there is no case, or a name there stands for several sizes."""
    spec = check.case.inputs.get(name) if isinstance(check, CaseCheck) else None
    if spec is None or spec.shape is None or dim >= len(spec.shape):
        return None
    size = spec.shape[dim]
    return size.lstrip("$") if isinstance(size, str) else size


def smaller_lengths(check: Check, sample: Sample, cut: Cut, wanted: Sequence[int]) -> list[int]:
    """Those nearest to `wanted` that the subject is meant for, as far as that is known."""
    key, dim = next(iter(cut.inputs.items()))
    name = next(name for name in sample.signature.slots if key in sample.signature.tensors_of(name))
    size = _written_size(check, name, dim)
    if isinstance(check, CaseCheck) and isinstance(size, str) and size in sample.where.free:
        case, point = check.case, grid.Point(sample.names, sample.where.free)
        lengths = [grid.limits(case, size).fit(length) for length in wanted]
        lengths = [length for length in lengths if grid.holds(case.where, point.resized({size: length}).names)]
    elif check.settings.batch_invariant:
        lengths = list(wanted)
    elif isinstance(check, CaseCheck):
        lengths = []
    else:
        lengths = list(wanted) if cut.length % _LEAST_TILE else [cut.length & -cut.length]
    return [length for length in dict.fromkeys(lengths) if 0 < length < cut.length]
