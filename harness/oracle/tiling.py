"""The errors of a large op, a tile at a time, so that the many steps of its formula stay in the cache."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from .blocks import tiles
from .call import Call, Errors, map_tensors
from .findings import Findings

_TILE = 2**16
_SOFTMAXES = ("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data")


def whole_dims(call: Call, *, has_steps: bool) -> int | None:
    """How many of the last dimensions a tile must hold whole. None if the op is not worth cutting, or cannot be cut."""
    out, name = call.out, call.op.name
    if out.numel() < 2 * _TILE:
        return None
    if name in _SOFTMAXES:
        whole = out.dim() - call.named["dim"] % out.dim()
    elif name == "native_layer_norm":
        whole = len(call.named["normalized_shape"])
    elif call.op.is_pointwise and len(call.outputs) == 1:
        # Every tile would repeat a step on an operand that broadcasts, and count its roundings as new ones.
        if has_steps and any(tensor.shape != out.shape for tensor in call.data):
            return None
        whole = 0
    else:
        return None
    return whole if whole < out.dim() and math.prod(out.shape[: out.dim() - whole]) > 1 else None


def tiled(call: Call, whole: int, errors_of: Callable[[Call], Errors], findings: Findings) -> Errors:
    rank = call.out.dim()
    found: Errors = [None] * len(call.outputs)
    indices = list(tiles(call.out.shape, whole, _TILE))
    depth, outer = findings.depth, findings.tiles
    findings.tiles *= len(indices)
    try:
        for index in indices:

            def part(tensor: Tensor, index: tuple[slice, ...] = index) -> Tensor:
                pairs = zip(index[rank - tensor.dim() :], tensor.shape, strict=False)
                return tensor[tuple(slice(None) if size == 1 else span for span, size in pairs)]

            args = tuple(map_tensors(part, arg) for arg in call.args)
            kwargs = {name: map_tensors(part, value) for name, value in call.kwargs.items()}
            findings.depth = depth
            tile = replace(call, args=args, kwargs=kwargs, outputs=[part(out) for out in call.outputs])
            for position, error in enumerate(errors_of(tile)):
                if error is not None:
                    if (buffer := found[position]) is None:
                        # NumPy asks for huge pages, which are much quicker to touch for the first time.
                        buffer = found[position] = torch.from_numpy(np.zeros(call.outputs[position].shape))
                    part(buffer).copy_(error)
    finally:
        findings.tiles = outer
    return found
