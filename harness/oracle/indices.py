"""Refuses an index that is out of range before a device meets it.

The CPU raises an exception there. A GPU asserts, and is then lost to the whole process. The harness itself makes such
indices when it tries a reference on some rows of a tensor, as of a vocabulary or of an MoE layer's experts.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .private import Op

_BY_LISTS = ("index", "_unsafe_index", "index_put", "_unsafe_index_put", "_index_put_impl")
_ALONG_A_DIM = (
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
)
_FLAT = ("take", "put")
_TABLES = ("embedding", "_embedding_bag", "_embedding_bag_forward_only")
_LOSSES = ("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss")
OPS = frozenset({*_BY_LISTS, *_ALONG_A_DIM, *_FLAT, *_TABLES, *_LOSSES})


class _Index(NamedTuple):
    values: Tensor
    length: int  # of the dimension that it points into
    may_be_negative: bool = False


def require_in_range(op: Op, named: dict[str, Any]) -> None:
    """For one of the `OPS`, with its arguments by name. Raises `IndexError`."""
    for values, length, may_be_negative in _indices(op.name, named):
        if not values.numel():
            continue
        least, most = torch.stack(values.aminmax()).tolist()
        if most >= length or least < (-length if may_be_negative else 0):
            index = most if most >= length else least
            raise IndexError(f"in {op.name}, index {index} is out of range for a size of {length}")


def _indices(name: str, named: dict[str, Any]) -> Iterator[_Index]:
    if name in _TABLES:
        yield _Index(named["indices"], len(named["weight"]))
        return
    source = torch.atleast_1d(named["self"])
    if name in _BY_LISTS:
        yield from _of_list(source, named["indices"])
    elif name in _ALONG_A_DIM:
        yield _Index(named["index"], source.shape[named["dim"]], may_be_negative=name == "index_fill")
    elif name in _FLAT:
        yield _Index(named["index"], source.numel(), may_be_negative=True)
    else:
        targets = named["target"]
        if "ignore_index" in named:
            targets = targets.masked_fill(targets == named["ignore_index"], 0)
        yield _Index(targets, source.shape[min(1, source.dim() - 1)])


def _of_list(source: Tensor, indices: list[Tensor | None]) -> Iterator[_Index]:
    """torch itself compares the shape of a mask."""
    dim = 0
    for values in indices:
        if values is not None and values.dtype in (torch.bool, torch.uint8):
            dim += values.dim()
            continue
        if values is not None:
            yield _Index(values, source.shape[dim], may_be_negative=True)
        dim += 1
