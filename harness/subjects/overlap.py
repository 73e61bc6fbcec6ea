"""Whether two tensors share memory."""

import torch
from torch import Tensor


def overlap(first: Tensor, second: Tensor) -> bool:
    """Exactly: slices of one buffer that only interleave, as a packed q, k and v do, share nothing."""
    if first.device != second.device or not (_has_memory(first) and _has_memory(second)):
        return False
    starts, ends = (first.data_ptr(), second.data_ptr()), (_end(first), _end(second))
    if max(starts) >= min(ends):
        return False
    if starts[0] == starts[1] or (first.is_contiguous() and second.is_contiguous()):
        return True
    marks = torch.zeros(max(ends) - min(starts), dtype=torch.bool, device="cpu")
    _bytes_of(first, marks, min(starts)).fill_(True)
    return bool(_bytes_of(second, marks, min(starts)).any())


def _has_memory(tensor: Tensor) -> bool:
    """Lazy and sparse tensors have no address, nor has a subclass that wraps others."""
    is_plain = tensor.layout == torch.strided and tensor.device.type != "lazy"
    return is_plain and tensor.numel() > 0 and tensor.data_ptr() != 0


def _end(tensor: Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (reach + 1) * tensor.itemsize


def _bytes_of(tensor: Tensor, marks: Tensor, origin: int) -> Tensor:
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    return marks.as_strided((*tensor.shape, tensor.itemsize), (*strides, 1), tensor.data_ptr() - origin)
