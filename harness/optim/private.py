"""What the optimizers need from torch's private interfaces; apart from the oracle, which training never loads."""

from collections.abc import Callable

import torch
from torch import Tensor


def edits(tensor: Tensor) -> int:
    """Autograd's count of in-place writes. Views share it, and writes through `.data` escape it."""
    return tensor._version


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the running backward pass ends, in the way that DDP and FSDP do."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
