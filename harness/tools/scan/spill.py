"""Keeps tensors in a temporary file, since a model's activations need not all fit in memory."""

from dataclasses import dataclass
from io import SEEK_END, BufferedRandom
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Spilled:
    start: int  # in the file
    like: Tensor  # on the meta device
    device: torch.device


class Spill:
    def __init__(self, file: BufferedRandom) -> None:
        self._file = file

    def write(self, tensor: Tensor) -> Spilled:
        spilled = Spilled(self._file.seek(0, SEEK_END), tensor.to("meta"), tensor.device)
        self._file.write(_bytes(tensor.detach().cpu().contiguous()))
        return spilled

    def read(self, spilled: Spilled) -> Tensor:
        """A new tensor, with the strides of the one that was written."""
        values = torch.empty(spilled.like.shape, dtype=spilled.like.dtype, device="cpu")
        self._file.seek(spilled.start)
        self._file.readinto(_bytes(values))
        if spilled.like.stride() == values.stride():
            return values.to(spilled.device)
        return torch.empty_like(spilled.like, device=spilled.device).copy_(values)


def _bytes(tensor: Tensor) -> Any:
    """The memory of a contiguous tensor on the CPU."""
    return tensor.view(-1).view(torch.uint8).numpy()
