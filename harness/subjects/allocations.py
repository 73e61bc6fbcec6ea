"""Lets a probe see each tensor that a subject allocates."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..oracle.private import uncompiled
from . import devices, private


@contextmanager
def on_each_allocation(device: str, hook: Callable[[Tensor], None]) -> Iterator[None]:
    """`hook` gets what `torch.empty`, `at::empty` and their kin are about to return."""
    kind, threads = devices.device_type(device), torch.get_num_threads()
    # An extension's threads would wait for ever for the lock that its caller holds on Python.
    limits_threads = kind == "cpu" and threads > 1
    if limits_threads:
        torch.set_num_threads(1)
    try:
        with uncompiled(), private.filled_allocations(kind, hook):
            yield
    finally:
        if limits_threads:
            torch.set_num_threads(threads)
