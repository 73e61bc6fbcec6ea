"""The guards on a subject's memory: canaries around a private copy of each input, and junk in fresh memory.

With junk, an unwritten output cannot be right by luck. torch's deterministic mode fills memory too, but swaps kernels.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..numerics.formats import has_fractions
from ..numerics.memory import copied
from ..spec.layouts import Layout
from . import devices, private

# What lies around an input's elements. It is finite, so that reading it gives a wrong number and not NaN.
_CANARY = 77.0
# In elements: a whole vector or warp, and a multiple of any alignment that kernels ask for.
_MARGIN = 256
_WORD = torch.int64
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# What torch's CPU allocator fills with. It is NaN in fp32, and its upper half is NaN in both 16-bit formats.
JUNK = 0x7FEDBEEF
_CPU_MEMORY = ("cpu", "lazy")


def bits(tensor: Tensor) -> Tensor:
    """The elements of a tensor in row-major order, as integers."""
    tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    return flat.view(_SAME_SIZE[flat.element_size()])


def fetched(tensor: Tensor, device: str) -> Tensor:
    """A copy that later writes cannot change."""
    return copied(tensor.detach(), device, tensor.dtype)


class Damage(NamedTuple):
    """A write that the subject was not allowed."""

    kind: str  # `mutation` of a tensor's own elements, or `overwrite` of the memory around them
    name: str  # of that tensor
    detail: str


class _Place(NamedTuple):
    """Where a tensor lies in the memory that holds it and its canaries."""

    start: int
    end: int
    buffer: tuple[int, ...]
    layout: Layout | None

    def view(self, memory: Tensor) -> Tensor:
        buffer = memory[self.start : self.end].view(self.buffer)
        return buffer if self.layout is None else self.layout.view(buffer)


class GuardedCopy:
    """Canaries follow every input. They also precede and fill a view that has gaps, whose offset is not zero then.

    The copy is on `device`, and is compared with its original on the device of `values`.
    """

    def __init__(
        self, values: Tensor, layout: Layout | None, device: str | torch.device, beside: "GuardedCopy | None" = None
    ) -> None:
        """`beside` is an earlier copy whose layout has the same buffer. The two then share their memory."""
        self._values = values
        shape = values.shape if layout is None else layout.buffer
        start = _MARGIN if layout is not None and layout.has_gaps else 0
        if beside is not None:
            start = beside._place.start
        end = start + math.prod(shape)
        place = _Place(start, end, shape, layout)
        self._place: _Place = place
        # A whole number of words, which are compared much faster than elements.
        self._length = end + _MARGIN + -end % _WORD.itemsize
        # Only one that has a layout is kept. A contiguous one is quick to make again, if it is needed at all.
        self._kept: Tensor | None = None
        if layout is not None:
            self._kept = _canaries(self._length, values) if beside is None else beside._original()
            copy_into(place.view(self._kept), values)
        if beside is None:
            self._memory: Tensor = self._original().to(device, copy=layout is not None)
            self._occupied: list[_Place] = []
            self.tensor = place.view(self._memory).detach()
        else:
            self._memory, self._occupied = beside._memory.copy_(self._original()), beside._occupied
            # Unlike `detach`, this does not let autograd take a write to one input for a write to the other.
            self.tensor = place.view(self._memory).data
        self._occupied.append(place)
        self._has_address = self.tensor.is_cpu or self.tensor.device.type != "lazy"
        self._header = self._current_header()

    def _original(self) -> Tensor:
        """What the memory held at first."""
        if self._kept is not None:
            return self._kept
        return torch.cat([self._values.flatten(), _margin(self._length - self._values.numel(), self._values)])

    def _current_header(self) -> tuple[object, ...]:
        tensor = self.tensor
        return tensor.dtype, tensor.shape, tensor.stride(), self._has_address and tensor.data_ptr()

    def is_replaced(self) -> bool:
        """Whether the tensor now has another shape or other values, without a write to its memory, as after `t_()`."""
        header = self._current_header()
        return header != self._header and not (header[:2] == self._header[:2] and self.holds(self.tensor))

    def refilled(self, other: "GuardedCopy") -> "GuardedCopy":
        """This memory, with the contents of `other`, which has the same layout."""
        self._memory.copy_(other._memory)
        self._values, self._kept = other._values, other._kept
        return self

    def holds(self, tensor: Tensor | None) -> bool:
        """Whether `tensor` equals what was placed."""
        if tensor is None or tensor.dtype != self._values.dtype:
            return False
        found, placed = tensor.detach().to(self._values.device), self._values
        # torch cannot compare every 8-bit format.
        return torch.equal(*(one.view(torch.uint8) if one.itemsize == 1 else one for one in (found, placed)))

    def written(self, writable: Iterable["GuardedCopy"] = ()) -> tuple[bool, bool]:
        """Whether any of its own elements changed, and whether any memory between or around the inputs did.

        What it shares with one of the `writable` inputs may change.
        """
        now, before = self._memory.to(self._values.device), self._original()
        if torch.equal(now.view(_WORD), before.view(_WORD)):
            return False, False
        changed = (now.view(torch.uint8) != before.view(torch.uint8)).view(len(before), -1).any(1)
        for other in writable:
            if other._memory is self._memory:
                other._place.view(changed).fill_(False)
        inside = bool(self._place.view(changed).any())
        for place in self._occupied:
            place.view(changed).fill_(False)
        return inside, bool(changed.any())


def _canaries(length: int, values: Tensor) -> Tensor:
    # Around integers lies a valid one, so that a kernel that ignores strides does not index out of range.
    filler = _CANARY if has_fractions(values) or not values.numel() else values.reshape(-1)[0].item()
    return values.new_full((length,), filler)


def _margin(length: int, values: Tensor) -> Tensor:
    """Canaries that must not be written to."""
    if values.is_floating_point() and values.is_cpu:
        return _float_margin(length, values.dtype)
    return _canaries(length, values)


@cache
def _float_margin(length: int, dtype: torch.dtype) -> Tensor:
    return torch.full((length,), _CANARY, dtype=dtype, device="cpu")


def copy_into(view: Tensor, values: Tensor) -> None:
    """torch refuses to write to an expanded tensor, so each repeated slice is written once."""
    for dim, stride in enumerate(view.stride()):
        if stride == 0 and view.shape[dim] > 1:
            view, values = view.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    view.copy_(values)


def guarded_copies(
    tensors: Mapping[str, Tensor], layouts: Mapping[str, Layout | None], device: str, on_cpu: Collection[str] = ()
) -> dict[str, GuardedCopy]:
    copies: dict[str, GuardedCopy] = {}
    for name, values in tensors.items():
        layout = layouts.get(name)
        sharing = () if layout is None else layout.shared
        # Autocast widens only some inputs, and tensors of two dtypes cannot lie in one buffer.
        earlier = (copies[other] for other in sharing if other in copies and tensors[other].dtype == values.dtype)
        copies[name] = GuardedCopy(values, layout, "cpu" if name in on_cpu else device, next(earlier, None))
    return copies


def _fill(tensor: Tensor, sign: int) -> None:
    if tensor.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu):
        # torch cannot fill the first, and the second has no sign. All ones are -6 there, and NaN here.
        tensor.view(torch.uint8).fill_({0: 0xFF, 1: 0xF7, -1: 0x11}[sign])
    elif tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(sign * torch.finfo(tensor.dtype).max / 4 if sign else torch.nan)
    elif tensor.dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        tensor.fill_(0 if sign else True if tensor.dtype == torch.bool else JUNK & torch.iinfo(tensor.dtype).max)


@contextmanager
def guarded(device: str, sign: int = 0) -> Iterator[None]:
    """Around each piece of a subject's work: its inputs are ready, its fresh memory is junk, and it ends here.

    With a `sign`, the junk is a huge number, or zero. A maximum swallows NaN, and any junk is right for some boolean.
    """
    kind = devices.device_type(device)
    devices.synchronize(device)
    # The allocator sees more than the dispatcher does: torch's own kernels, Inductor's, and C++ extensions.
    with private.junk_filled_cpu_memory() as has_switch:
        is_filled = has_switch and kind in _CPU_MEMORY
        # An extension's threads would wait for ever for the lock that its caller holds on Python.
        if is_filled and not (sign and torch.get_num_threads() == 1):
            yield
        else:
            with private.filled_allocations("cpu" if kind in _CPU_MEMORY else kind, partial(_fill, sign=sign)):
                yield
    devices.synchronize(device)


@contextmanager
def filling(module: Any, fill: Callable[[Any], None]) -> Iterator[None]:
    """For another framework: passes whatever its `empty` and `empty_like` make through `fill`."""
    originals = {name: getattr(module, name) for name in ("empty", "empty_like")}

    def replacement(original: Callable[..., Any]) -> Callable[..., Any]:
        def allocate(*args: Any, **kwargs: Any) -> Any:
            fill(array := original(*args, **kwargs))
            return array

        return allocate

    vars(module).update({name: replacement(original) for name, original in originals.items()})
    try:
        yield
    finally:
        vars(module).update(originals)


def holds_junk(tensor: Tensor) -> bool:
    """Whether the bytes of a tensor show the allocator's pattern."""
    if tensor.element_size() < 2 or tensor.layout != torch.strided or tensor.is_complex():
        return False
    if tensor.element_size() == 2:
        return bool((bits(tensor) == JUNK >> 16).any())
    return bool((bits(tensor).contiguous().view(torch.int32) == JUNK).any())
