"""What a subject keeps from one call must not change the next."""

from dataclasses import replace

import torch
from torch import Tensor

from .....inputs.undefined import Undefined
from .....numerics.formats import Format, has_fractions
from .....plan.check import OutputKey, output_key
from .....plan.execution import Actor
from ....common.compare import identical
from ....result.faults import Fault
from ...memory import run_plainly
from ...subject import Outputs
from .findings import Mechanism
from .samples import changing_floats, sharing_memory
from .trial import FIRST, Trial, raised_by, real

SAME_STORAGE = Mechanism(
    "same_storage",
    "state",
    "after new values were written to the memory of {inputs}",
    "the subject keeps something that it made from the old values, as a cache by address, identity or version does",
)
NEW_ADDRESS = Mechanism(
    "new_address",
    "state",
    "when the same values come at a new address",
    "the subject still reads the memory of an earlier call",
)
OTHER_SHAPE = Mechanism(
    "other_shape",
    "state",
    "after a call with another shape",
    "the subject keeps a workspace, a table or a setting that was made for that shape",
)
EARLIER_SHAPES = OTHER_SHAPE._replace(probe="earlier_shapes", when="after the calls with other shapes")
IGNORED = Mechanism(
    "ignored_values",
    "state",
    "when {inputs} has new values, though the reference's changes",
    "the subject uses what it kept of an earlier {inputs}, as a cache by shape or address does",
)

# Each takes one more forward.
_MOST_INPUTS = 8
# So many of the reference's elements must move by so much of their root mean square. No rounding hides that.
_MOVED_SHARE, _MOVED_BY = 0.1, 0.25


def new_address(trial: Trial, old: str, earlier: Outputs, new: str) -> Fault | None:
    """`old` holds the other values, which gave `earlier`. Only those were first seen where they can be overwritten."""

    def calls() -> Fault | None:
        trial.refill(old)
        trial.place(new, trial.other)
        trial.forward(new)
        if (fault := trial.fault_in(trial.outputs(new), earlier, trial.other)) is None:
            return None
        # A cache by address looks the same if the allocator has handed out an old one. This does not mend that.
        trial.refill(old, trial.other)
        trial.refill(new, trial.other)
        trial.forward(new)
        return None if trial.fault_in(trial.outputs(new), earlier, trial.other) else fault

    return NEW_ADDRESS.tried(trial, calls)


def same_storage(trial: Trial) -> Fault | None:
    """If it can, it names the one input whose new values are enough."""

    def after_changing(names: list[str], label: str) -> Fault | None:
        slot = f"new {label}"
        trial.place(slot)
        trial.refill(slot, other=names)
        if not trial.disturb(slot):
            return None
        trial.refill(slot)
        return SAME_STORAGE.tried(trial, lambda: trial.fault_in(trial.call(slot)), inputs=label, changed=names)

    fault = after_changing(list(trial.own.tensors), "its inputs")
    alone = (after_changing([name], name) for name in _separate(trial)[:_MOST_INPUTS])
    return fault and next(filter(None, alone), fault)


def other_shape(trial: Trial, slot: str) -> Fault | None:
    """The latest call had another shape."""

    def calls() -> Fault | None:
        trial.place(slot)
        return trial.fault_in(trial.call(slot))

    return OTHER_SHAPE.tried(trial, calls)


def ignored_values(trial: Trial) -> Fault | None:
    """What is kept by shape stays from the very first call, and so is right for the own sample."""
    floats = changing_floats(trial.own)
    for name in [name for name in _separate(trial) if name in floats][:_MOST_INPUTS]:
        found: list[OutputKey] = []
        raised_by(lambda: found.extend(_ignoring(trial, FIRST, name)))  # noqa: B023
        if found and _looks_at(trial, FIRST, name):
            return IGNORED.fault(Fault("state", found[0]), "stays the same", inputs=name, changed=[name])
        if found:
            trial.context.builder.note(f"the subject does not use {name}, so it must have its own copy of that")
    return None


def _separate(trial: Trial) -> list[str]:
    """The inputs that can get new values on their own."""
    own, other = trial.own, trial.samples[trial.other]
    shared = sharing_memory(own)
    return [name for name in own.tensors if name not in shared and other.tensors[name] is not own.tensors[name]]


def _ignoring(trial: Trial, slot: str, name: str) -> list[OutputKey]:
    """The outputs that should have changed, if none has."""
    trial.refill(slot, other=[name])
    trial.forward(slot)
    outputs, own = trial.outputs(slot), trial.own
    if not all(identical(out, trial.first[key]) for key, out in outputs.items()):
        return []
    # A kernel may know its mask, as a causal one does.
    if len(real(own.tensors[name]).cpu().unique()) == 2:
        return []
    changed = replace(own, tensors={**own.tensors, name: trial.samples[trial.other].tensors[name]})
    device, limit = trial.context.reference_device, trial.context.protocol.max_memory
    with trial.context.stages.running(Actor.REFERENCE):
        before, after = (run_plainly(trial.reference, one.forward_only().on(device), limit) for one in (own, changed))
        clear, moved = Undefined(trial.context.check, own.on(device)).cleared_where_it_fits, []
        for path, out in before.outputs.items():
            key = output_key(path)
            if key in outputs and _has_moved(clear(key, out), clear(key, after.outputs[path]), outputs[key].dtype):
                moved.append(key)
    moved = [key for key in moved if key in trial.trusted and real(outputs[key]).isfinite().all()]
    if not moved:
        return []
    # All of an output may be what rounding leaves of a difference, as is the divergence of a policy from itself.
    expected = trial.expectation(changed, {})
    return [key for key in moved if trial.clear_miss(changed, expected, outputs, key) is not None]


def _has_moved(before: Tensor, after: Tensor, dtype: torch.dtype) -> bool:
    """A change among values that underflow in `dtype`, as a long product does, cannot show there."""
    if before.shape != after.shape or not has_fractions(before) or not before.numel():
        return False
    size = before.abs().square().mean().sqrt().clamp(min=Format.of(dtype).tiny / _MOVED_BY)
    return bool(((after - before).abs() > _MOVED_BY * size).double().mean() >= _MOVED_SHARE)


def _looks_at(trial: Trial, slot: str, name: str) -> bool:
    """A wrapper around weights that were packed beforehand takes them only because its reference does."""
    trial.refill(slot)
    if raised_by(lambda: trial.forward(slot, withheld=[name])):
        return True
    return not all(identical(out, trial.first[key]) for key, out in trial.outputs(slot).items())
