"""Tells whether a subject hands NaN to torch's own attention, whose documented formula adds its mask to the scores."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..inputs.sample import Sample
from ..oracle.private import uncompiled
from . import devices
from .op_run import Forward, OpRun

_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)


class _Watch(TorchFunctionMode):
    has_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ATTENTION or getattr(func, "__name__", "") == "flex_attention":
            operands = [*args[:3], *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)]
            self.has_seen |= not all(bool(operand.isfinite().all()) for operand in operands)
        return func(*args, **kwargs)


def gets_nonfinite(sample: Sample, forward: Forward, device: str) -> bool:
    watch = _Watch()

    def watched(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with uncompiled(), watch:
            return forward(tensors)

    with devices.unless_it_raises():
        OpRun(sample, device, device, watched)
    return watch.has_seen
