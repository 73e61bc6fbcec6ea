"""The hyper-parameters that a subject says it uses, in whatever form it keeps them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def is_numeric(value: Any) -> bool:
    """A Python number, or several."""
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(isinstance(item, int | float) and not isinstance(item, bool) for item in items)


def as_numbers(value: Any) -> Any:
    """With a Python number in place of each tensor or NumPy scalar that holds one."""
    if type(value) in (list, tuple):
        return type(value)(map(as_numbers, value))
    return value.item() if _is_boxed(value) else value


def declared_in(sources: Iterable[Mapping[str, Any]], *, is_closed: bool) -> dict[str, Any]:
    """A later source wins. But a tensor never wins over a number, of which it may be a faulty, rounded copy.

    A switch that the subject turns on unasked is a fault. So those count only if it `is_closed`: the user wrote them.
    """
    plain, boxed = {}, {}
    for source in sources:
        for name, value in source.items():
            if name.startswith("_"):
                continue
            if _is_numeric_or_open(value) or (is_closed and _is_choice(name, value)):
                plain[name] = value
            elif _is_numeric_or_open(as_numbers(value)):
                boxed[name] = _as_tensors(as_numbers(value))
    return boxed | plain


def _is_boxed(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_meta
    return isinstance(value, np.number | np.ndarray) and value.size == 1


def _is_numeric_or_open(value: Any) -> bool:
    """Of several numbers, some may be left to the optimizer, as in Adafactor's `eps=(None, 1e-3)`."""
    return is_numeric([item for item in value if item is not None] if isinstance(value, list | tuple) else value)


def _is_choice(name: str, value: Any) -> bool:
    # torch's Adam has this whether or not the user wrote it, and must not pass for AdamW.
    if name == "decoupled_weight_decay" and value is False:
        return False
    return isinstance(value, bool | str)


def _as_tensors(value: Any) -> Any:
    """Private ones. They stay tensors so as not to be amplified: the subject may not take a number in their place."""
    if isinstance(value, list | tuple):
        return [_as_tensors(item) for item in value]
    dtype = torch.int64 if isinstance(value, int) else torch.float64
    return None if value is None else torch.tensor(value, dtype=dtype, device="cpu")
