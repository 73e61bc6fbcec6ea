"""Searches a large sample for independent rows, and spares the runs of its reference that would take longest.

A few of its heads or channels are nearly as much work as the whole sample. So those cuts are first tried with fewer
tokens. That rules out most of them, and a sample that will be refused anyway needs no further test.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch

from ...inputs.rows import Cut
from ...inputs.sample import Sample
from ...oracle.plain import TooLarge
from .cutting import candidates, if_independent, if_independent_among_few
from .memory import run_plainly
from .reference import OpReference

_MOST_HEADS_OR_CHANNELS = 256
# A dimension of so many tokens is cut to a length that still holds whole blocks.
_LEAST_TOKENS, _FEWER_TOKENS = 2048, 512


class RowSearch:
    def __init__(self, reference: OpReference, sample: Sample, max_memory: int) -> None:
        self._reference, self._sample, self._max_memory = reference, sample, max_memory

    def likely_cuts(self) -> Iterator[Cut]:
        """Those whose rows are independent in the sample, or in a shorter one."""
        for candidate in (*candidates(self._sample), *_groups_of_heads(self._sample)):
            if cut := if_independent(self._reference, self._sample_for(candidate), candidate, self._max_memory):
                yield cut

    def holds(self, cut: Cut) -> bool:
        """Whether the rows of one of the likely cuts are independent in the sample itself."""
        if self._sample_for(cut) is self._sample:
            return True
        return if_independent(self._reference, self._sample, cut, self._max_memory) == cut

    def cuts_of_forward(self) -> Iterator[Cut]:
        """Those at which a few rows are likely to have independent outputs. Many may still meet."""
        for candidate in candidates(self._sample):
            sample = self._sample_for(candidate).forward_only()
            if cut := if_independent_among_few(self._reference, sample, candidate, self._max_memory):
                yield cut

    def _sample_for(self, cut: Cut) -> Sample:
        return self._shorter if cut.length <= _MOST_HEADS_OR_CHANNELS else self._sample

    @cached_property
    def _shorter(self) -> Sample:
        """The sample itself if it has no long dimension that the reference lets be cut."""
        sample = self._sample
        for cut in candidates(sample):
            if cut.length < _LEAST_TOKENS:
                continue
            shorter = replace(sample, tensors=cut.take(sample.tensors, torch.arange(_FEWER_TOKENS)))
            try:
                run_plainly(self._reference, shorter.forward_only(), self._max_memory, may_fuse=True)
            except (Exception, TooLarge):
                continue
            return shorter
        return sample


def _groups_of_heads(sample: Sample) -> list[Cut]:
    """Where one input has several heads for each of another's, along the same dimension."""
    shapes = {name: tensor.shape for name, tensor in sample.tensors.items() if name not in sample.signature.state}
    found: list[Cut] = []
    for queries, keys in itertools.permutations(shapes.values(), 2):
        if not len(queries) == len(keys) > 2:
            continue
        for dim in range(len(keys) - 1):
            is_grouped = 1 < keys[dim] < queries[dim] <= _MOST_HEADS_OR_CHANNELS and queries[dim] % keys[dim] == 0
            if is_grouped and (cut := _cut_by_groups(shapes, queries, keys, dim)) not in found:
                found.append(cut)
    return found


def _cut_by_groups(shapes: Mapping[str, torch.Size], queries: torch.Size, keys: torch.Size, dim: int) -> Cut:
    dims, widths = {}, {}
    for name, shape in shapes.items():
        # A sink or a slope is one number for each head.
        own = {len(keys): dim, 1: 0}.get(len(shape))
        if own is not None and shape[own] in (queries[dim], keys[dim]):
            dims[name] = own
        if own is not None and shape[own] == queries[dim]:
            widths[name] = queries[dim] // keys[dim]
    return Cut(keys[dim], dims, input_widths=widths)
