"""Notices a reference that draws a mask where torch cannot see it, and so is nothing to compare with."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from ....inputs.sample import Sample
from ....inputs.upstream import upstream_for
from ....plan.check import Check, OutputKey
from ..reference import OpReference
from .model import MaskedReference

UNSEEN = (
    "the reference draws a mask of its own in every call, and not from torch; give a reference that uses torch's "
    "dropout, or let both take the mask as an input"
)
_RUNS = 4
_LEAST_MOVED = 3


def draws_unseen_masks(check: Check, reference: OpReference, sample: Sample, returned: Sequence[OutputKey]) -> bool:
    """Whether the zeros of an output or a gradient move between calls, as those of a dropout do."""
    try:
        model = MaskedReference(check, reference, sample, returned)
        if model.shapes:
            return False
        upstream = upstream_for(check, sample, model.results(sample, [], {}))
        runs = [model.results(sample, [], upstream) for _ in range(_RUNS)]
    except Exception:
        return False
    return any(_zeros_move([run[key] for run in runs]) for key in runs[0])


def _zeros_move(runs: list[Tensor]) -> bool:
    """In both directions each time. Memory that was never written holds zeros too, and also huge or tiny values."""
    for first, second in itertools.pairwise(runs):
        if first.shape != second.shape or not first.is_floating_point():
            return False
        for one, other in ((first, second), (second, first)):
            is_ordinary = (other.abs() > 1e-6) & (other.abs() < 1e6)
            if int(((one == 0) & is_ordinary).sum()) < _LEAST_MOVED:
                return False
    return True
