"""A private copy of an input on the subject's device, and the guard that tells whether it was written to."""

import math

import torch
from torch import Tensor

from ..inputs.layouts import Layout

# What lies between a strided input's elements. It is finite, so that reading it gives a wrong number and not NaN.
_CANARY = 77.0
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().reshape(-1).view(_SAME_SIZE[tensor.element_size()])


def to_cpu(tensor: Tensor) -> Tensor:
    """A copy that later writes cannot change. Leaving an accelerator waits for its kernels."""
    return tensor.detach().to("cpu", copy=True)


class Placed:
    def __init__(self, values: Tensor, layout: Layout | None, device: str) -> None:
        self._positions: Tensor | None = None
        self._values = self._original = values
        if layout is not None:
            size = math.prod(layout.buffer)
            self._positions = layout.view(torch.arange(size).view(layout.buffer)).reshape(-1)
            # Between integers lies a valid one, so that a kernel that ignores strides does not index out of range.
            filler = _CANARY if values.is_floating_point() else values.reshape(-1)[0].item()
            flat = torch.full((size,), filler, dtype=values.dtype)
            flat[self._positions] = values.reshape(-1)
            self._original = flat.view(layout.buffer)
        self._buffer = self._original.clone(memory_format=torch.contiguous_format).to(device)
        self.tensor = (self._buffer if layout is None else layout.view(self._buffer)).detach()

    def refilled(self, other: "Placed") -> "Placed":
        """This memory, with the contents of `other`, which has the same layout."""
        self._buffer.copy_(other._buffer)
        self._values, self._original = other._values, other._original
        return self

    def holds(self, tensor: Tensor | None) -> bool:
        """Whether `tensor` equals what was placed."""
        return (
            tensor is not None
            and tensor.dtype == self._values.dtype
            and torch.equal(tensor.detach().cpu(), self._values)
        )

    def written(self) -> tuple[bool, bool]:
        """Whether any of its own elements changed, and whether any memory between or around them did."""
        changed = _bits(self._buffer) != _bits(self._original)
        if not changed.any() or self._positions is None:
            return bool(changed.any()), False
        inside = bool(changed[self._positions].any())
        changed[self._positions] = False
        return inside, bool(changed.any())
