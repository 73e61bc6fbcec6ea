"""Paddle, in dynamic mode. Its tensors share the memory of the guarded inputs."""

from collections.abc import Sequence
from typing import Any

import paddle
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ...spec.vocabulary import device_type
from .. import guards
from .framework import Flat, Framework, Pullback

# Its handlers would take over from the ones that name a crash, and from the caller's for SIGTERM.
paddle.disable_signal_handler()


def _array(tensor: Tensor, wanted: bool = False) -> Any:
    array = paddle.from_dlpack(tensor.detach())
    array.stop_gradient = not wanted
    return array


def _tensor(array: Any) -> Tensor:
    if not array.place.is_cpu_place():
        paddle.device.synchronize()
    if 0 in array.shape:
        # It may have no memory to export.
        dtype = getattr(torch, str(array.dtype).removeprefix("paddle."))
        return torch.empty(list(array.shape), dtype=dtype, device="cpu" if array.place.is_cpu_place() else "cuda")
    return from_dlpack(array.detach()).clone()


def _fill(array: Any) -> None:
    if array.is_floating_point() and 0 not in array.shape:
        from_dlpack(array.detach()).fill_(torch.nan)


class Paddle(Framework):
    def obstacle(self) -> str | None:
        kind = device_type(self.device)
        usable = kind == "cpu" or (kind == "cuda" and paddle.is_compiled_with_cuda())
        return None if usable else f"this build of Paddle has no {kind} device"

    def run(self, function: Flat, leaves: Sequence[Any], wanted: Sequence[bool]) -> tuple[list[Any], Pullback]:
        pairs = zip(leaves, wanted, strict=True)
        arrays = [_array(leaf, wants) if isinstance(leaf, Tensor) else leaf for leaf, wants in pairs]
        with guards.filling(paddle, _fill):
            returned = function(arrays)

        def pullback(upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
            live = {
                at: _array(grad.contiguous())
                for at, grad in enumerate(upstream)
                if grad is not None and not returned[at].stop_gradient
            }
            chosen = [at for at, wants in enumerate(wanted) if wants]
            if not live:
                return [None] * len(leaves)
            with guards.filling(paddle, _fill):
                sources = [arrays[at] for at in chosen]
                found = paddle.grad([returned[at] for at in live], sources, list(live.values()), allow_unused=True)
            grads = {at: _tensor(grad) for at, grad in zip(chosen, found, strict=True) if grad is not None}
            return [grads.get(at) for at in range(len(leaves))]

        return [_tensor(leaf) if isinstance(leaf, paddle.Tensor) else leaf for leaf in returned], pullback
