"""Cuts a tape down to the steps that one output needs, so that the ensemble emulates no others."""

from dataclasses import replace
from typing import Any

from .partial_sums import FEW_TERMS
from .stepwise import LAYER_NORM_STATISTICS
from .tape import Step, Tape

# With fewer elements in all its steps, a run's time is mostly that of its calls.
_LEAST_ELEMENTS = 2**17
# If every output is asked for after all, their tapes together may take so many times as long as the whole one.
_MOST_WORK = 1.5


def tapes_by_output(tape: Tape) -> dict[Any, Tape]:
    """Empty if the outputs are better played together."""
    if len(tape.outputs) < 2 or tape.work < _LEAST_ELEMENTS or _may_accumulate(tape):
        return {}
    tapes = {key: _pruned(tape, key) for key in tape.outputs}
    return tapes if sum(own.work for own in tapes.values()) <= _MOST_WORK * tape.work else {}


def _may_accumulate(tape: Tape) -> bool:
    """A partial sum is rounded if any step reads it. Without that step, it would pass for an accumulator's."""
    ops = (step.op for step in tape.steps)
    return sum(op.name.rstrip("_") in ("add", "sub") or op.expansion is not None for op in ops) >= FEW_TERMS


def _pruned(tape: Tape, key: Any) -> Tape:
    needed, steps = {tape.outputs[key].slot}, []
    for step in reversed(tape.steps):
        fills = [fill for fill in step.fills if fill[1] in needed]
        reads = {read.slot for read in step.reads}
        if fills or (step.may_write and reads & needed):
            steps.append(_shortened(replace(step, fills=fills, frees=list(reads - needed))))
            needed |= reads
    steps.reverse()
    alone = replace(tape, steps=steps, outputs={key: tape.outputs[key]})
    return replace(alone, backward_start=len(steps), gradient_keys=frozenset(), saved=frozenset())


def _shortened(step: Step) -> Step:
    """A layer norm's results each take steps of their own, which are spared where a result fills no slot."""
    used = [position for position, _, _ in step.fills]
    if step.op.name == "native_layer_norm" and 0 not in used:
        return replace(step, op=replace(step.op, name=LAYER_NORM_STATISTICS))
    if step.op.name == "native_layer_norm_backward":
        # A gradient that is not asked for has no position among the results.
        asked = [at for at, is_asked in enumerate(step.args[-1]) if is_asked]
        mask = [at in [asked[position] for position in used] for at in range(3)]
        fills = [(position, slot, place) for position, (_, slot, place) in enumerate(step.fills)]
        return replace(step, args=(*step.args[:-1], mask), fills=fills)
    return step
