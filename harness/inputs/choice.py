"""Which rows of a large sample tell most."""

from collections.abc import Iterator, Mapping

import torch
from numpy.random import RandomState
from torch import Tensor

from ..plan.check import gradient_key
from .rows import Cut, may_index

# Where an offset, in elements or in bytes of any dtype, no longer fits 32 bits.
_OFFSET_LIMITS = (2**31, 2**32, 2**30, 2**29)
_MOST_TOKENS = 2**22
_TILES = (128, 64, 256, 32, 16, 512, 1024)


def choose(cut: Cut, tensors: Mapping[str, Tensor], count: int) -> Tensor:
    """So many rows, in order: those at which kernels most often go wrong, and then random ones."""
    if cut.batch is not None:
        # Half of them lie in the first entry, and half in the last.
        rows = choose(cut.inner, tensors, count)
        rows[len(rows) // 2 :] += cut.length - cut.inner.length
        return rows
    chosen: dict[int, None] = {}
    for row in _edges(cut, tensors):
        if 0 <= row < cut.length and len(chosen) < count:
            chosen[row] = None
    labelled = labelled_rows(cut, tensors)
    if labelled is not None and len(labelled) < cut.length / 2 and count > 2:
        # They take the place of all but the most telling edges.
        chosen = dict.fromkeys(list(chosen)[: max(2, count // 2)])
        chosen |= dict.fromkeys(labelled[evenly(len(labelled), count - len(chosen))].tolist())
    rng = RandomState(0)
    while len(chosen) < min(count, cut.length):
        chosen |= dict.fromkeys(rng.randint(cut.length, size=count - len(chosen)).tolist()[: cut.length - len(chosen)])
    return torch.tensor(sorted(chosen))


def with_each_sequence(cut: Cut, tensors: Mapping[str, Tensor], tokens: Tensor) -> Tensor:
    """As many tokens, among which each sequence has one that counts. A loss may take a mean within each."""
    needed: list[int] = []
    for name, dim in cut.inputs.items():
        if tensors[name].dim() == 2 and (counts := counted(tensors[name])) is not None:
            for sequence in counts.movedim(dim, 1).cpu():
                own = sequence.nonzero().flatten()
                if len(own) and not sequence[needed].any():
                    needed.append(int(own[len(own) // 2]))
    # The first token stays, since a loss that shifts its labels has no use for that one.
    chosen = dict.fromkeys([int(tokens[0]), *needed, *tokens.flip(0).tolist()])
    return torch.tensor(sorted(list(chosen)[: len(tokens)]))


def labelled_rows(cut: Cut, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """Those that count in a loss. None unless it ignores some, by a negative label or by a mask."""
    for name, dim in cut.inputs.items():
        if (counts := counted(cut.without_spare(gradient_key(name), tensors[name]))) is not None:
            rows = counts.movedim(dim, 0).reshape(cut.length, -1).any(1).nonzero().flatten().cpu()
            if 0 < len(rows) < cut.length:
                return rows
    return None


def counted(tensor: Tensor) -> Tensor | None:
    """Where labels or a mask of tokens count. None for a tensor that looks like neither."""
    if not (1 <= tensor.dim() <= 2 and tensor.numel()) or tensor.numel() > _MOST_TOKENS or tensor.is_complex():
        return None
    if tensor.dtype == torch.bool:
        return tensor
    if has_ignored_labels(tensor):
        return tensor >= 0
    may_be_mask = may_index(tensor) or (tensor.is_floating_point() and tensor.element_size() > 1)
    return tensor == 1 if may_be_mask and has_only_zeros_and_ones(tensor) else None


def has_only_zeros_and_ones(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def has_ignored_labels(tensor: Tensor) -> bool:
    return may_index(tensor) and bool(tensor.amin() < 0)


def evenly(length: int, count: int) -> Tensor:
    """At most so many positions in that length, from the first to the last."""
    count = min(count, length)
    return torch.arange(count) * (length - 1) // max(count - 1, 1)


def _edges(cut: Cut, tensors: Mapping[str, Tensor]) -> Iterator[int]:
    """The most telling come first."""
    yield from (0, cut.length - 1)
    for limit in _OFFSET_LIMITS:
        for name, dim in cut.inputs.items():
            row = limit // max(tensors[name].stride(dim) * cut.input_widths.get(name, 1), 1)
            if row < cut.length:
                yield from (row, row - 1, row + 1)
    for tile in _TILES:
        last_tile = (cut.length - 1) // tile * tile
        yield from (last_tile, last_tile - 1, tile, tile - 1)
