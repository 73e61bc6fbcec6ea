"""Canaries on both sides of each tensor that a subject allocates."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inputs.sample import Sample
from ..numerics.formats import dtype_name
from . import devices
from .allocations import on_each_allocation
from .op_run import Forward, OpRun

# In bytes: a tile of 1024 floats, and a multiple of any alignment that kernels ask for.
MARGIN = 4096
CANARY = 0xA5
# No fenced tensor is freed before the end of the run.
_MOST_BYTES = 2**28


class _Fenced(NamedTuple):
    memory: Tensor  # its bytes, between the canaries
    shape: list[int]
    dtype: torch.dtype
    phase: str


class _Fences:
    def __init__(self, only: Mapping[str, Collection[int]] | None) -> None:
        self._only = only
        self.phase = "forward"
        self.fenced: list[_Fenced] = []
        self._bytes = 0

    def __call__(self, tensor: Tensor) -> None:
        """Moves a fresh tensor. Its storage has the exact size and cannot grow, so no torch op reaches a canary."""
        size = tensor.untyped_storage().nbytes()
        if not size or self._bytes + size > _MOST_BYTES:
            return
        if self._only is not None and tensor.numel() not in self._only[self.phase]:
            return
        self._bytes += size + 2 * MARGIN
        # `resize_` does not come back here, as `empty` with a size would.
        memory = tensor.new_empty(0, dtype=torch.uint8).resize_(size + 2 * MARGIN).fill_(CANARY)
        tensor.set_(memory.untyped_storage()[MARGIN : MARGIN + size], 0, tensor.shape, tensor.stride())
        self.fenced.append(_Fenced(memory, list(tensor.shape), tensor.dtype, self.phase))

    def breaches(self) -> list[dict[str, Any]]:
        sides = [side for one in self.fenced for side in (one.memory[:MARGIN], one.memory[-MARGIN:])]
        if not sides:
            return []
        is_hit = torch.stack(sides) != CANARY
        found = []
        for row in is_hit.any(1).nonzero().flatten().tolist():
            one, is_after, places = self.fenced[row // 2], bool(row % 2), is_hit[row].nonzero()
            reach = int(places[-1]) + 1 if is_after else MARGIN - int(places[0])
            elements = -(-reach // one.dtype.itemsize)
            about = {"shape": one.shape, "dtype": dtype_name(one.dtype), "phase": one.phase}
            found.append({**about, "is_after": is_after, "elements": elements})
        return found


def fenced_run(
    sample: Sample,
    forward: Forward,
    device: str,
    upstream: Mapping[str, Tensor],
    only: Mapping[str, Collection[int]] | None = None,
) -> dict[str, Any]:
    """Plain data: the `breaches`, and in `refusals` the exception if there was one.

    `only` gives the numbers of elements that a tensor must have to be fenced, in the `forward` and the `backward`.
    """
    fences = _Fences(only)

    def fenced(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with on_each_allocation(device, fences):
            return forward(tensors)

    with devices.unless_it_raises() as refusals:
        run = OpRun(sample, device, device, fenced)
        if upstream:
            fences.phase = "backward"
            with on_each_allocation(device, fences):
                run.backward(upstream)
    return {"breaches": fences.breaches(), "refusals": refusals}
