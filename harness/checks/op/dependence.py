"""Which elements of its inputs a reference depends on. Gradients suggest an answer, and other values test it."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...inputs.altered import has_structure, is_data, shuffled
from ...inputs.sample import Sample
from ...numerics.formats import is_narrow, widened
from ...oracle.plain import PlainRun
from ...oracle.private import steps_of_backward
from ...oracle.tracing import on, plainly
from ...plan.check import OutputKey
from ...subjects.devices import is_fatal
from ...subjects.guards import guarded_copies
from ...verdict.ratios import same
from .reference import OpExpectation
from .subject import Outputs

T = TypeVar("T")
Masks = dict[str, Tensor]


class Unknowable(Exception):
    """The reference does not run on other values, cannot be differentiated, or needs float64."""


class Dependence:
    """Runs the reference with no bounds. The tensors that it takes and gives are in `precision`, and on its device."""

    def __init__(
        self, sample: Sample, expected: OpExpectation, *, may_fuse: bool = False, precision: torch.dtype = torch.float64
    ) -> None:
        self.sample, self.expected, self.precision, self._may_fuse = sample, expected, precision, may_fuse
        self.tensors = self.widened(sample.tensors)
        self.names = changeable(sample)
        self._is_tracked = False

    def widened(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: widened(values, self.expected.device, self.precision) for name, values in tensors.items()}

    def outputs(self, changes: Mapping[str, Tensor]) -> Outputs:
        outputs = self._attempt(lambda: self._forward(self.tensors | dict(changes)))
        self._require_range(outputs)
        return outputs

    def unread(self, changes: Mapping[str, Tensor], *upstreams: Outputs) -> list[Masks]:
        """For each of these upstream gradients: the elements of the inputs whose gradient is zero."""
        tensors = self.tensors | dict(changes)
        try:
            return self._attempt(lambda: self._unread(tensors, self.names, upstreams))
        except Unknowable:
            # torch refuses to differentiate by some arguments, such as running statistics and class weights.
            names = [name for name in self.names if name in self.sample.signature.gradients]
            if names == self.names or not names:
                raise
        self.names = names
        return self.unread(changes, *upstreams)

    def gradients(self, changes: Mapping[str, Tensor], upstream: Mapping[OutputKey, Tensor]) -> dict[str, Tensor]:
        """Those that the sample asks for."""
        tensors = self.tensors | dict(changes)

        def work() -> dict[str, Tensor]:
            leaves = {name: tensors[name].detach().requires_grad_() for name in self.sample.signature.gradients}
            return _gradients(self._forward(tensors | leaves), leaves, upstream)

        return self._attempt(work)

    def unchanged(self, outputs: Outputs, before: Outputs) -> dict[OutputKey, Tensor]:
        """Up to the order of a sum in float64, which may change with the other rows."""
        if {key: out.shape for key, out in outputs.items()} != {key: out.shape for key, out in before.items()}:
            raise Unknowable
        return {key: out.isclose(before[key].to(out.dtype), 1e-11, 0) for key, out in outputs.items()}

    @functools.cached_property
    def own_outputs(self) -> Outputs:
        """The expectation's would not do, since it overrides the casts that these runs keep."""
        return self.outputs({})

    def _unread(self, tensors: Masks, names: Collection[str], upstreams: Sequence[Outputs]) -> list[Masks]:
        leaves = {name: tensors[name].detach().requires_grad_() for name in names}
        outputs = self._forward(tensors | leaves)
        if all(tensors[name] is values for name, values in self.tensors.items()):
            self.own_outputs = {key: out.detach() for key, out in outputs.items()}
        # A kernel may get a saved statistic that the reference computes anew. That is no padding.
        unused = _unused(leaves, outputs)
        found = []
        for upstream in upstreams:
            grads = _gradients(outputs, leaves, upstream)
            self._require_range(grads)
            masks = {name: grad == 0 for name, grad in grads.items()}
            found.append(masks | {name: torch.zeros_like(masks[name]) for name in unused})
        return found

    def _require_range(self, results: Mapping[Any, Tensor]) -> None:
        """What is not finite in float32 may be so in float64."""
        if self.precision != torch.float64 and not all(values.sum().isfinite() for values in results.values()):
            raise Unknowable

    def _forward(self, tensors: Mapping[str, Tensor]) -> Outputs:
        # A reference may write to any of its inputs.
        outputs = self.expected.unbounded_forward({name: values.clone() for name, values in tensors.items()})
        # Its casts are kept here, and torch has hardly any ops for fp8.
        return {key: out.double() if is_narrow(out.dtype) else out for key, out in outputs.items()}

    def _attempt(self, work: Callable[[], T]) -> T:
        """A reference that mixes dtypes runs only under a tracker, which widens them and is much slower."""
        device = self.expected.device
        for is_tracked in dict.fromkeys((self._is_tracked, True)):
            try:
                self.expected.prepare()
                tracker = PlainRun(2**62, device) if is_tracked else nullcontext()
                with plainly(may_fuse=self._may_fuse, precision=self.precision), on(device), tracker:
                    result = work()
            except Exception as error:
                if is_fatal(error) or isinstance(error, Unknowable):
                    raise
            else:
                self._is_tracked = is_tracked
                return result
        raise Unknowable


def _gradients(outputs: Outputs, leaves: Masks, upstream: Mapping[OutputKey, Tensor]) -> dict[str, Tensor]:
    if not (live := [key for key in upstream if outputs[key].requires_grad]):
        raise Unknowable
    weights = [upstream[key].to(outputs[key]) for key in live]
    ends = [outputs[key] for key in live]
    grads = torch.autograd.grad(ends, list(leaves.values()), weights, retain_graph=True, materialize_grads=True)
    return {name: grad.to_dense() for name, grad in zip(leaves, grads, strict=True)}


def _unused(leaves: Mapping[str, Tensor], outputs: Outputs) -> list[str]:
    """Those from which no step leads to any output."""
    steps = steps_of_backward(outputs.values())
    reached = {id(step.variable) for step in steps if hasattr(step, "variable")}
    return [name for name, leaf in leaves.items() if id(leaf) not in reached]


def irregular(mask: Tensor) -> Tensor:
    """An upstream gradient for those elements, under which no terms cancel, as a softmax's do under an even one."""
    steps = torch.arange(1, mask.numel() + 1, dtype=torch.float64, device=mask.device)
    return steps.sqrt_().mul_(1e3).frac_().add_(0.5).view(mask.shape).mul_(mask)


def changeable(sample: Sample) -> list[str]:
    """The inputs and parameters in which each element can take a value of its own."""
    signature = sample.signature
    buffers = set(signature.state) & set(signature.scratch)
    names = [name for name, values in sample.tensors.items() if name not in buffers and is_data(values)]
    names = [name for name in names if not has_structure(sample.tensors[name])]
    laid_out = [name for name, layout in sample.layouts.items() if layout is not None]
    if not laid_out:
        return names
    trial = {name: shuffled(sample.tensors[name], at) for at, name in enumerate(laid_out) if name in names}
    tensors = {name: trial.get(name, sample.tensors[name]) for name in laid_out}
    device = str(tensors[laid_out[0]].device)
    overlapping = set()
    for name, copy in guarded_copies(tensors, sample.layouts, device).items():
        if not same(copy.tensor.double(), tensors[name].to(device).double()).all():
            overlapping |= {name, *getattr(sample.layouts[name], "shared", ())}
    return [name for name in names if name not in overlapping]
