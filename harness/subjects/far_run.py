"""A run in which the rows of one input lie so far apart that their offsets do not fit in 32 bits."""

import math
import mmap
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..inputs.sample import Sample
from ..plan.check import gradient_key
from . import devices
from .allocations import on_each_allocation
from .guards import fetched, guarded_copies
from .op_run import Forward, gradients

# In elements. As many lie before the tensor, so that an offset which wraps around reads zeros, and does not crash.
FAR = 2**31
_ALIGNMENT = 64
# Linux's MAP_NORESERVE, for which Python has a name only from 3.13 on.
_UNRESERVED = 0x4000 if sys.platform == "linux" else 0
_MOST_BYTES = 2**30


def far_strides(shape: Sequence[int]) -> list[int] | None:
    """Those of a contiguous tensor, but for its first long dimension. None if it has none."""
    dim = next((dim for dim, size in enumerate(shape) if size > 1), None)
    if dim is None or 0 in shape:
        return None
    strides = [math.prod(shape[later + 1 :]) for later in range(len(shape))]
    strides[dim] = -(-FAR // ((shape[dim] - 1) * _ALIGNMENT)) * _ALIGNMENT
    strides[:dim] = [strides[dim] * shape[dim]] * dim
    return strides


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _untouched(size: int, device: str) -> torch.UntypedStorage:
    if device != "cpu":
        # Other workers need memory too.
        if 2 * size > devices.free_memory(device):
            raise MemoryError(f"{device} has too little free memory")
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _UNRESERVED)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _far_tensor(like: Tensor, device: str) -> Tensor:
    """It is no view to autograd, which would give its gradient all that memory."""
    strides = far_strides(like.shape)
    assert strides is not None
    storage = _untouched((FAR + span(like.shape, strides)) * like.itemsize, device)
    return like.new_empty(0).set_(storage[FAR * like.itemsize :], 0, like.shape, strides)


def _refuse_huge(tensor: Tensor) -> None:
    if tensor.untyped_storage().nbytes() > _MOST_BYTES:
        raise MemoryError("it allocates a tensor with the same strides")


def far_run(sample: Sample, forward: Forward, device: str, name: str, upstream: Mapping[str, Tensor]) -> dict[str, Any]:
    """Plain data: the `outputs` and gradients, or in `refusals` the exception. Fresh memory has no junk here."""
    signature, results = sample.signature, {}
    copies = guarded_copies(sample.tensors, sample.layouts, device, sample.kept_on_cpu)
    passed = {key: copy.tensor for key, copy in copies.items()}
    leaves = {key: passed[key].requires_grad_() for key in signature.gradients}
    passed |= {key: passed[key].clone() for key in signature.writable if key in leaves}
    with devices.unless_it_raises() as refusals:
        passed[name] = _far_tensor(passed[name], device).copy_(passed[name])
        with on_each_allocation(device, _refuse_huge):
            live = forward(passed) | {key: passed[key] for key in signature.mutable}
            outputs = {key: fetched(out.contiguous(), "cpu") for key, out in live.items()}
            keys = [key for key in upstream if key in live and live[key].requires_grad]
            incoming = [upstream[key].to(live[key].device, live[key].dtype, copy=True) for key in keys]
            grads = gradients([live[key] for key in keys], leaves, incoming) if keys else {}
        devices.synchronize(device)
        results = outputs | {str(gradient_key(key)): fetched(grad, "cpu") for key, grad in grads.items()}
    return {"outputs": results, "refusals": refusals}
