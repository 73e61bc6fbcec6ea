"""Activation checkpointing without Dynamo, which `torch.utils.checkpoint` takes seconds to import."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

T = TypeVar("T")


class _HasAll(Exception):
    """Ends the second forward once it has saved what the first one did."""


def recomputed(forward: Callable[[], T], rewind: Callable[[], None]) -> T:
    """Nothing is saved for the backward, which first calls `rewind` and runs `forward` again."""
    shapes: list[torch.Size] = []
    saved: list[Tensor | None] = []

    def forget(tensor: Tensor) -> int:
        shapes.append(tensor.shape)
        return len(shapes) - 1

    def keep(tensor: Tensor) -> Tensor:
        saved.append(kept := tensor.detach())
        if len(saved) == len(shapes):
            raise _HasAll
        return kept

    def recall(position: int) -> Tensor:
        if not saved:
            rewind()
            with suppress(_HasAll), torch.enable_grad(), saved_tensors_hooks(keep, lambda tensor: tensor):
                forward()
        tensor, saved[position] = saved[position], None
        if tensor is None or tensor.shape != shapes[position] or len(saved) != len(shapes):
            raise RuntimeError("the backward asks for a tensor twice, or the second forward saves other tensors")
        return tensor

    with saved_tensors_hooks(forget, recall):
        return forward()
