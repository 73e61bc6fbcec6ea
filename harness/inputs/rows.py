"""Some rows of a sample that is too large for its reference. A row is one position along the dimension that is cut."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..plan.check import OutputKey, gradient_key
from ..results.opening import TOO_LARGE
from ..spec.layouts import Layout

# Which position of an input belongs to no row.
End = Literal["first", "last"]


@dataclass(frozen=True)
class Cut:
    """Along which dimension the rows lie in each tensor that has them. The other inputs serve all rows.

    With a `batch`, each entry of that cut has such rows, and they are numbered through all entries. Rows that are taken
    together must then lie in one entry.
    """

    length: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int] = field(default_factory=dict)
    losses: tuple[str, ...] = ()  # the outputs that are one number, to which every row adds
    counts: tuple[str, ...] = ()  # those of them that count rows, as an accuracy does
    # By name, for the tensors in which a row takes several positions, as the query heads of one key's head do.
    input_widths: Mapping[str, int] = field(default_factory=dict)
    output_widths: Mapping[str, int] = field(default_factory=dict)
    batch: "Cut | None" = None
    # By name, for the inputs with one position more than there are rows. A loss that predicts the next token has no
    # use for the first label, nor for the last logits. Any choice of rows takes that position along.
    spares: Mapping[str, End] = field(default_factory=dict)

    def within(self, batch: "Cut") -> "Cut":
        return replace(self, length=batch.length * self.length, batch=batch)

    @property
    def inner(self) -> "Cut":
        """Of one entry of its batch."""
        return self if self.batch is None else replace(self, length=self.length // self.batch.length, batch=None)

    def dim_of(self, key: OutputKey) -> int | None:
        return (self.inputs if key.is_gradient else self.outputs).get(key.path)

    def width_of(self, key: OutputKey) -> int:
        return (self.input_widths if key.is_gradient else self.output_widths).get(key.path, 1)

    def spare_of(self, key: OutputKey) -> End | None:
        return self.spares.get(key.path) if key.is_gradient else None

    def span_of(self, key: OutputKey) -> int:
        """The length of that tensor's dimension of rows, in one entry."""
        return self.inner.length * self.width_of(key) + (self.spare_of(key) is not None)

    def without_spare(self, key: OutputKey, tensor: Tensor) -> Tensor:
        """A view of all rows, or of some, that holds nothing else."""
        if (spare := self.spare_of(key)) is None:
            return tensor
        dim = self.inputs[key.path]
        return tensor.narrow(dim, int(spare == "first"), tensor.shape[dim] - 1)

    def separates(self, key: OutputKey) -> bool:
        """Whether each element of that output or gradient belongs to one row."""
        return self.dim_of(key) is not None and (self.batch is None or self.batch.separates(key))

    def other_rows(self, rows: Tensor) -> Tensor:
        return torch.ones(self.length, dtype=torch.bool).index_fill(0, rows, False).nonzero().flatten()

    def in_groups(self, rows: Tensor, size: int) -> list[Tensor]:
        """Of about equal lengths, and of at most that `size`. The rows are in order."""
        counts = (rows // self.inner.length).unique_consecutive(return_counts=True)[1]
        entries = rows.split(counts.tolist())
        return [group for entry in entries for group in entry.tensor_split(math.ceil(len(entry) / size))]

    def fewest_rows(self, tensors: Mapping[str, Tensor]) -> int:
        """That can be judged together. With a single feature, nothing shows an outer product for what it is."""
        for name, dim in self.inputs.items():
            if 0 < dim == tensors[name].dim() - 1 and tensors[name].is_floating_point() and not self.losses:
                return 2
        return 1

    def with_neighbour(self, row: int) -> Tensor:
        """That row and another of its entry, in order."""
        first = row - 1 if row % self.inner.length else row
        return torch.tensor([first, first + 1])

    def entry_of(self, key: OutputKey, tensor: Tensor, row: int) -> Tensor:
        """A view of the entry that holds this row, or all of a tensor that has no entries."""
        if self.batch is None or (dim := self.batch.dim_of(key)) is None:
            return tensor
        width = tensor.shape[dim] // self.batch.length
        return tensor.narrow(dim, row // self.inner.length * width, width)

    def positions(self, key: OutputKey, rows: Tensor) -> Tensor:
        """Those that these rows take in their entry."""
        rows, width = rows % self.inner.length, self.width_of(key)
        if self.spare_of(key) == "first":
            return torch.cat([rows.new_zeros(1), rows + 1])
        if self.spare_of(key) == "last":
            return torch.cat([rows, rows.new_full((1,), self.inner.length)])
        return rows if width == 1 else (rows[:, None] * width + torch.arange(width, device=rows.device)).flatten()

    def _placed(self, key: OutputKey, rows: Tensor, beside: Tensor) -> Tensor:
        """A usual copy to a GPU would wait for all work there."""
        return self.positions(key, rows).to(beside.device, non_blocking=rows.is_cpu)

    def of_result(self, key: OutputKey, tensor: Tensor, rows: Tensor) -> Tensor:
        """These rows of an output or a gradient, or all of one that has none."""
        entry = self.entry_of(key, tensor, int(rows[0]))
        dim = self.dim_of(key)
        return entry if dim is None else entry.index_select(dim, self._placed(key, rows, tensor))

    def put(self, key: OutputKey, tensor: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        """Writes `values` to these rows of `tensor`, and gives that."""
        entry = self.entry_of(key, tensor, int(rows[0]))
        if (dim := self.dim_of(key)) is None:
            entry.copy_(values)
        else:
            # torch has no such copy for fp8.
            dtype = torch.uint8 if tensor.element_size() == 1 else tensor.dtype
            entry.view(dtype).index_copy_(dim, self._placed(key, rows, tensor), values.view(dtype))
        return tensor

    def take(self, tensors: Mapping[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
        """The inputs with only these rows."""
        taken = dict(tensors)
        for name in self.names:
            taken[name] = self.of_result(gradient_key(name), tensors[name], rows).contiguous()
        return taken

    def first_rows(self, tensors: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
        """Views of the inputs."""
        taken = dict(tensors) if self.batch is None else self.batch.first_rows(tensors, 1)
        for name, dim in self.inputs.items():
            taken[name] = taken[name].narrow(dim, 0, count * self.input_widths.get(name, 1) + (name in self.spares))
        return taken

    @property
    def names(self) -> list[str]:
        """Of the inputs that it cuts."""
        return list({**self.inputs, **(self.batch.inputs if self.batch else {})})


def may_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def are_offsets(tensor: Tensor) -> bool:
    """Whether it may say where each sequence starts, as `cu_seqlens` does."""
    if not may_index(tensor) or tensor.dim() != 1 or len(tensor) < 2:
        return False
    return bool(tensor[0] == 0 and (tensor.diff() >= 0).all())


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
    groups_of_losses: Sequence[Group]  # they hold every row once, if there is a loss
    repeats_upstream: bool = False  # the other rows get these rows' upstream gradients in turn, and not zeros
    are_picked: bool = False  # for looking worse than the others

    @classmethod
    def as_one(cls, tensors: Mapping[str, Tensor]) -> "Rows":
        """Of a sample that is not cut: one row that is all of it."""
        only = torch.zeros(1, dtype=torch.long, device="cpu")
        return cls(Cut(1, {}), only, only, tensors, {}, {}, [])

    @property
    def can_change(self) -> bool:
        """Whether other values may take the place of these rows, with no effect on the rest."""
        return not self.losses and not any(self.layouts.values())

    def groups(self, size: int) -> Iterator[Group]:
        """They hold every row once. A flat tensor has so many rows that their indices must not all exist together.

        Those of a loss have a size of their own.
        """
        if self.losses:
            yield from self.groups_of_losses
            return
        length = self.cut.inner.length
        for first in range(0, self.cut.length, length):
            for start in range(first, first + length, size):
                yield Group(torch.arange(start, min(start + size, first + length), device="cpu"), {})

    def put_back(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The whole inputs, with these values in these rows."""
        found = dict(tensors)
        for name in self.cut.names:
            key, whole, part = gradient_key(name), self.whole[name].to(tensors[name].dtype), tensors[name]
            is_same = torch.equal(_bytes(self.cut.of_result(key, whole, self.indices)), _bytes(part))
            found[name] = whole if is_same else self.cut.put(key, whole.clone(), self.indices, part)
        return found

    def repeated(self, key: OutputKey, values: Tensor, rows: Tensor) -> Tensor:
        """The upstream gradient of other `rows`, where these have those `values`."""
        return self.cut.inner.of_result(key, values, rows % self.cut.inner.length % len(self.indices))

    def repeated_for_all(self, key: OutputKey, values: Tensor) -> Tensor:
        """What `repeated` gives for all rows, without their indices."""
        cut, dim = self.cut, self.cut.outputs[key.path]
        repeats = math.ceil(cut.inner.length / len(self.indices))
        entry = torch.cat([values] * repeats, dim).narrow(dim, 0, cut.span_of(key))
        return entry if cut.batch is None else torch.cat([entry] * cut.batch.length, cut.batch.outputs[key.path])

    def note(self) -> str:
        """What was judged."""
        cut = self.cut
        name = min(cut.inputs, key=lambda name: (name in cut.input_widths, not cut.separates(gradient_key(name))))
        dims = f"dimension {cut.inputs[name]}"
        if cut.batch is not None and cut.batch.inputs.get(name, cut.inputs[name]) != cut.inputs[name]:
            dims = f"dimensions {cut.batch.inputs[name]} and {cut.inputs[name]}"
        rows = f"{cut.length:,} rows ({dims} of {name})"
        if len(self.chosen) == cut.length:
            judged = f"its {rows} were judged in parts"
        else:
            judged = f"{len(self.chosen):,} of its {rows} were judged, with the first and the last"
        return f"{TOO_LARGE} the reference, so the subject ran at full size and {judged}"

    def in_whole(self, key: OutputKey, index: list[int], shape: Sequence[int]) -> list[int]:
        """An element's position in the subject's own output. The part's has that `shape`."""
        index, cut = list(index), self.cut
        lengths = list(shape)
        if (dim := cut.dim_of(key)) is not None:
            index[dim] = int(cut.positions(key, self.indices)[index[dim]])
            lengths[dim] = cut.span_of(key)
        if cut.batch is not None and (dim := cut.batch.dim_of(key)) is not None:
            index[dim] += int(self.indices[0]) // cut.inner.length * lengths[dim]
        return index


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8)
