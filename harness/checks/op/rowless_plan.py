"""Plans the check of a large sample that has no independent rows, or none that fit with their bounds.

A smaller call gets the bounds. At full size, the reference has only to fit as it does in a hand-written test.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ...inputs.rows import Cut
from ...inputs.sample import Sample
from . import memory
from .costs import Costs
from .fewer_tokens import with_fewer_tokens
from .memory import Footprint
from .row_plans import Unaffordable
from .smaller_call import TwoCalls

_WHOLE = Cut(1, {})
# Each takes a run of the reference.
_MOST_GROUPS = 1024


class RowlessPlan(NamedTuple):
    calls: TwoCalls
    groups: Cut  # at full size, the reference takes one of these rows at a time
    affords_emulation: bool  # of such a row


def plan_rowless(costs: Costs, sample: Sample, refusal: Unaffordable) -> RowlessPlan:
    """After that `refusal` to judge it by rows. Raises `Unaffordable` too."""
    outputs = costs.check.settings.outputs.values()
    if refusal.coarse is None or any(output.undefined or output.quantisation for output in outputs):
        raise refusal
    cuts = itertools.chain([_WHOLE], (cut for cut in refusal.coarse if cut.length <= _MOST_GROUPS))
    if (found := _groups(costs, sample, cuts)) is None:
        raise Unaffordable(f"{refusal}; even a plain run of the reference in float64 needs more", refusal.needed)
    if (calls := with_fewer_tokens(costs, sample)) is None:
        raise Unaffordable(f"{refusal}; no call with fewer tokens can take its place", refusal.needed)
    return RowlessPlan(calls, *found)


def _groups(costs: Costs, sample: Sample, cuts: Iterable[Cut]) -> tuple[Cut, bool] | None:
    """The first of whose rows an emulated kernel has room for one, or else the reference has."""
    room = costs.max_memory - costs.to_run(sample)
    without_emulation = None
    for cut in cuts:
        row = replace(sample, tensors=cut.first_rows(sample.tensors, 1))
        # An emulated kernel takes the steps of an attention, for which torch's own kernel needs no memory.
        stepwise = _footprint(costs, row, room, may_fuse=False)
        footprint = stepwise or _footprint(costs, row, room, may_fuse=True)
        if footprint is None:
            continue
        left = room - memory.to_compare(sample, footprint.outputs * cut.length)
        if stepwise is not None and stepwise.to_emulate() <= left:
            return cut, True
        if without_emulation is None and footprint.to_run_plainly() <= left:
            without_emulation = cut, False
    return without_emulation


def _footprint(costs: Costs, row: Sample, room: int, *, may_fuse: bool) -> Footprint | None:
    """None unless its forward and backward fit."""
    footprint = memory.try_plainly(costs.reference, row, memory.for_values(room), may_fuse=may_fuse)
    return footprint if footprint is not None and footprint.to_run_plainly() <= room else None
