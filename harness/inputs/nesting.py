"""The tensors inside a caller's argument, at any depth, and that argument with other tensors in their places.

torch's pytree would not do: it takes a dataclass, or a subclass of dict, for a leaf.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..numerics.subclasses import is_encoded

Wanted = Callable[[Tensor], bool]


def _items(value: Any) -> dict[Any, Any]:
    """Empty for what is no container."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(zip(value._fields, value, strict=True) if hasattr(value, "_fields") else enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return dict(vars(value)) if isinstance(value, SimpleNamespace) or is_cache(value) else {}


def is_cache(value: Any) -> bool:
    """Whether it is the cache of a Hugging Face model, or a layer of one. Each call adds to it."""
    return hasattr(type(value), "get_seq_length")


def _holds_values(tensor: Tensor) -> bool:
    return not is_encoded(tensor)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not (items := _items(value)):
        yield name, value
    for key, item in items.items():
        yield from _leaves(f"{name}.{key}", item)


def named_tensors(name: str, value: Any, wanted: Wanted = _holds_values) -> dict[str, Tensor]:
    """In order, with names such as `x.0` or `x.query`."""
    found: dict[str, Tensor] = {}
    for path, leaf in _leaves(name, value):
        if isinstance(leaf, Tensor) and wanted(leaf):
            while path in found:
                path += "_"
            found[path] = leaf
    return found


def out_of_reach(name: str, value: Any) -> Iterator[str]:
    """The tensors that want a gradient, and lie in an object that cannot be built again with others."""
    for path, leaf in _leaves(name, value):
        if isinstance(leaf, torch.nn.Module):
            held = dict(leaf.named_parameters())
        elif isinstance(leaf, Tensor) or callable(leaf):
            continue
        else:
            held = getattr(leaf, "__dict__", {})
        yield from (f"{path}.{key}" for key, item in held.items() if isinstance(item, Tensor) and item.requires_grad)


def with_tensors(value: Any, tensors: Sequence[Any], wanted: Wanted = _holds_values) -> Any:
    """They are in the order of `named_tensors`. A container that holds none is not copied."""
    return _rebuilt(value, iter(tensors), wanted)


def _rebuilt(value: Any, tensors: Iterator[Any], wanted: Wanted) -> Any:
    if not named_tensors("", value, wanted):
        return value
    if isinstance(value, Tensor):
        return next(tensors)
    items = {key: _rebuilt(item, tensors, wanted) for key, item in _items(value).items()}
    if isinstance(value, list | tuple):
        kind: Any = type(value)
        return kind._make(items.values()) if hasattr(kind, "_make") else kind(list(items.values()))
    # Another mapping may be read-only, or a copy of it may share its storage with the caller's.
    if isinstance(value, Mapping) and not (isinstance(value, dict) or hasattr(value, "__copy__")):
        return items
    rebuilt: Any = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, Mapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)
    return rebuilt
