"""Fills fresh memory with junk while a subject runs, so that an unwritten output cannot be right by luck.

The subject's kernels stay the same. torch's deterministic mode would fill memory too, but it swaps kernels.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import devices, private

# What torch's CPU allocator fills with. It is NaN in fp32, and its upper half is NaN in both 16-bit formats.
JUNK = 0x7FEDBEEF
_CPU_MEMORY = ("cpu", "lazy")


def _fill(tensor: Tensor, sign: int) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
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
    with ExitStack() as stack:
        # The allocator sees more than the dispatcher does: torch's own kernels, Inductor's, and C++ extensions.
        is_filled = stack.enter_context(private.junk_filled_cpu_memory()) and kind in _CPU_MEMORY
        # An extension's threads would wait for ever for the lock that its caller holds on Python.
        if not is_filled or (sign and torch.get_num_threads() == 1):
            owner = "cpu" if kind in _CPU_MEMORY else kind
            stack.enter_context(private.filled_allocations(owner, lambda tensor: _fill(tensor, sign)))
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
    """Whether the bytes of a CPU tensor show the allocator's pattern."""
    if tensor.element_size() < 2 or tensor.layout != torch.strided or tensor.is_complex():
        return False
    raw = tensor.contiguous().reshape(-1).view(torch.uint8).numpy()
    return bool(
        (raw.view(np.uint16) == JUNK >> 16 if tensor.element_size() == 2 else raw.view(np.uint32) == JUNK).any()
    )
