"""One run of an op's subject, forward and then backward, on private copies of a sample."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..inputs import layouts
from ..inputs.sample import UPSTREAM, Sample
from .placed import Placed, to_cpu
from .poison import guarded

# Tensors by name to outputs by name.
Forward = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]


class OpRun:
    """Its methods take and return plain data, so that a recording can stand in for it."""

    def __init__(self, sample: Sample, device: str, forward: Forward, junk: int = 0) -> None:
        self._sample, self._device, self._junk = sample, device, junk
        self._upstream: list[Placed] = []
        self._placed = {
            name: Placed(values, sample.layouts.get(name), device) for name, values in sample.tensors.items()
        }
        passed = {name: placed.tensor for name, placed in self._placed.items()}
        self._leaves: dict[str, Tensor] = {}
        for name in sample.gradients:
            if name in sample.mutable:
                # Autograd forbids writing to a leaf, so the op gets a tensor that was computed from one.
                self._leaves[name] = passed[name].clone().requires_grad_()
                passed[name].copy_(self._leaves[name])
            else:
                self._leaves[name] = passed[name].requires_grad_()
        with guarded(device, junk):
            self._live = {**forward(passed), **{name: passed[name] for name in sample.mutable}}

    def outputs(self) -> dict[str, Tensor]:
        return {name: to_cpu(out) for name, out in self._live.items()}

    def differentiable(self) -> list[str]:
        return [name for name, out in self._live.items() if out.requires_grad]

    def backward(self, upstream: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The gradient of each input. One that autograd does not reach counts as zeros."""
        outputs = {name: self._live[name] for name in upstream if name in self.differentiable()}
        for name, out in outputs.items():
            layout = layouts.LAYOUTS[self._sample.upstream_layout](tuple(out.shape))
            self._upstream.append(Placed(upstream[name].to(out.dtype), layout, str(out.device)))
        with guarded(self._device, self._junk):
            grads = gradients(list(outputs.values()), self._leaves, [placed.tensor for placed in self._upstream])
        return {name: to_cpu(grad) for name, grad in grads.items()}

    def damage(self) -> list[tuple[str, str, str]]:
        """The kind, the input and a description of each write that the case does not allow."""
        found = []
        for name, placed in self._placed.items():
            inside, outside = placed.written()
            if (inside or placed.is_replaced()) and name not in (*self._sample.mutable, *self._sample.scratch):
                found.append(("mutation", name, f"the input {name} was overwritten, and is not listed in mutates"))
            if outside:
                found.append(("overwrite", name, f"memory outside the view {name} was overwritten"))
        for inside, outside in (placed.written() for placed in self._upstream):
            if inside or outside:
                # Autograd may hand the same tensor to another backward.
                found.append(
                    ("mutation" if inside else "overwrite", UPSTREAM, "the backward wrote to its upstream gradient")
                )
        return found


def gradients(outputs: list[Tensor], leaves: Mapping[str, Tensor], upstream: list[Tensor]) -> dict[str, Tensor]:
    found = torch.autograd.grad(outputs, list(leaves.values()), upstream, allow_unused=True) if outputs else None
    return {
        f"grad.{name}": torch.zeros_like(leaf) if grad is None else grad.to_dense()
        for (name, leaf), grad in zip(leaves.items(), found or [None] * len(leaves), strict=True)
    }
