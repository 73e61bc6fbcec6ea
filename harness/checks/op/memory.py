"""How much memory a sample takes to judge. The figures are peaks that were measured, on failing samples too."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.sample import Sample
from ...numerics.formats import CPU, widened
from ...oracle.gradients import attach
from ...oracle.plain import PlainRun, TooLarge
from ...oracle.tracing import on, plainly
from ...plan.check import CaseCheck, Check
from ...spec.sizes import size_text
from ...subjects.op_run import gradients
from ...subjects.settings import default_device
from .reference import OpReference

# Bytes for an element of an input, of what the reference keeps alive, and of an output or a gradient.
_PER_INPUT = 16
_PER_LIVE = 70
_PER_RESULT = 120
_PER_RESULT_WITH_ENSEMBLE = 240
# Of a tensor that the subject takes or gives: the sample's, two for the guards, its gradient, and one intermediate.
_COPIES = 5
# The guards keep the position of each element of an input that is not contiguous.
_PER_POSITION = 16
# A plain run keeps only values, and perhaps their gradients.
_PER_PLAIN = 16
_PER_VALUE = 8
# To compare a result at full size, its sum is kept in fp32. An output has an upstream gradient too.
_PER_COMPARED_GRADIENT, _PER_COMPARED_OUTPUT = 4, 16


class Footprint(NamedTuple):
    """In elements."""

    inputs: int
    gradients: int
    outputs: int = 0
    live: int = 0  # the most that the reference keeps at one time
    largest: int = 0  # of the tensors that the reference makes
    saved: int = 0  # for its backward

    def to_judge(self, *, with_ensemble: bool) -> int:
        """In bytes. Without the whole ensemble, only what clearly passes gets a verdict."""
        per_result = _PER_RESULT_WITH_ENSEMBLE if with_ensemble else _PER_RESULT
        return _PER_INPUT * self.inputs + _PER_LIVE * self.live + per_result * (self.outputs + self.gradients)

    def least_limit(self) -> int:
        """The fewest bytes that `run_plainly` must be allowed."""
        return _PER_PLAIN * (self.inputs + self.live)

    def to_run_plainly(self) -> int:
        """In bytes, forward and backward. A step of that takes one gradient, and gives another."""
        in_backward = self.saved + 2 * self.largest + self.gradients if self.gradients else 0
        return _PER_VALUE * (self.inputs + max(self.live, in_backward))

    def to_emulate(self) -> int:
        """In bytes, for one emulated kernel beside the exact results."""
        return self.to_run_plainly() + _PER_VALUE * (self.largest + self.outputs + self.gradients)

    def for_more_rows(self, times: int, own: int) -> "Footprint":
        """At most, with so many times its rows. Those have `own` elements of the inputs."""
        more = (times - 1) * own
        made = (times * elements for elements in (self.outputs, self.live, self.largest, self.saved))
        return Footprint(self.inputs + more, self.gradients + more, *made)

    def plain_share_of(self, max_memory: int) -> int:
        """If a plain run on these inputs takes more bytes than this, they cannot be judged within that limit."""
        return _PER_PLAIN * (self.inputs + (max_memory - self.to_judge(with_ensemble=False)) // _PER_LIVE)


# By a sample's shapes and the limit on memory. None if it is beyond that limit by far.
Footprints = dict[object, Footprint | None]


def is_surely_small(sample: Sample, max_memory: int) -> bool:
    """Whether it would fit even if the op were an outer product of its inputs."""
    elements = sum(tensor.numel() for tensor in sample.tensors.values())
    return (elements // 2 + 2) ** 2 * _PER_RESULT_WITH_ENSEMBLE <= max_memory


def to_run(tensors: Iterable[Tensor], not_contiguous: Iterable[Tensor] = ()) -> int:
    """The bytes that a run of the subject takes for these inputs."""
    copies = sum(_COPIES * tensor.numel() * tensor.element_size() for tensor in tensors)
    return copies + sum(_PER_POSITION * tensor.numel() for tensor in not_contiguous)


def to_return(elements: int, dtype: torch.dtype) -> int:
    """The bytes that a run of the subject takes for outputs of so many elements."""
    return _COPIES * elements * dtype.itemsize


def to_compare(sample: Sample, outputs: int) -> int:
    """The bytes that its gradients, and outputs of so many elements, take beside a plain run of the reference."""
    return _PER_COMPARED_GRADIENT * footprint_of_inputs(sample).gradients + _PER_COMPARED_OUTPUT * outputs


def for_values(max_memory: int) -> int:
    """The limit at which `run_plainly` lets the values of a forward take so many bytes, and their gradients none."""
    return max_memory * (_PER_PLAIN // _PER_VALUE)


class PlainResult(NamedTuple):
    outputs: dict[str, Tensor]  # they can be differentiated
    leaves: dict[str, Tensor]
    footprint: Footprint
    mutated: dict[str, Tensor]
    masks_are_high: bool | None  # None unless it got such masks in place of those of a dropout

    def with_mutated(self) -> "PlainResult":
        """The new values of the inputs that the op overwrites count as outputs too."""
        return self._replace(outputs=self.outputs | self.mutated)

    def gradients(self, upstream: Mapping[str, Tensor]) -> dict[str, Tensor]:
        names = [name for name in upstream if self.outputs[name].requires_grad]
        device = next((leaf.device for leaf in self.leaves.values()), CPU)
        # A checkpoint or a custom backward runs the reference's code again, with its casts.
        with plainly(may_fuse=True), on(device), PlainRun(2**62, device, masks_are_high=self.masks_are_high):
            return gradients([self.outputs[name] for name in names], self.leaves, [upstream[name] for name in names])


def run_plainly(
    reference: OpReference,
    sample: Sample,
    max_memory: int,
    *,
    may_fuse: bool = False,
    masks_are_high: bool | None = None,
) -> PlainResult:
    """The reference's forward in float64, with no bounds, on the device where the sample lies.

    Raises `TooLarge` before it would take more memory. If it `may_fuse` attention, a check takes more than this.
    """
    known = footprint_of_inputs(sample)
    device = next((tensor.device for tensor in sample.tensors.values()), CPU)
    run = PlainRun(max_memory // _PER_PLAIN - known.inputs, device, masks_are_high=masks_are_high)
    if known.inputs * _PER_PLAIN > max_memory:
        raise TooLarge
    with torch.random.fork_rng(devices=[]), default_device("cpu"), plainly(may_fuse=may_fuse):
        reference.module(sample.names)
        inputs = {name: widened(tensor, device) for name, tensor in sample.tensors.items()}
        leaves = {name: attach(inputs[name]) for name in sample.signature.gradients}
        with on(device), run:
            outputs, mutated, _ = reference.outcome(sample, inputs)
    elements = sum(out.numel() for out in outputs.values())
    elements += sum(inputs[name].numel() for name in sample.signature.mutable)
    footprint = known._replace(outputs=elements, live=run.peak, largest=run.largest, saved=run.live)
    return PlainResult(outputs, leaves, footprint, mutated, masks_are_high if run.has_masks else None)


def try_plainly(reference: OpReference, sample: Sample, max_memory: int, *, may_fuse: bool = False) -> Footprint | None:
    """None if the reference raises for this sample, or would take more memory."""
    try:
        return run_plainly(reference, sample, max_memory, may_fuse=may_fuse).footprint
    except (Exception, TooLarge):
        return None


def footprint_of_inputs(sample: Sample) -> Footprint:
    """As much as is known without running anything."""
    inputs = sum(tensor.numel() for tensor in sample.tensors.values())
    return Footprint(inputs, sum(sample.tensors[name].numel() for name in sample.signature.gradients))


def refusal(check: Check, max_memory: int, why: str, needed: float = math.inf) -> str:
    option = "--max-memory" if isinstance(check, CaseCheck) else "max_memory"
    text = f"needs more than the limit of {size_text(max_memory)}, {why}; {option} raises the limit"
    if math.isinf(needed):
        return text
    unit, size = ("GiB", 2**30) if needed > 2**30 else ("MiB", 2**20)
    return f"{text}, and {math.ceil(needed / size)}{unit} should be enough"
