"""Subclasses of `Tensor`. One is *encoded* if its memory does not simply hold its values, as a quantised one's."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor


def is_subclass(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, torch.nn.Parameter)


def is_encoded(tensor: Tensor) -> bool:
    return _overrides(tensor, "__torch_dispatch__") or _overrides(tensor, "dequantize")


def _overrides(tensor: Tensor, method: str) -> bool:
    return getattr(type(tensor), method) is not getattr(Tensor, method)


def values_of(tensor: Tensor, first: Sequence[Callable[[], Tensor]] = ()) -> Tensor:
    """As a plain tensor. Libraries share no way to ask for that, so each is tried, after those that come `first`."""
    if not is_encoded(tensor):
        return Tensor.as_subclass(tensor, Tensor) if is_subclass(tensor) else tensor
    ways = [*first, tensor.dequantize] if _overrides(tensor, "dequantize") else []
    ways.append(lambda: torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor))
    ways.append(lambda: tensor.to(tensor.dtype))
    for way in ways:
        with suppress(Exception):
            if not is_encoded(values := way()):
                return values_of(values)
    raise TypeError(f"the values of a {type(tensor).__name__} cannot be read; give it a method dequantize()")
