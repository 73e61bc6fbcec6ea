"""A private copy of an input on the subject's device, and the guard that tells whether it was written to."""

import math

import torch
from torch import Tensor

from ..inputs.layouts import Layout

# What lies around an input's elements. It is finite, so that reading it gives a wrong number and not NaN.
_CANARY = 77.0
# In elements: a whole vector or warp, and a multiple of any alignment that kernels ask for.
_MARGIN = 256
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    """The elements of a tensor on any device, in row-major order, as integers on the CPU."""
    tensor = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    return flat.view(_SAME_SIZE[flat.element_size()])


def to_cpu(tensor: Tensor) -> Tensor:
    """A copy that later writes cannot change."""
    return tensor.detach().to("cpu", copy=True)


class Placed:
    """Canaries follow every input. They also precede and fill a view that has gaps, whose offset is not zero then."""

    def __init__(self, values: Tensor, layout: Layout | None, device: str) -> None:
        self._values = values
        shape = values.shape if layout is None else layout.buffer
        size = math.prod(shape)
        start = _MARGIN if size > values.numel() else 0

        def view(memory: Tensor) -> Tensor:
            buffer = memory[start : start + size].view(shape)
            return buffer if layout is None else layout.view(buffer)

        # Around integers lies a valid one, so that a kernel that ignores strides does not index out of range.
        filler = _CANARY if values.is_floating_point() or not size else values.reshape(-1)[0].item()
        self._original = torch.full((start + size + _MARGIN,), filler, dtype=values.dtype)
        self._positions = slice(size) if layout is None else view(torch.arange(len(self._original))).reshape(-1)
        if values.is_complex():
            self._original[self._positions] = values.reshape(-1)
        else:
            # By its bits, since fp8 cannot be indexed.
            bits(self._original)[self._positions] = bits(values)
        self._memory = self._original.to(device, copy=True)
        self.tensor = view(self._memory).detach()
        self._header = self._current_header()

    def _current_header(self) -> tuple[object, ...]:
        tensor = self.tensor
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.device.type != "lazy" and tensor.data_ptr()

    def is_replaced(self) -> bool:
        """Whether the tensor now has another shape or other values, without a write to its memory, as after `t_()`."""
        header = self._current_header()
        return header != self._header and not (header[:2] == self._header[:2] and self.holds(self.tensor))

    def refilled(self, other: "Placed") -> "Placed":
        """This memory, with the contents of `other`, which has the same layout."""
        self._memory.copy_(other._memory)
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
        changed = (bits(self._memory) != bits(self._original)).view(len(self._original), -1).any(1)
        if not changed.any():
            return False, False
        inside = bool(changed[self._positions].any())
        changed[self._positions] = False
        return inside, bool(changed.any())
