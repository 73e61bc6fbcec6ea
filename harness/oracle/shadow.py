"""The error of every live tensor."""

import math
import weakref

import torch
from torch import Tensor


class Shadow:
    """One buffer of errors for each storage, read through a tensor's own strides, so that views need no code.

    An error is absolute: 0 is exact and infinity is unbounded. On a boolean or an integer it says how far a
    correct kernel's value may differ. A storage with no buffer is exact.
    """

    def __init__(self) -> None:
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()
        self._untracked: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._hyper: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._has_hyper = False

    def get(self, tensor: Tensor) -> Tensor | None:
        """A view of the tensor's errors, or None if it is exact."""
        storage = tensor.untyped_storage()
        if storage in self._untracked:
            return torch.full(tensor.shape, math.inf, dtype=torch.float64)
        buffer = self._buffers.get(storage)
        if buffer is None or (buffer.shape == tensor.shape and tensor.is_contiguous()):
            return buffer
        return buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def dense(self, tensor: Tensor) -> Tensor:
        error = self.get(tensor)
        return torch.zeros(tensor.shape, dtype=torch.float64) if error is None else error

    def put(self, tensor: Tensor, error: Tensor | None) -> None:
        """Sets the errors of the tensor's elements. `error` is given up by the caller; NaN in it means unbounded."""
        storage = tensor.untyped_storage()
        if tensor.is_complex():
            self._untracked.add(storage)
            return
        buffer = self._buffers.get(storage)
        if tensor.numel() == 0 or (error is None and buffer is None):
            return
        if error is None:
            error = torch.zeros((), dtype=torch.float64)
        error = error.nan_to_num_(nan=math.inf, posinf=math.inf)
        length = storage.nbytes() // tensor.element_size()
        if buffer is None and error.numel() == length and error.shape == tensor.shape and tensor.is_contiguous():
            is_plain = error.is_contiguous() and not error.storage_offset()
            self._buffers[storage] = error if is_plain else error.clone(memory_format=torch.contiguous_format)
            return
        if buffer is None or buffer.numel() < length:
            buffer = self._buffers[storage] = torch.zeros(length, dtype=torch.float64)
        buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(error)

    def mark_hyper(self, tensor: Tensor) -> None:
        """Marks a hyper-parameter, or a value computed from those alone: no kernel keeps one in 16 bits."""
        self._has_hyper = True
        self._hyper.add(tensor.untyped_storage())

    def is_hyper(self, tensor: Tensor) -> bool:
        return self._has_hyper and tensor.untyped_storage() in self._hyper
