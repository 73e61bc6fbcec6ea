"""The samples of a trial: its own, and those that are called in between. No verdict decides what they are."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .....inputs.protocol import CheckProtocol
from .....inputs.rows import Cut, may_index
from .....inputs.sample import GIVEN, Sample
from .....inputs.schedule import ModuleAt, Schedule
from .....inputs.work import Work
from .....numerics.formats import has_fractions
from .....plan.check import CaseCheck, Check, OutputKey
from .....spec import grid
from .....spec.layouts import Layout
from .....subjects.call_sequence import OWN
from ....common.arguments import arguments
from ...costs import Costs
from ...cutting import candidates, likely_cuts
from ...reference import OpReference
from ..base import SMALL

# Other values in the same shapes. The halved ones are for a subject that refuses those, as a Cholesky solver may.
OTHER, HALVED = "other", "halved"
RESIZED = "resized"

_MOST_CUTS = 12
# A kernel may count on whole tiles, so fewer rows keep the factors that the length shares with this, or with less.
_TILE, _SHORT_TILE = 128, 16
_LEAST_ROWS, _LEAST_MATRICES = 4, 2

Shapes = Mapping[OutputKey, tuple[int, ...]]


class Around(NamedTuple):
    samples: dict[str, Sample]  # by name. None at all if the sample is too large, and cannot be cut
    shapes: Shapes  # of the own sample's outputs


class TrialSamples:
    def __init__(self, check: Check, protocol: CheckProtocol, reference: OpReference, module_at: ModuleAt) -> None:
        self._check, self._reference, self._max_memory = check, reference, protocol.max_memory
        self._protocol, self._module_at = protocol, module_at

    def around(self, sample: Sample, shapes: Shapes, cuts: int) -> Around:
        """`sample` has its upstream gradients given. If it is large, it is cut along up to so many dimensions."""
        if sample.rows is not None:
            return self._of_part(sample, shapes) if cuts == 1 else Around({}, {})
        if isinstance(self._check, CaseCheck):
            # A case has named the sizes that its op is for. A large sample is slow to draw again.
            is_drawn = sample.where.values not in (None, GIVEN) and _elements(sample, shapes) <= SMALL
            return Around(self._of_case(sample) if is_drawn else _with_other_values(sample), shapes)
        own, rows = sample, self._cut(sample, shapes, is_first=True) if cuts else None
        # A GPU is quick at any size, and would be lost if the subject's own indices pointed past the shorter end.
        may_cut = rows is not None and self._check.device == "cpu"
        for turn in range(cuts if may_cut else 0):
            if (elements := _elements(own, shapes)) <= SMALL:
                break
            cut = self._cut(own, shapes, is_first=False) if turn else rows
            if cut is not None and _may_shorten(cut, own) and (count := _row_count(cut, own, elements)) < cut.length:
                own, shapes = _taken(own, cut, count), _shapes_at(shapes, cut, count)
        return Around(_resized_too(own, rows), shapes)

    def drawn_at(self, sample: Sample, names: Mapping[str, object]) -> Sample:
        """Of a case: other values of the same suite at these sizes, for the sample's module."""
        assert isinstance(self._check, CaseCheck)
        module = self._module_at(sample.names)
        schedule = Schedule(self._check, self._protocol, lambda names: module, lambda point: Work(0))
        return schedule.another(grid.Point(names, sample.where.free), str(sample.where.values))

    def _of_part(self, part: Sample, shapes: Shapes) -> Around:
        """With no more rows than the reference has room for, since a call that differs is judged."""
        assert part.rows is not None
        cut, known_to_fit = part.rows.cut.inner, len(part.rows.indices)
        count = _row_count(cut, part, sum(tensor.numel() for tensor in part.rows.whole.values()))
        if cut.length < _TILE and any(part.tensors[name].dim() > 2 for name in cut.inputs):
            # These are mostly batch entries or heads, and no tile spans those.
            count = min(count, known_to_fit)
        else:
            tile = _tile_of(cut.length)
            count = min(count, max(known_to_fit // tile, 1) * tile)
        own = _taken(replace(part, rows=None), replace(cut, length=known_to_fit), count)
        if count > known_to_fit and not Costs(self._check, self._reference, self._max_memory).fits(own):
            return Around({}, {})
        return Around(_resized_too(own, cut), _shapes_at(shapes, cut, count))

    def _of_case(self, sample: Sample) -> dict[str, Sample]:
        samples = {OWN: sample, OTHER: self.drawn_at(sample, sample.names)}
        # A `make` function may refuse sizes that the case's own samples never have.
        with suppress(Exception):
            if (names := self._other_sizes(sample)) != sample.names:
                samples[RESIZED] = self.drawn_at(sample, names)
        return samples

    def _other_sizes(self, sample: Sample) -> Mapping[str, object]:
        """Each free size changes a little, unless that would take another module."""
        assert isinstance(self._check, CaseCheck)
        case, point = self._check.case, grid.Point(sample.names, sample.where.free)
        for name in point.free:
            size = point.names[name]
            for moved in filter(None, (grid.with_size(case, point, name, to) for to in (size + 2, 2 * size))):
                is_small = sum(grid.input_elements(case, moved.names)) <= 2 * SMALL
                if moved.names[name] != size and is_small and self.share_a_module(moved.names, sample.names):
                    point = moved
                    break
        return point.names

    def share_a_module(self, names: Mapping[str, object], others: Mapping[str, object]) -> bool:
        assert isinstance(self._check, CaseCheck)
        init = self._check.case.init
        return init is None or bool(arguments(init, names) == arguments(init, others))

    def _cut(self, sample: Sample, shapes: Shapes, *, is_first: bool) -> Cut | None:
        """The rows mostly lie in the first input. A further cut must be worth it, and leaves the last sizes alone."""
        leading, tensors = next(iter(sample.tensors)), sample.tensors
        among = sorted(candidates(sample), key=lambda cut: (_is_last(cut, sample), leading not in cut.inputs))
        if not is_first:
            among = [cut for cut in among if not _is_last(cut, sample) and cut.length > _TILE]
        # On a GPU an index that is out of range would end the process. A large sample is quicker to run whole there.
        has_index = any(may_index(tensor) and not tensor.is_cpu for tensor in tensors.values())
        if has_index and _elements(sample, shapes) > SMALL:
            return None
        plain = sample.on("cpu") if has_index else sample
        outputs = {key.path: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        return next(likely_cuts(self._reference, plain, outputs, self._max_memory, among[:_MOST_CUTS]), None)


def _elements(sample: Sample, shapes: Shapes) -> int:
    return sum(tensor.numel() for tensor in sample.tensors.values()) + sum(map(math.prod, shapes.values()))


def _is_last(cut: Cut, sample: Sample) -> bool:
    return any(0 < dim == sample.tensors[name].dim() - 1 for name, dim in cut.inputs.items())


def _shapes_at(shapes: Shapes, cut: Cut, count: int) -> Shapes:
    found = {}
    for key, shape in shapes.items():
        found[key] = tuple(
            count * cut.width_of(key) if dim == cut.dim_of(key) else size for dim, size in enumerate(shape)
        )
    return found


def _may_shorten(cut: Cut, sample: Sample) -> bool:
    """Offsets into the rows would point past their end, where the reference's slices forgive that."""
    return not any(may_index(tensor) and name not in cut.inputs for name, tensor in sample.tensors.items())


def _row_count(cut: Cut, sample: Sample, elements: int) -> int:
    length, wanted = cut.length, cut.length * SMALL / elements
    name, dim = next(iter(cut.inputs.items()))
    if length < _TILE and wanted < _LEAST_ROWS and dim < sample.tensors[name].dim() - 2:
        # A few large matrices are batch entries or heads, and no tile spans those.
        return max(_LEAST_MATRICES, math.ceil(wanted))
    tile = _tile_of(length)
    return tile * math.ceil(max(_LEAST_ROWS, wanted) / tile)


def _tile_of(length: int) -> int:
    return math.gcd(length, _TILE if length >= _TILE else _SHORT_TILE)


def _resized_too(sample: Sample, cut: Cut | None) -> dict[str, Sample]:
    """Twice the rows, since that keeps every factor of their number. Inputs that are packed together cannot grow."""
    samples = _with_other_values(sample)
    if cut is not None and sharing_memory(sample).isdisjoint(cut.inputs):
        name, dim = next(iter(cut.inputs.items()))
        length = sample.tensors[name].shape[dim] // cut.input_widths.get(name, 1)
        samples[RESIZED] = _taken(samples[HALVED], replace(cut, length=length), 2 * length)
    return samples


def _taken(sample: Sample, cut: Cut, count: int) -> Sample:
    """The first rows. If there are too few, they repeat."""
    rows = torch.arange(count, device="cpu") % cut.length
    upstream = {key: cut.of_result(key, values, rows) for key, values in sample.upstream.given.items()}
    layouts = dict(sample.layouts)
    for name, dim in cut.inputs.items():
        if (layout := layouts.get(name)) is not None:
            layouts[name] = _narrowed(layout, dim, count) if count <= cut.length else None
    tensors, given = cut.take(sample.tensors, rows), replace(sample.upstream, given=upstream)
    return replace(sample, tensors=tensors, layouts=layouts, upstream=given, shares_forward=False)


def _narrowed(layout: Layout, dim: int, count: int) -> Layout:
    return replace(layout, view=lambda buffer: layout.view(buffer).narrow(dim, 0, count))


def sharing_memory(sample: Sample) -> set[str]:
    return {name for name, layout in sample.layouts.items() if layout is not None and len(layout.shared) > 1}


def _with_other_values(sample: Sample) -> dict[str, Sample]:
    """Nothing says what the inputs mean, so they keep their signs, stay in range, and keep what is in each row."""
    halved = dict(sample.tensors)
    for name in changing_floats(sample):
        halved[name] = _halved(halved[name])
    other = dict(halved)
    indices = [name for name, tensor in halved.items() if may_index(tensor)]
    offsets = [name for name in indices if _is_rising(halved[name])]
    for name in _changing(sample):
        tensor = halved[name]
        # Offsets and the lengths that go with them would no longer fit each other.
        if tensor.dim() == 0 or (name in indices and offsets and offsets != indices):
            continue
        rows = torch.arange(len(tensor) - 1, -1, -1, device=tensor.device)
        flipped = tensor.index_select(0, rows)
        other[name] = tensor[0] + tensor[-1] - flipped if name in offsets else flipped
    return {OWN: sample, OTHER: replace(sample, tensors=other), HALVED: replace(sample, tensors=halved)}


def _changing(sample: Sample) -> Iterator[str]:
    """A module may take its buffers for constants."""
    signature = sample.signature
    return (name for name in sample.tensors if not (name in signature.state and name in signature.scratch))


def changing_floats(sample: Sample) -> list[str]:
    """A format of one byte may hold scales or packed values, for which torch has no arithmetic."""
    tensors = sample.tensors
    return [name for name in _changing(sample) if has_fractions(tensors[name]) and tensors[name].itemsize > 1]


def _halved(tensor: Tensor) -> Tensor:
    """A bias often starts as zeros, which would stay as they are."""
    is_zero = tensor.numel() and not tensor.reshape(-1)[0] and not tensor.any()
    return tensor + 0.5 if is_zero else tensor * 0.5


def _is_rising(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and len(tensor) > 1 and bool((tensor[1:] >= tensor[:-1]).all())
