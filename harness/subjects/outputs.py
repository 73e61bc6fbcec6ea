"""Whatever an op returns, as tensors with names."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

# In front of a name that is taken, as `out` is if the op may also overwrite an input called so.
RETURNED = "returned."


def named_outputs(returned: Any, names: Sequence[str], taken: Collection[str], dtype: torch.dtype) -> dict[str, Tensor]:
    """`out`, or `out.0`, `out.1`, unless they have `names`. A mapping's or a dataclass's keys are names too.

    A Python float counts as a value of `dtype`.
    """
    if dataclasses.is_dataclass(returned) and not isinstance(returned, type):
        returned = {field.name: getattr(returned, field.name) for field in dataclasses.fields(returned)}
    if isinstance(returned, Mapping):
        top = returned
    elif len(names) < 2 or returned is None:
        top = {names[0] if names else "out": returned}
    elif isinstance(returned, list | tuple) and len(returned) == len(names):
        top = dict(zip(names, returned, strict=True))
    else:
        count = len(returned) if isinstance(returned, list | tuple) else 1
        raise ValueError(f"outputs names {len(names)} results ({', '.join(names)}), but it returned {count}")
    outputs = {}
    for key, value in top.items():
        for name, tensor in _flatten(str(key), value, dtype):
            while name in outputs or name in taken:
                name = RETURNED + name
            outputs[name] = tensor
    return outputs


def _flatten(name: str, value: Any, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """torch's pytree would not do: it takes a subclass of dict or tuple for a leaf."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, np.ndarray | np.generic):
        yield name, torch.from_numpy(np.array(value))
    elif isinstance(value, int | float):
        yield name, torch.tensor(value, dtype=dtype if isinstance(value, float) else None)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(f"{name}.{key}", item, dtype)
    elif value is not None:
        raise TypeError(f"it returned a {type(value).__name__} as {name}, which is not a tensor")
