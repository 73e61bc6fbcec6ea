"""Shortens the tape of a backward that goes through a loop over slices.

For each `x[:, t]` that the loop reads or writes, autograd makes a tensor as large as `x`. A tape knows that only the
next step needs what is in that tensor, and so can spare it.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from . import private, slices
from .slices import Region
from .tape import Operand, Read, Step

_ALIAS = private.describe(torch.ops.aten.alias.default)


def shortened(steps: list[Step], regions: Mapping[int, Region]) -> list[Step]:
    """`regions` has, by its slot, each slice's gradient that was added to a total as such."""
    filled = {slot for step in steps for _, slot, _ in step.fills}
    found = steps[:1]
    for step in steps[1:]:
        joined = _addition(found[-1], step, regions) or _move(found[-1], step, filled)
        if joined is None:
            found.append(step)
        else:
            found[-1] = joined
    return found


def _addition(first: Step, second: Step, regions: Mapping[int, Region]) -> Step | None:
    """Of a slice's gradient to the total, without the zeros around it."""
    if first.op.name not in slices.OPS or second.op.name != "add":
        return None
    _, padded, _ = first.fills[0]
    totals = [read for read in second.reads if read.slot != padded]
    if padded not in regions or padded not in second.frees or len(totals) != 1:
        return None
    frees = [slot for slot in (*first.frees, *second.frees) if slot != padded]
    return replace(second, reads=[*totals, *first.reads], frees=frees, region=regions[padded])


def _move(first: Step, second: Step, filled: Collection[int]) -> Step | None:
    """In place of a copy whose original no later step reads. That must be `filled` anew in each play."""
    if first.op.name != "new_empty_strided" or second.op.name != "copy_":
        return None
    (original,), (_, copy, _) = first.reads, first.fills[0]
    is_whole = original.place is None and second.reads == [Read(copy, None, False), original]
    if not is_whole or original.slot not in filled or second.frees != [original.slot]:
        return None
    return replace(first, op=_ALIAS, args=(Operand(0),), kwargs={}, frees=second.frees)
