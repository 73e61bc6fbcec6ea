"""Some rows of a sample that is too large for its reference. A row is one position along the dimension that is cut."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from numpy.random import RandomState
from torch import Tensor

from ..plan.check import OutputKey
from ..spec.layouts import Layout

# Where an offset, in elements or in bytes of any dtype, no longer fits 32 bits.
_OFFSET_LIMITS = (2**31, 2**32, 2**30, 2**29)
_TILES = (128, 64, 256, 32, 16, 512, 1024)


@dataclass(frozen=True)
class Cut:
    """Along which dimension the rows lie in each tensor that has them. The other inputs serve all rows."""

    length: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int] = field(default_factory=dict)
    losses: tuple[str, ...] = ()  # the outputs that are one number, to which every row adds
    counts: tuple[str, ...] = ()  # those of them that count rows, as an accuracy does
    # By name, for the tensors in which a row takes several positions, as the query heads of one key's head do.
    input_widths: Mapping[str, int] = field(default_factory=dict)
    output_widths: Mapping[str, int] = field(default_factory=dict)

    def dim_of(self, key: OutputKey) -> int | None:
        return (self.inputs if key.is_gradient else self.outputs).get(key.path)

    def width_of(self, key: OutputKey) -> int:
        return (self.input_widths if key.is_gradient else self.output_widths).get(key.path, 1)

    def of_result(self, key: OutputKey, tensor: Tensor, rows: Tensor) -> Tensor:
        """These rows of an output or a gradient, or all of one that has none."""
        dim = self.dim_of(key)
        return tensor if dim is None else take_rows(tensor, dim, rows, self.width_of(key))

    def place_of(self, name: str, rows: Tensor) -> tuple[int, Tensor] | None:
        """The dimension of that input which has these rows, and their positions along it."""
        if name not in self.inputs:
            return None
        return self.inputs[name], positions(rows, self.input_widths.get(name, 1))

    def take(self, tensors: Mapping[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
        """The inputs with only these rows."""
        taken = dict(tensors)
        for name, dim in self.inputs.items():
            taken[name] = take_rows(tensors[name], dim, rows, self.input_widths.get(name, 1))
        return taken


def positions(rows: Tensor, width: int) -> Tensor:
    """Those that these rows take along their dimension."""
    return rows if width == 1 else (rows[:, None] * width + torch.arange(width, device=rows.device)).flatten()


def take_rows(tensor: Tensor, dim: int, rows: Tensor, width: int) -> Tensor:
    return tensor.index_select(dim, positions(rows, width).to(tensor.device))


class Loss(NamedTuple):
    """How the loss of all rows relates to that of some."""

    total: float  # the reference's, for all rows
    own: float  # the reference's, for these rows alone
    share: float  # by how much `total` changes with `own`: 1 for a sum, and their part of the weights for a mean
    spread: float  # by how much `total` would change if all rows changed as these do
    one_row: float = 0.0  # by how much one of these rows changes `own` at most, if it is a count


class Group(NamedTuple):
    """Rows on which the reference runs together."""

    indices: Tensor
    losses: Mapping[str, Loss]


@dataclass(frozen=True)
class Rows:
    """Where the rows of a smaller sample lie in the whole one, on which the subject runs."""

    cut: Cut
    indices: Tensor
    chosen: Tensor  # these, and those that other parts of the sample hold
    whole: Mapping[str, Tensor]
    layouts: Mapping[str, Layout | None]
    losses: Mapping[str, Loss]
    groups: Sequence[Group]  # they hold every row once
    repeats_upstream: bool = False  # the other rows get these rows' upstream gradients in turn, and not zeros

    @property
    def can_change(self) -> bool:
        """Whether other values may take the place of these rows, with no effect on the rest."""
        return not self.losses and not any(self.layouts.values())

    def put_back(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The whole inputs, with these values in these rows."""
        found = dict(tensors)
        for name, dim in self.cut.inputs.items():
            whole, part = self.whole[name].to(tensors[name].dtype), tensors[name]
            indices = positions(self.indices, self.cut.input_widths.get(name, 1)).to(whole.device)
            is_same = torch.equal(_bytes(whole.index_select(dim, indices)), _bytes(part))
            found[name] = whole if is_same else whole.index_copy(dim, indices, part)
        return found

    def note(self) -> str:
        """What was judged."""
        name = next(name for name in self.cut.inputs if name not in self.cut.input_widths)
        rows = f"{self.cut.length:,} rows (dimension {self.cut.inputs[name]} of {name})"
        if len(self.chosen) == self.cut.length:
            judged = f"its {rows} were judged in parts"
        else:
            judged = f"{len(self.chosen):,} of its {rows} were judged, with the first and the last"
        return f"a sample is too large for the reference, so the subject ran at full size and {judged}"

    def in_whole(self, key: OutputKey, index: list[int]) -> list[int]:
        """An element's position in the subject's own output."""
        dim, in_whole = self.cut.dim_of(key), positions(self.indices, self.cut.width_of(key))
        return [int(in_whole[at]) if position == dim else at for position, at in enumerate(index)]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8)


def choose(cut: Cut, tensors: Mapping[str, Tensor], count: int) -> Tensor:
    """So many rows, in order: those at which kernels most often go wrong, and then random ones."""
    chosen: dict[int, None] = {}
    for row in _edges(cut, tensors):
        if 0 <= row < cut.length and len(chosen) < count:
            chosen[row] = None
    labelled = labelled_rows(cut, tensors)
    if labelled is not None and count > 2:
        # They take the place of all but the most telling edges.
        chosen = dict.fromkeys(list(chosen)[: max(2, count // 2)])
        chosen |= dict.fromkeys(evenly(labelled, count - len(chosen)).tolist())
    rng = RandomState(0)
    while len(chosen) < min(count, cut.length):
        chosen |= dict.fromkeys(rng.randint(cut.length, size=count - len(chosen)).tolist()[: cut.length - len(chosen)])
    return torch.tensor(sorted(chosen))


def may_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def labelled_rows(cut: Cut, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """None unless most rows have a negative label, with which a loss ignores the tokens of a prompt."""
    for name in cut.inputs:
        labels = tensors[name]
        if labels.dim() == 1 and may_index(labels) and name not in cut.input_widths:
            rows = (labels >= 0).nonzero().flatten().cpu()
            if 0 < len(rows) < cut.length / 2:
                return rows
    return None


def evenly(rows: Tensor, count: int) -> Tensor:
    """At most so many of them, from the first to the last."""
    count = min(count, len(rows))
    return rows[torch.arange(count) * (len(rows) - 1) // max(count - 1, 1)]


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
