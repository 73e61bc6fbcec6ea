"""The subject of a large sample draws its masks for all rows, and the reference needs those of a part."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ....inputs.sample import Sample
from ....plan.check import Check, OutputKey
from ..reference import OpReference
from .model import MaskedReference


class MasksOfRows:
    """The dimension of each mask that holds the rows is the one that grows with them."""

    def __init__(self, check: Check, reference: OpReference, part: Sample, returned: Sequence[OutputKey]) -> None:
        assert part.rows is not None
        self._rows = rows = part.rows

        def shapes_for(count: int) -> list[tuple[int, ...]]:
            tensors = rows.cut.take(rows.whole, torch.arange(count) % rows.cut.inner.length)
            return MaskedReference(check, reference, replace(part, tensors=tensors, rows=None), returned).shapes

        self._of_two, self._of_three = shapes_for(2), shapes_for(3)

    def taken_from(self, drawn: Sequence[Tensor]) -> list[Tensor]:
        """Nothing unless each has a dimension for the rows, or serves all of them."""
        rows, taken = self._rows, []
        if rows.cut.batch is not None or not len(drawn) == len(self._of_two) == len(self._of_three):
            return []
        for mask, of_two, of_three in zip(drawn, self._of_two, self._of_three, strict=True):
            if of_two == of_three:
                taken.append(mask)
                continue
            dim = next(dim for dim in range(len(of_two)) if of_two[dim] != of_three[dim])
            whole = (*of_two[:dim], rows.cut.length, *of_two[dim + 1 :])
            if (of_two[dim], of_three[dim]) != (2, 3) or mask.numel() != math.prod(whole):
                return []
            taken.append(mask.reshape(whole).index_select(dim, rows.indices.to(mask.device)))
        return taken
