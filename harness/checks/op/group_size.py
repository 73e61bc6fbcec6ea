"""How many rows of a large sample the reference takes at a time, when it runs on all of them with no bounds."""

from dataclasses import replace

from ...inputs.sample import Sample
from ...numerics.formats import torch_dtype
from ..common.execute import Context
from . import memory
from .memory import Footprint
from .reference import OpReference


def group_size(context: Context, reference: OpReference, part: Sample, footprint: Footprint) -> int:
    """For the sample of that `part`, whose plain run has that footprint.

    Each group takes several passes over the weights, so it should have about as much work of its own. Large weights
    leave a part room for only a few rows.
    """
    rows = part.rows
    assert rows is not None
    size, own = len(rows.indices), sum(part.tensors[name].numel() for name in rows.cut.names)
    if rows.losses:
        return size
    room, times = _room(context, part, footprint), 1
    while times * (own + footprint.live) < footprint.inputs - own and times * size < rows.cut.inner.length:
        if footprint.for_more_rows(2 * times, own).to_emulate() > room:
            break
        times *= 2
    larger = min(times * size, rows.cut.inner.length)
    return larger if times > 1 and _fits(reference, part, larger, room) else size


def _room(context: Context, part: Sample, footprint: Footprint) -> int:
    """In bytes, beside the subject's run at full size and the sums."""
    assert part.rows is not None
    outputs = footprint.outputs * part.rows.cut.length // len(part.rows.indices)
    of_subject = memory.to_run(part.rows.whole.values()) + memory.to_return(outputs, torch_dtype(context.check.dtype))
    return context.protocol.max_memory - of_subject - memory.to_compare(part, 0)


def _fits(reference: OpReference, part: Sample, size: int, room: int) -> bool:
    """A reference may take the square of its rows, as one does that sends tokens to experts by a matmul."""
    assert part.rows is not None
    first = next(part.rows.groups(size))
    group = replace(part, tensors=part.rows.cut.take(part.rows.whole, first.indices), rows=None)
    footprint = memory.try_plainly(reference, group, room, may_fuse=True)
    return footprint is not None and footprint.to_emulate() <= room
