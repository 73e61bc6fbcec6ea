"""One run of an op's subject, forward and then backward, on private copies of a sample."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inputs.sample import Sample, upstream_name
from ..numerics.subclasses import values_of
from ..oracle.private import steps_of_backward
from ..plan.check import OutputKey, gradient_key, output_key
from .guards import Damage, GuardedCopy, fetched, guarded, guarded_copies

# Tensors by name to outputs by name.
Forward = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]

# In front of a name that is taken, as `out` is if the op may also overwrite an input called so.
RETURNED = "returned."
# The name of a result that stands alone.
ONLY_RESULT = "out"


class OpRun:
    """Its methods take and return plain data, so that a recording can stand in for it.

    The subject runs on `device`, and what it gives is copied to the device that it is `judged_on`.
    """

    def __init__(self, sample: Sample, device: str, judged_on: str, forward: Forward, junk: int = 0) -> None:
        self._sample, self._device, self._judged_on, self._junk = sample, device, judged_on, junk
        self._upstream: list[GuardedCopy] = []
        self._placed = guarded_copies(sample.tensors, sample.layouts, device, sample.kept_on_cpu)
        mutable = sample.signature.mutable
        passed = {name: placed.tensor for name, placed in self._placed.items()}
        leaves = make_leaves(passed, sample.signature.with_unjudged, sample.signature.writable)
        self._leaves = {name: leaves[name] for name in sample.signature.gradients}
        with guarded(device, junk):
            self._live = dict(forward(passed))
        for name in mutable:
            if self._live.get(RETURNED + name) is passed[name]:
                del self._live[RETURNED + name]
            self._live[name] = passed[name]

    def outputs(self) -> dict[str, Tensor]:
        return {name: self._fetched(output_key(name), out) for name, out in self._live.items()}

    def _fetched(self, key: OutputKey, tensor: Tensor) -> Tensor:
        return fetched(tensor, self._judged_on)

    def differentiable(self) -> list[str]:
        names = [name for name, out in self._live.items() if out.requires_grad]
        if not self._sample.signature.unjudged:
            return names
        return [name for name in names if _reaches(self._live[name], self._leaves.values())]

    def backward(self, upstream: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = {name: self._live[name] for name in upstream if name in self._live and self._live[name].requires_grad}
        for name, out in outputs.items():
            layout = self._sample.upstream.layout_for(name, out.shape)
            self._upstream.append(GuardedCopy(upstream[name].to(out.dtype), layout, out.device))
        with guarded(self._device, self._junk):
            grads = gradients(list(outputs.values()), self._leaves, [placed.tensor for placed in self._upstream])
        return {str(gradient_key(name)): self._fetched(gradient_key(name), grad) for name, grad in grads.items()}

    def trial_backward(self, upstream: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """It keeps the graph for the real one."""
        outputs = [self._live[name] for name in upstream]
        incoming = [upstream[name].to(self._live[name], copy=True) for name in upstream]
        with guarded(self._device, self._junk):
            found = torch.autograd.grad(outputs, list(self._leaves.values()), incoming, True, allow_unused=True)
        grads = {gradient_key(name): grad for name, grad in zip(self._leaves, found, strict=True) if grad is not None}
        return {str(key): self._fetched(key, grad) for key, grad in grads.items()}

    def damage(self) -> list[Damage]:
        signature, found = self._sample.signature, []
        writable = {name: self._placed[name] for name in signature.writable}
        for name, placed in self._placed.items():
            inside, outside = placed.written(writable.values())
            if (inside or placed.is_replaced()) and name not in writable:
                detail = f"the input {name} was overwritten, and is not listed in mutates or scratch"
                found.append(Damage("mutation", name, detail))
            if outside:
                found.append(Damage("overwrite", name, f"memory outside the view {name} was overwritten"))
        for placed in self._upstream:
            inside, outside = placed.written()
            # Autograd may hand the same tensor to another backward.
            name = upstream_name(signature.slots)
            if inside and not signature.scratch_upstream:
                detail = f"the backward wrote to its upstream gradient, and the case does not say scratch: [{name}]"
                found.append(Damage("mutation", name, detail))
            elif outside:
                found.append(Damage("overwrite", name, "the backward wrote outside its upstream gradient"))
        return found


def make_leaves(passed: dict[str, Tensor], names: Iterable[str], writable: Collection[str]) -> dict[str, Tensor]:
    """Makes those of the `passed` tensors differentiable, and gives the leaves that will get their gradients."""
    leaves = {}
    for name in names:
        if name in writable:
            # Autograd forbids writing to a leaf, so the op gets a tensor that was computed from one.
            leaves[name] = passed[name].detach().clone().requires_grad_()
            passed[name] = passed[name].detach().copy_(leaves[name])
        else:
            leaves[name] = passed[name].requires_grad_()
    return leaves


def _reaches(out: Tensor, leaves: Iterable[Tensor]) -> bool:
    """Whether a backward from that output would come to one of these."""
    reached = [out, *(getattr(step, "variable", None) for step in steps_of_backward([out]))]
    return any(leaf is tensor for leaf in leaves for tensor in reached)


def gradients(
    outputs: list[Tensor], leaves: Mapping[str, Tensor], upstream: list[Tensor], *, retain_graph: bool = False
) -> dict[str, Tensor]:
    """Of each leaf. One that autograd does not reach counts as zeros."""
    found: Sequence[Tensor | None] = [None] * len(leaves)
    if outputs:
        found = torch.autograd.grad(outputs, list(leaves.values()), upstream, retain_graph, allow_unused=True)
    grads = {}
    for (name, leaf), grad in zip(leaves.items(), found, strict=True):
        grads[name] = torch.zeros_like(leaf) if grad is None else grad.to_dense()
    return grads


def named_outputs(
    returned: Any, names: Sequence[str], taken: Collection[str], dtype: torch.dtype, *, may_be_fewer: bool = False
) -> dict[str, Tensor]:
    """`out`, or `out.0`, `out.1`, unless they have `names`. A mapping's or a dataclass's keys are names too.

    A Python float counts as a value of `dtype`. If the results `may_be_fewer` than the names, they take the first.
    """
    if dataclasses.is_dataclass(returned) and not isinstance(returned, type):
        returned = {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
    if isinstance(returned, Mapping):
        top = returned
    elif len(names) < 2 or returned is None:
        top = {names[0] if names else ONLY_RESULT: returned}
    else:
        results = returned if isinstance(returned, list | tuple) else [returned]
        if len(results) > len(names) or (len(results) < len(names) and not may_be_fewer):
            raise ValueError(f"outputs names {len(names)} results ({', '.join(names)}), but it returned {len(results)}")
        top = dict(zip(names, results, strict=False))
    outputs = {}
    for key, value in top.items():
        for name, tensor in _flatten(str(key), value, dtype):
            while name in outputs or name in taken:
                name = RETURNED + name
            outputs[name] = tensor
    return outputs


def _flatten(name: str, value: Any, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """torch's pytree would not do: it takes a subclass of dict or tuple for a leaf."""
    if isinstance(value, Tensor):
        yield name, values_of(value)
    elif isinstance(value, np.ndarray | np.generic):
        yield name, torch.from_numpy(np.array(value))
    elif isinstance(value, int | float):
        yield name, torch.tensor(value, dtype=dtype if isinstance(value, float) else None)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(f"{name}.{key}", item, dtype)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _held(name, value, frozenset())
    elif value is not None:
        raise TypeError(f"it returned a {type(value).__name__} as {name}, which is not a tensor")


def _held(name: str, value: Any, outer: frozenset[int]) -> Iterator[tuple[str, Tensor]]:
    """The tensors in an object such as a decoder's cache. What else it holds is no result."""
    if isinstance(value, Tensor):
        yield name, values_of(value)
    elif id(value) not in outer and not callable(value) and not isinstance(value, ModuleType):
        items = dict(enumerate(value)) if isinstance(value, list | tuple) else getattr(value, "__dict__", {})
        for key, item in (value if isinstance(value, Mapping) else items).items():
            yield from _held(f"{name}.{key}", item, outer | {id(value)})
