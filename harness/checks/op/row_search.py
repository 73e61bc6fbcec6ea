"""Searches a large sample for independent rows. Each cut is first tried on a miniature, which rules out most."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch

from ...inputs.choice import counted
from ...inputs.rows import Cut, End, may_index
from ...inputs.sample import Sample
from ...oracle.plain import TooLarge
from .cutting import candidates, cuttable_shapes, if_independent, if_independent_among_few, obstacle
from .memory import run_plainly
from .miniature import miniature
from .reference import OpReference

_MOST_HEADS = 256
_Test = Callable[[OpReference, Sample, Cut, int], Cut | None]


class RowSearch:
    def __init__(self, reference: OpReference, sample: Sample, max_memory: int) -> None:
        self._reference, self._sample, self._max_memory = reference, sample, max_memory

    def likely_cuts(self) -> Iterator[Cut]:
        """Those whose rows are independent in the miniature."""
        yield from self._cuts_that_pass(if_independent, self._miniature)

    def likely_cuts_within(self, batch: Cut) -> Iterator[Cut]:
        """Of the rows within each entry of one of the likely cuts."""
        for cut in RowSearch(self._reference, self._entry_of(batch), self._max_memory).likely_cuts():
            if not cut.losses:
                yield cut.within(batch)

    def confirmed(self, likely: Cut) -> Cut | None:
        """If its rows are independent in the sample itself. A batch of large entries is taken on trust.

        Only the outputs are tried again. A gradient that joins rows which they keep apart does so at any size.
        """
        if (batch := likely.batch) is not None:
            entry = self._entry_of(batch).forward_only()
            cut = if_independent(self._reference, entry, likely.inner, self._max_memory)
            return None if cut is None else cut.within(batch)
        if self._miniature is self._sample:
            return likely
        return if_independent(self._reference, self._sample.forward_only(), likely, self._max_memory)

    def cuts_of_forward(self) -> Iterator[Cut]:
        """Those at which a few rows are likely to have independent outputs. Many may still meet."""
        yield from self._cuts_that_pass(if_independent_among_few, self._miniature.forward_only())

    def _cuts_that_pass(self, test: _Test, small_sample: Sample) -> Iterator[Cut]:
        for candidate, small in self._candidates():
            if cut := test(self._reference, small_sample, small, self._max_memory):
                yield replace(cut, length=candidate.length, input_widths=candidate.input_widths)

    def why_none(self) -> str:
        """In words, where no cut is likely."""
        for _, small in self._candidates():
            if names := obstacle(self._reference, self._miniature, small, self._max_memory):
                way_out = (
                    "leave that out with grad" if names[0].startswith("grad.") else "leave that out of the reference"
                )
                return f"its rows cannot be judged on their own, because of {' and '.join(names)}; {way_out}"
        why = "no rows were found that can be judged on their own"
        if self._may_add_up_means():
            return f"{why} (if its loss adds up means with different divisors, return each as an output)"
        return why

    def _may_add_up_means(self) -> bool:
        """Whether it is a loss that ignores some tokens. A second term, such as a z-loss, may count them."""
        if all(counted(tensor) is None for tensor in self._sample.tensors.values()):
            return False
        try:
            plain = run_plainly(self._reference, self._miniature.forward_only(), self._max_memory, may_fuse=True)
        except (Exception, TooLarge):
            return False
        return any(out.dim() == 0 for out in plain.outputs.values())

    @cached_property
    def _miniature(self) -> Sample:
        return miniature(self._reference, self._sample, self._max_memory)

    def _entry_of(self, batch: Cut) -> Sample:
        return replace(self._sample, tensors=batch.first_rows(self._sample.tensors, 1))

    def _candidates(self) -> Iterator[tuple[Cut, Cut]]:
        """Each with its like in the miniature."""
        sample = self._sample
        for cut in (*candidates(sample), *_groups_of_heads(sample), *_flattened_batches(sample), *_next_tokens(sample)):
            lengths = {}
            for name, dim in cut.inputs.items():
                lengths[name] = self._miniature.tensors[name].shape[dim] - (name in cut.spares)
            length = min(lengths.values())
            widths = {name: lengths[name] // length for name in cut.input_widths}
            if all(lengths[name] == length * widths.get(name, 1) for name in lengths):
                yield cut, replace(cut, length=length, input_widths=widths)


def _flattened_batches(sample: Sample) -> list[Cut]:
    """Where the first input has a batch and tokens, and another has both in one dimension, as labels may."""
    shapes = cuttable_shapes(sample)
    first = next(iter(shapes.values()), ())
    if len(first) < 3 or min(first[:2]) < 2:
        return []
    widths = {name: first[1] for name, shape in shapes.items() if shape[:1] == (first[0] * first[1],)}
    with_batch = [name for name, shape in shapes.items() if shape[:2] == first[:2]]
    return [Cut(first[0], dict.fromkeys([*with_batch, *widths], 0), input_widths=widths)] if widths else []


def _next_tokens(sample: Sample) -> list[Cut]:
    """Where each token's logits go with the next token's label. The labels may come shifted, and so be one fewer."""
    shapes = cuttable_shapes(sample)
    labels = [name for name, shape in shapes.items() if may_index(sample.tensors[name]) and 1 <= len(shape) <= 2]
    if not labels or shapes[labels[0]][-1] < 3:
        return []
    of_labels = shapes[labels[0]]
    dim, length = len(of_labels) - 1, of_labels[-1]
    like_labels = [name for name in shapes if shapes[name] == of_labels]

    def with_features(tokens: int) -> dict[str, End]:
        return {name: "last" for name, shape in shapes.items() if shape[:-1] == (*of_labels[:-1], tokens)}

    found = []
    if spares := with_features(length + 1):
        found.append(Cut(length, dict.fromkeys([*spares, *like_labels], dim), spares=spares))
    # A mask may be shifted with the labels, or with the logits.
    for shifted in (like_labels, labels[:1]) if with_features(length) else ():
        spares = with_features(length) | {name: "first" if name in shifted else "last" for name in like_labels}
        if (cut := Cut(length - 1, dict.fromkeys(spares, dim), spares=spares)) not in found:
            found.append(cut)
    return found


def _groups_of_heads(sample: Sample) -> list[Cut]:
    """Where one input has several heads for each of another's, along the same dimension."""
    shapes = cuttable_shapes(sample)
    found: list[Cut] = []
    for queries, keys in itertools.permutations(shapes.values(), 2):
        if not len(queries) == len(keys) > 2:
            continue
        for dim in range(len(keys) - 1):
            is_grouped = 1 < keys[dim] < queries[dim] <= _MOST_HEADS and queries[dim] % keys[dim] == 0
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
