"""The tensors inside nested lists, tuples and dicts. Only this module uses torch's pytree, which is private."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils import _pytree


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of the containers, with `function` applied to each tensor. Any other leaf stays as it is."""
    return _pytree.tree_map_only(Tensor, function, value)


def flattened(value: Any) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The leaves, and a function that nests other leaves in the same way."""
    leaves, structure = _pytree.tree_flatten(value)
    return leaves, structure.unflatten
