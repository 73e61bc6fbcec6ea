"""Takes the gradients of a large sample's weights from a second, smaller call of the subject.

No upstream gradient keeps other rows out of a loss's sum, and a weight may be too large to judge by itself.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...inputs.rows import Cut, choose, may_index
from ...inputs.sample import Sample, Upstream
from ...oracle.plain import TooLarge
from .cutting import candidates
from .memory import run_plainly
from .reference import OpReference

# With fewer rows, a loss may have only ignored tokens.
LEAST_ROWS = 16
# Of a call whose weights are cut too. That is a sum over a few tiles.
_ROWS_IF_NARROWER = 256
# A kernel may count on whole tiles, so a shorter length keeps the factors that it shares with this, and is no shorter.
_TILE = 128


class Selection(NamedTuple):
    cut: Cut
    kept: Tensor  # the positions along it


class TwoCalls(NamedTuple):
    """The selections that make the smaller call. The first is of its rows."""

    selections: Sequence[Selection]

    def samples(self, sample: Sample) -> tuple[Sample, Sample]:
        """One at full size for the rows' own gradients, and the smaller one for the others."""
        sample = replace(sample, shares_forward=False, repeats_forward=False)
        gradients, with_rows = sample.signature.gradients, self.selections[0].cut.inputs
        tensors = sample.tensors
        for cut, kept in self.selections:
            tensors = cut.take(tensors, kept)
        cut_inputs = [name for name, tensor in tensors.items() if tensor is not sample.tensors[name]]
        smaller = replace(
            sample.with_gradients(name for name in gradients if name not in with_rows),
            tensors=tensors,
            layouts={},
            upstream=Upstream(sample.upstream.suite, is_tabulated=sample.upstream.is_tabulated),
            identity=(*sample.identity, "fewer rows"),
            cut_inputs=cut_inputs,
        )
        return sample.with_gradients(name for name in gradients if name in with_rows), smaller


def two_calls(
    reference: OpReference, sample: Sample, rows: Cut, fits: Callable[[Sample], bool], max_memory: int
) -> TwoCalls | None:
    """With as many of the `rows` as fit, or else with narrower weights. None if the smaller call never `fits`."""

    def with_rows(count: int, narrower: Sequence[Selection]) -> TwoCalls:
        return TwoCalls([Selection(rows, choose(rows, sample.tensors, count)), *narrower])

    def first_that_fits(count: int, narrower: Sequence[Selection]) -> TwoCalls | None:
        while count >= LEAST_ROWS:
            if fits((calls := with_rows(count, narrower)).samples(sample)[1]):
                return calls
            count //= 2
        return None

    # A power of two suits a kernel that takes only whole tiles.
    most = 2 ** ((rows.length - 1).bit_length() - 1)
    if (calls := first_that_fits(most, [])) is not None:
        return calls
    count = min(rows.length, _ROWS_IF_NARROWER)
    narrower: list[Selection] = []
    while not fits(smaller := with_rows(count, narrower).samples(sample)[1]):
        if (selection := _narrower(reference, smaller, max_memory)) is None:
            return first_that_fits(min(most, count), narrower)
        narrower.append(selection)
    return with_rows(count, narrower)


def _narrower(reference: OpReference, sample: Sample, max_memory: int) -> Selection | None:
    """About half of the longest dimension of a weight along which the reference takes that."""
    for cut in sorted(candidates(sample), key=lambda cut: -cut.length):
        unit = math.gcd(cut.length, _TILE)
        count = math.ceil(cut.length / 2 / unit) * unit
        is_of_weight = any(name in sample.signature.gradients for name in cut.inputs)
        if not is_of_weight or not _TILE <= count < cut.length or _may_point_into(sample, count, cut.length):
            continue
        selection = Selection(cut, torch.arange(count))
        try:
            run_plainly(reference, replace(sample, tensors=cut.take(sample.tensors, selection.kept)), max_memory)
        except (Exception, TooLarge):
            continue
        return selection
    return None


def _may_point_into(sample: Sample, start: int, end: int) -> bool:
    """Whether an input may be indices of those positions. A reference may forgive that, where a kernel crashes."""
    indices = filter(may_index, sample.tensors.values())
    return any(tensor.numel() and start <= int(tensor.max()) <= end for tensor in indices)
