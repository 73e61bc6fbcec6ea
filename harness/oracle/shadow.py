"""The error of every live tensor."""

import math
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.memory import unwritten
from .sizes import Size, size_of

# Up to so many elements, calls cost more than memory does, so a tensor's sizes are kept for its next use.
_MOST_KEPT = 2**15


@dataclass(slots=True)
class _Record:
    """What is known of one storage."""

    errors: Tensor | None = None
    is_untracked: bool = False
    is_hyper: bool = False
    is_rounded: bool = False  # every error in it is at least one roundoff of its value
    size: tuple[object, Size] | None = None  # of the tensor at that place in it


class Shadow:
    """One buffer of errors for each storage, read through a tensor's own strides, so that views need no code.

    An error is absolute: 0 is exact and infinity is unbounded. On a boolean or an integer it says how far a
    correct kernel's value may differ. A storage with no buffer is exact.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._records: weakref.WeakKeyDictionary[torch.UntypedStorage, _Record] = weakref.WeakKeyDictionary()
        self._has_hyper = False

    def _record(self, tensor: Tensor) -> _Record:
        storage = tensor.untyped_storage()
        if (record := self._records.get(storage)) is None:
            record = self._records[storage] = _Record()
        return record

    def get(self, tensor: Tensor) -> Tensor | None:
        """A view of the tensor's errors, or None if it is exact."""
        if (record := self._records.get(tensor.untyped_storage())) is None:
            return None
        if record.is_untracked:
            return self.filled(tensor, math.inf)
        buffer = record.errors
        if buffer is not None and tensor.is_complex():
            # It is a view of pairs of reals.
            strides = (*(2 * stride for stride in tensor.stride()), 1)
            return buffer.as_strided((*tensor.shape, 2), strides, 2 * tensor.storage_offset()).amax(-1)
        if buffer is None or (buffer.shape == tensor.shape and tensor.is_contiguous()):
            return buffer
        return buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def dense(self, tensor: Tensor) -> Tensor:
        """Its errors, with zeros if it is exact."""
        error = self.get(tensor)
        return self.filled(tensor, 0.0) if error is None else error

    def wide(self, tensor: Tensor) -> Tensor:
        """Its errors in float64, in which they can be added to its values."""
        return self.dense(tensor).double()

    def filled(self, tensor: Tensor, error: float) -> Tensor:
        """New errors for a tensor, all alike."""
        return unwritten(tensor.shape, self.dtype, tensor.device).fill_(error)

    def put(self, tensor: Tensor, error: Tensor | None, *, is_rounded: bool = False) -> None:
        """Sets the errors of the tensor's elements. `error` is given up by the caller; NaN in it means unbounded.

        `is_rounded` says that each is at least one roundoff of its value.
        """
        record = self._record(tensor)
        record.is_rounded = False
        if tensor.is_complex():
            record.is_untracked = True
            return
        if tensor.numel() == 0 or (error is None and record.errors is None):
            return
        if error is None:
            error = torch.zeros((), dtype=self.dtype, device=tensor.device)
        elif error.dtype != self.dtype or error.device != tensor.device:
            error = error.to(tensor.device, self.dtype)
        error.nan_to_num_(nan=math.inf, posinf=math.inf)
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        is_whole = error.numel() == length == tensor.numel() and error.shape == tensor.shape
        if record.errors is None and is_whole and tensor.is_contiguous():
            is_plain = error.is_contiguous() and not error.storage_offset()
            record.errors = error if is_plain else error.clone(memory_format=torch.contiguous_format)
        else:
            if record.errors is None or record.errors.numel() < length:
                record.errors = torch.zeros(length, dtype=self.dtype, device=tensor.device)
            record.errors.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(error)
        record.is_rounded = is_rounded and is_whole

    def is_rounded(self, tensor: Tensor) -> bool:
        return self._record(tensor).is_rounded

    def size(self, tensor: Tensor) -> Size:
        """The caller must not write to it."""
        if tensor.numel() > _MOST_KEPT:
            return size_of(tensor, self.dtype)
        record, where = self._record(tensor), (place(tensor), tensor.dtype)
        if record.size is None or record.size[0] != where:
            record.size = where, size_of(tensor, self.dtype)
        return record.size[1]

    def forget_size(self, tensor: Tensor) -> None:
        """After its values have been overwritten."""
        self._record(tensor).size = None

    def mark_hyper(self, tensor: Tensor) -> None:
        """Marks a hyper-parameter, or a value computed from those alone: no kernel keeps one in 16 bits."""
        self._has_hyper = True
        self._record(tensor).is_hyper = True

    def are_hyper(self, tensors: list[Tensor]) -> bool:
        return self._has_hyper and bool(tensors) and all(self._record(tensor).is_hyper for tensor in tensors)


def place(tensor: Tensor) -> tuple[int, torch.Size, tuple[int, ...]]:
    """Where a tensor lies in its storage."""
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()
