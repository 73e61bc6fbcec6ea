"""Several calls of an op's subject that are alive together, as they are in training and serving."""

import random
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..inputs.sample import Sample
from .guards import GuardedCopy, copy_into, fetched, guarded, guarded_copies
from .op_run import RETURNED, gradients, make_leaves
from .overlap import overlap
from .recomputing import recomputed

# The name of the sample that is judged. The others are only there to disturb it.
OWN = "own"
# In the exception of compiled code that has no graph for a call.
WOULD_RECOMPILE = "fail_on_recompile"

Checkpointing = Literal["torch", "imitated"] | None


@dataclass
class _Slot:
    """The memory of one set of inputs, and what the latest call on it gave."""

    inputs: dict[str, Tensor]
    needs_gradient: Sequence[str]
    unjudged: Sequence[str]
    holds: str = OWN
    is_tainted: bool = False  # it has held other values than the own
    leaves: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    grads: dict[str, Tensor] = field(default_factory=dict)


class CallSequence:
    """Its methods take and return plain data, so that a recording can stand in for it.

    Every forward on the own sample meets the same state of the global random generators.
    """

    def __init__(
        self,
        samples: Mapping[str, Sample],
        device: str,
        judged_on: str,
        forward: Callable[[Sample, Mapping[str, Tensor]], dict[str, Tensor]],
    ) -> None:
        self._samples, self._device, self._judged_on, self._forward = samples, device, judged_on, forward
        self._slots: dict[str, _Slot] = {}
        # If their addresses came back, a cache by address would seem to be a fault of some other kind.
        self._retired: list[dict[str, Tensor]] = []
        self._generators = _Generators(device)
        self._is_random: bool | None = None

    def place(self, slot: str, values: str, needs_gradient: Sequence[str], unjudged: Sequence[str]) -> None:
        """A sample's inputs, at addresses that no other slot has. The `unjudged` need a gradient that is not taken."""
        sample = self._samples[values]
        if slot in self._slots and self._slots[slot].is_tainted:
            self._retired.append(self._slots[slot].inputs)
        copies = guarded_copies(sample.tensors, sample.layouts, self._device, sample.kept_on_cpu)
        self._slots[slot] = _Slot(
            {name: copy.tensor for name, copy in copies.items()}, needs_gradient, unjudged, values
        )
        self._slots[slot].is_tainted = values != OWN

    def refill(self, slot: str, values: str, exceptions: Mapping[str, str]) -> None:
        """As a loader or a kernel writes: in place, and unseen by autograd. Some inputs come from other samples."""
        found = self._slots[slot]
        found.holds = values
        found.is_tainted |= values != OWN or bool(exceptions)
        for name, tensor in found.inputs.items():
            # A lazy tensor has no memory that `data` would share.
            target = tensor if tensor.device.type == "lazy" else tensor.data
            with torch.no_grad():
                copy_into(target, self._samples[exceptions.get(name, values)].tensors[name].to(tensor.device))

    def forward(self, slot: str, checkpointing: Checkpointing, withheld: Sequence[str]) -> None:
        """The subject gets None for the inputs that are `withheld`."""
        found = self._slots[slot]
        sample, passed = self._samples[found.holds], dict(found.inputs)
        leaves = make_leaves(passed, (*found.needs_gradient, *found.unjudged), sample.signature.writable)
        found.leaves = {name: leaves[name] for name in found.needs_gradient}
        call = partial(self._call, sample, passed | dict.fromkeys(withheld), checkpointing is not None)
        if self._is_random and found.holds == OWN:
            self._generators.restore()
        with guarded(self._device):
            if checkpointing == "torch":
                found.outputs = checkpoint(call, *passed.values(), use_reentrant=False)
            else:
                found.outputs = recomputed(call, self._generators.restore_torch) if checkpointing else call()
        if self._is_random is None:
            self._is_random = self._generators.have_moved()

    def _call(self, sample: Sample, inputs: Mapping[str, Any], is_repeatable: bool, *_: Tensor) -> dict[str, Tensor]:
        """A checkpoint is handed the tensors too, so that it keeps the random state of their device."""
        if is_repeatable:
            inputs = {**inputs, **{name: inputs[name].clone() for name in sample.signature.writable}}
        outputs = dict(self._forward(sample, inputs))
        for name in sample.signature.mutable:
            if outputs.get(RETURNED + name) is inputs[name]:
                del outputs[RETURNED + name]
            outputs[name] = inputs[name]
        return outputs

    def backward(self, slot: str, names: Sequence[str], retain_graph: bool) -> None:
        """From these outputs alone. Any sample but the own gets ones for its upstream gradients."""
        found = self._slots[slot]
        upstream = self._samples[OWN].upstream
        given = {key.path: values for key, values in upstream.given.items()}
        ends, incoming = [], []
        for name in names:
            if (out := found.outputs.get(name)) is not None and out.requires_grad:
                values = given[name].to(out.dtype) if found.holds == OWN else torch.ones_like(out)
                ends.append(out)
                incoming.append(GuardedCopy(values, upstream.layout_for(name, out.shape), out.device).tensor)
        with guarded(self._device):
            found.grads = gradients(ends, found.leaves, incoming, retain_graph=retain_graph)

    def outputs(self, slot: str) -> dict[str, Tensor]:
        """As they are now."""
        return {name: fetched(out, self._judged_on) for name, out in self._slots[slot].outputs.items()}

    def gradients(self, slot: str) -> dict[str, Tensor]:
        """As they are now, by input."""
        return {name: fetched(grad, self._judged_on) for name, grad in self._slots[slot].grads.items()}

    def is_random(self) -> bool:
        """Whether the first forward drew from a global generator."""
        return bool(self._is_random)

    def aliases(self, slot: str) -> list[tuple[str, str, bool]]:
        """Each output that shares memory with an input (True) or an earlier output (False), and the name of that."""
        found = self._slots[slot]
        return shared_memory(found.outputs, found.inputs)

    def shared_with(self, slot: str, other: str) -> list[str]:
        """The outputs that share memory with an output of the other call."""
        theirs = self._slots[other].outputs.values()
        return [name for name, out in self._slots[slot].outputs.items() if any(overlap(out, one) for one in theirs)]


def shared_memory(outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> list[tuple[str, str, bool]]:
    """Two views of one input are named once, as views of that input."""
    found: list[tuple[str, str, bool]] = []
    earlier: dict[str, Tensor] = {}
    for name, out in outputs.items():
        with_inputs = [(name, other, True) for other, tensor in inputs.items() if overlap(out, tensor)]
        found += with_inputs or [(name, other, False) for other, tensor in earlier.items() if overlap(out, tensor)]
        earlier[name] = out
    return found


def without_recompiling() -> AbstractContextManager[object]:
    """Compiled code raises where it would compile again.

    That takes seconds, and after eight times Dynamo would run the caller's function in eager torch, or refuse it.
    """
    return torch.compiler.set_stance(WOULD_RECOMPILE) if "torch._dynamo" in sys.modules else nullcontext()


class _Generators:
    """The state of the global random generators at one moment."""

    def __init__(self, device: str) -> None:
        module = getattr(torch, torch.device(device).type, None)
        self._module: Any = module if device != "cpu" and hasattr(module, "get_rng_state") else None
        self._device = device
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), self._torch_states()

    def _torch_states(self) -> list[Tensor]:
        on_device = [] if self._module is None else [self._module.get_rng_state(self._device)]
        return [torch.get_rng_state(), *on_device]

    def have_moved(self) -> bool:
        is_same = all(map(torch.equal, self._torch, self._torch_states())) and self._python == random.getstate()
        return not (is_same and all(map(np.array_equal, self._numpy, np.random.get_state())))

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self.restore_torch()

    def restore_torch(self) -> None:
        """These are all that a checkpoint restores."""
        torch.set_rng_state(self._torch[0])
        if self._module is not None:
            self._module.set_rng_state(self._torch[1], self._device)
